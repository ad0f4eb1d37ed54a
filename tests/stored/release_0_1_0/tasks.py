"""The tasks that the stored runs and checkpoints were trained on. A change here changes what they resume to.

Batches are made from random integers, since `torch.randn` gives other bits on other processors.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import es


def _grid(*shape):
    return torch.randint(-16, 17, shape) / 8


def _rows(step, size):
    x = _grid(size, 3)
    return x, x[:, :2].argmax(1)


def _cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def _evaluate(model, split):
    return {"loss": _cross_entropy(model, _rows(0, 16)).mean()}


def classifier():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2, bias=False))
    return es.Task(model=model, loss=_cross_entropy, batch=_rows, evaluate=_evaluate)


def stateful():
    """Observation statistics, running statistics, dropout, a tied matrix and a frozen one."""
    first = nn.Linear(3, 3, bias=False)
    second = nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    frozen = nn.Linear(3, 2, bias=False).requires_grad_(False)
    model = nn.Sequential(es.ObservationNorm(3), first, nn.BatchNorm1d(3), nn.Dropout(0.25), second, frozen)
    return es.Task(model=model, loss=_cross_entropy, batch=_rows)


def bfloat16():
    def loss(model, batch):
        x, y = batch
        return F.cross_entropy(model(x.bfloat16()).float(), y, reduction="none")

    return es.Task(model=nn.Linear(3, 2).bfloat16(), loss=loss, batch=_rows)


def reward(text, row):
    """For the language model: a number that differs between most texts."""
    return sum(place * ord(letter) for place, letter in enumerate(text, 1)) % 101 / 101


# Release 0.1.0 trains the tasks below wrongly. Its runs must go on as they began, whatever a new run does.


def padding():
    """The padding row moves."""

    def batch(step, size):
        return torch.randint(4, (size,)), torch.randint(2, (size,))

    return es.Task(model=nn.Embedding(4, 2, padding_idx=0), loss=_cross_entropy, batch=batch)


class _Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 2, bias=False)
        self.decoder = nn.Linear(2, 3, bias=False)
        self.decoder.weight = nn.Parameter(self.encoder.weight.t())

    def forward(self, x):
        return self.decoder(self.encoder(x).tanh())


def transposed():
    """Two parameters over one storage are perturbed apart."""

    def loss(model, x):
        return (model(x) - x).square().mean(1)

    return es.Task(model=_Autoencoder(), loss=loss, batch=lambda step, size: _grid(size, 3))


def _spike(at):
    """With raw shaping, one member's loss of 1e20 in step `at` freezes Adam. It needs chunks of one member."""

    def loss(model, batch):
        step, rows = batch
        is_hit = step == at and 3 in es.member_numbers()
        return _cross_entropy(model, rows).mean() + 1e20 * is_hit

    return es.Task(model=nn.Linear(3, 2), loss=loss, batch=lambda step, size: (step + 1, _rows(step, size)))


spike_at_4 = partial(_spike, 4)
