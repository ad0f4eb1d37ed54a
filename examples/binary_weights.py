"""Train a classifier of handwritten digits whose weights are all -0.5 or +0.5, with `CompactGA`."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import es

images, labels = load_digits(return_X_y=True)
images = torch.tensor(images / 8, dtype=torch.float32)
train_x, test_x, train_y, test_y = train_test_split(images, torch.tensor(labels), random_state=0)
mean_image = train_x.mean(0)
train_x = train_x - mean_image
test_x = test_x - mean_image


def cross_entropy(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


torch.manual_seed(0)
model = torch.nn.Linear(64, 10, bias=False)
strategy = es.CompactGA(model, bits=1, limit=0.5, lr=0.02)
trainer = es.Trainer(strategy, cross_entropy)

for _ in range(100):
    rows = torch.randint(len(train_x), (128,))
    report = trainer.step((train_x[rows], train_y[rows]))
    if report.step % 25 == 0:
        print(f"generation {report.step}: the members' mean loss is {report.loss:.3f}")

accuracy = (model(test_x).argmax(1) == test_y).float().mean().item()
print(f"the weights take the values {model.weight.unique().tolist()}")
print(f"test accuracy: {accuracy:.1%}")
