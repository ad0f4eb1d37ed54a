import torch
from torch.utils.data import DataLoader, Sampler

import es

ROWS = torch.arange(32.0)[:, None]


class Scaling(DataLoader):
    def __iter__(self):
        return (batch / 32 for batch in super().__iter__())


class Turning(Sampler):
    start = 0

    def set_epoch(self, epoch):
        self.start = 8 * (epoch + 1)

    def __iter__(self):
        return (row % 32 for row in range(self.start, self.start + 8))


def loss(model, batch):
    return (model(batch) - batch).square()


def scaling():
    return es.Task(model=torch.nn.Linear(1, 1), loss=loss, data=Scaling(ROWS, 8), validation=Scaling(ROWS, 8))


def turning():
    return es.Task(model=torch.nn.Linear(1, 1), loss=loss, data=DataLoader(ROWS, 4, sampler=Turning()))
