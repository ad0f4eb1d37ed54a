"""Train a network whose hidden units are -1 or +1 with `ActivityES`. No gradient passes such a unit."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import es

images, labels = load_digits(return_X_y=True)
images = torch.tensor(images / 8 - 1, dtype=torch.float32)
train_x, test_x, train_y, test_y = train_test_split(images, torch.tensor(labels), random_state=0)


class SignNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(64, 32)
        self.output = nn.Linear(32, 10)

    def forward(self, x):
        return self.output(self.hidden(x).sign())


def cross_entropy(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")  # ActivityES needs one value per example.


torch.manual_seed(0)
model = SignNetwork()
strategy = es.ActivityES(model, sigma=1.0, lr=0.02)  # A probe must be large enough to flip a sign.
trainer = es.Trainer(strategy, cross_entropy)

for _ in range(100):
    rows = torch.randint(len(train_x), (64,))
    report = trainer.step((train_x[rows], train_y[rows]))
    if report.step % 25 == 0:
        print(f"generation {report.step}: loss {report.loss:.3f}")

accuracy = (model(test_x).argmax(1) == test_y).float().mean().item()
print(f"test accuracy: {accuracy:.1%}")
