"""Train a classifier of handwritten digits on its error count, which has no gradient.

Run it as `python count_errors.py`, or on two workers as `mpirun -n 2 python count_errors.py`.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import es

images, labels = load_digits(return_X_y=True)
images = torch.tensor(images / 8, dtype=torch.float32)
train_x, test_x, train_y, test_y = train_test_split(images, torch.tensor(labels), random_state=0)
mean_image = train_x.mean(0)
train_x = train_x - mean_image
test_x = test_x - mean_image


def errors(model, batch):
    x, y = batch
    return model(x).argmax(1) != y


torch.manual_seed(0)  # All workers must draw the same batches.
model = torch.nn.Linear(64, 10)
strategy = es.OpenES(model, population=128, sigma=0.2, lr=0.05)
trainer = es.Trainer(strategy, errors)

for _ in range(100):
    rows = torch.randint(len(train_x), (64,))
    report = trainer.step((train_x[rows], train_y[rows]))
    if trainer.rank == 0 and report.step % 25 == 0:
        print(f"generation {report.step}: the members get {report.loss:.1%} wrong")

accuracy = 1 - errors(model, (test_x, test_y)).float().mean().item()
if trainer.rank == 0:
    print(f"test accuracy: {accuracy:.1%}")
