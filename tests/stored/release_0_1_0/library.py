"""The programs that saved the stored checkpoints. Each is built again to load its own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import backprop_baseline
import es

from . import tasks

SAVED_AT = 3
STEPS = 8


@dataclass
class Program:
    trainer: Any
    model: nn.Module | None = None
    batch: Callable[[int], Any] = lambda step: None

    def train(self, steps):
        """The loss of each of `steps`."""
        losses = []
        for step in steps:
            torch.manual_seed(step)
            losses.append(self.trainer.step(self.batch(step)).loss)
        return losses

    def weights(self):
        if self.model is not None:
            return {name: tensor.clone().contiguous() for name, tensor in self.model.state_dict().items()}
        strategy = self.trainer.strategy
        return {"mean": torch.tensor(strategy.mean), "best": torch.tensor(strategy.best.x)}


def _on_module(make_task, kind, *, rows=8, centre=False, chunk_size=None, **options):
    task = make_task()
    strategy = kind(task.model, seed=5, **options)
    trainer = es.Trainer(strategy, task.loss, centre=centre, chunk_size=chunk_size)
    return Program(trainer, task.model, partial(task.batch, size=rows))


def _on_vector(kind, **options):
    def loss(x, batch):
        return ((x[0] - 2) ** 2 + 3 * (x[1] + x[2]) ** 2 + (x[2] - x[3]) ** 2) + x[4]

    return Program(es.Trainer(kind(np.array([1, 0.5, -0.25, 0, 0.25]), seed=5, population=8, **options), loss))


def _with_backprop(**options):
    task = tasks.classifier()
    return Program(backprop_baseline.Trainer(task.model, task.loss, **options), task.model, partial(task.batch, size=8))


_classifier = partial(_on_module, tasks.classifier)
_openes = partial(_classifier, es.OpenES, population=8, sigma=0.1, lr=0.02)
# The start is on the first bound. The others are one-sided, absent, and equal.
_bounded = partial(_on_vector, lower=[-1, -1, -np.inf, -np.inf, 0.25], upper=[1, np.inf, 0.5, np.inf, 0.25])

PROGRAMS = {
    "openes-adam": _openes,
    "openes-sgd": partial(_openes, optimizer="sgd", shaping="zscore"),
    "openes-dense": partial(_openes, noise="dense", shaping="signs"),
    "openes-rank-2": partial(_openes, rank=2),
    "openes-leave-one-out": partial(_openes, baseline="leave-one-out"),
    "openes-decay-to-start": partial(_openes, weight_decay=0.5, decay_to="start"),
    "openes-centre": partial(_openes, centre=True),
    "openes-factory": partial(_openes, optimizer=partial(torch.optim.RMSprop, momentum=0.5)),
    "openes-bfloat16": partial(_on_module, tasks.bfloat16, es.OpenES, population=8, sigma=0.1),
    "openes-stateful": partial(_on_module, tasks.stateful, es.OpenES, population=8, sigma=0.1),
    "cma": partial(_classifier, es.CMAES, population=8, sigma=0.1),
    "sepcma": partial(_classifier, es.SepCMAES, population=8, sigma=0.1),
    "lmma": partial(_classifier, es.LMMAES, population=8, sigma=0.1),
    "snes": partial(_classifier, es.SNES, population=8, sigma=0.1),
    "pgpe": partial(_classifier, es.PGPE, population=8, sigma=0.1),
    "ars": partial(_classifier, es.ARS, population=8, sigma=0.1, top=2),
    "cga": partial(_classifier, es.CompactGA, population=8, bits=2, lr=0.05),
    "cga-racing": partial(_classifier, es.CompactGA, rows=64, population=8, lr=0.05, confidence=0.9),
    "activity": partial(_classifier, es.ActivityES, probes=2, sigma=0.1),
    "vector-openes": partial(_on_vector, es.OpenES, sigma=0.1, lr=0.1, maximize=True),
    "vector-cga": partial(_on_vector, es.CompactGA, bits=3, lr=0.05),
    "bounded-cma": partial(_bounded, es.CMAES),
    "bounded-sepcma": partial(_bounded, es.SepCMAES, sigma=[0.5, 0.4, 0.3, 0.2, 0.1]),
    "bounded-lmma": partial(_bounded, es.LMMAES),
    "bounded-snes": partial(_bounded, es.SNES),
    "bounded-pgpe": partial(_bounded, es.PGPE),
    "bounded-ars": partial(_bounded, es.ARS),
    "baseline-adamw": partial(_with_backprop, lr=0.02, weight_decay=0.1),
    "baseline-sgd": partial(_with_backprop, optimizer="sgd", lr=0.1),
    "baseline-learned": partial(_with_backprop, optimizer="learned", steps=STEPS),
    "faulty-padding-openes": partial(_on_module, tasks.padding, es.OpenES, population=8, sigma=0.1),
}
