"""The contenders, and runs of them side by side."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

import es
from backprop_baseline.optimizers import MuonOptimizer
from es.activity import strategy
from es.activity.layers import convolution
from es.core.muon import roles_of
from es.data.task import LoadedTask
from es.run import presets
from es.run.kinds import load_task
from es.run.settings import SCHEDULES
from experiments import harness

Step = Callable[[Any, float], object]  # of the batch and the factor on the learning rate
Entry = tuple[str, float, dict[str, Any]]  # a method, its seconds and its settings
_TURNS, _SHORTEST_TURN = 40, 0.1  # seconds, so that refilling the caches costs next to nothing


class Sign(nn.Module):
    """To autograd it is hardtanh: the straight-through estimator. ES sees only the steps."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.requires_grad:
            return x.sign()
        clipped = x.clamp(-1, 1)
        return clipped + (x.sign() - clipped).detach()


def backprop(task: es.Task, seed: int, lr: float, damping: float = 0.0, optimizer: str = "adam") -> Step:
    parameters = list(task.model.parameters())
    stepper: torch.optim.Optimizer = torch.optim.Adam(parameters, lr, fused=True)
    if optimizer == "muon":
        stepper = MuonOptimizer(parameters, lr, dict(zip(parameters, roles_of(task.model, parameters), strict=True)))
    kinds = (nn.Linear, nn.Conv2d) if damping else ()
    layers = [layer for layer in task.model.modules() if isinstance(layer, kinds)]
    moments: dict[nn.Module, Any] = {}
    steps = [0]

    def observe(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        if torch.is_grad_enabled() and strategy.is_due(steps[0]):
            x = inputs[0].detach()
            if isinstance(layer, nn.Linear):
                rows = x.flatten(0, -2)
            else:
                rows = convolution(x, layer.weight, None, layer.stride, layer.padding).rows(x)
            moments[layer] = strategy.refreshed(moments.get(layer), rows)

    for layer in layers:
        layer.register_forward_pre_hook(observe)

    def step(batch: Any, factor: float) -> None:
        stepper.param_groups[0]["lr"] = lr * factor
        stepper.zero_grad()
        task.loss(task.model, batch).mean().backward()
        for layer in layers:
            gradient = layer.weight.grad
            whitened = strategy.whitened(gradient, moments[layer], damping)
            if whitened.data_ptr() != gradient.data_ptr():  # It works in place, unless the channels are last.
                gradient.copy_(whitened)
        stepper.step()
        steps[0] += 1

    return step


def seedwise(kind: str, task: es.Task, seed: int, **options: Any) -> Step:
    strategy = getattr(es, kind)(task.model, seed=seed, **options)
    trainer, lr = es.Trainer(strategy, task.loss), strategy.lr

    def step(batch: Any, factor: float) -> None:
        strategy.lr = lr * factor
        trainer.step(batch)

    return step


def pgpe(task: es.Task, seed: int, lr: float, sigma: float, population: int) -> Step:
    from evotorch.algorithms.functional import pgpe, pgpe_ask, pgpe_tell
    from evotorch.neuroevolution.net import make_functional_module

    torch.manual_seed(seed)
    network, parameters = make_functional_module(task.model), list(task.model.parameters())
    start = nn.utils.parameters_to_vector(parameters).detach()
    rates = {"center_learning_rate": lr, "stdev_learning_rate": 0.1, "optimizer": "adam"}
    states = [pgpe(center_init=start, stdev_init=sigma, objective_sense="min", **rates)]

    @torch.no_grad()
    def step(batch: Any, factor: float) -> None:
        inner = states[0].optimizer_state._replace(center_learning_rate=torch.tensor(lr * factor))
        state = states[0]._replace(optimizer_state=inner)
        members = pgpe_ask(state, popsize=population)
        losses = torch.vmap(lambda member: task.loss(partial(network, member), batch).mean())(members)
        states[0] = pgpe_tell(state, members, losses)
        nn.utils.vector_to_parameters(states[0].optimizer_state.center.clone(), parameters)

    return step


METHODS: dict[str, Callable[..., Step]] = {
    "backprop": backprop,
    "ActivityES": partial(seedwise, "ActivityES"),
    "ActivityES, full": partial(seedwise, "ActivityES", estimator="full"),
    "OpenES": partial(seedwise, "OpenES"),
    "OpenES, dense": partial(seedwise, "OpenES", noise="dense"),
    "EvoTorch PGPE": pgpe,
}
OPENES = presets.OPENES["fashion-mnist", "mlp"]


@cache
def _loaded(source: str, model: str, seed: int) -> tuple[LoadedTask, nn.Module]:
    data = {"task": source} if source.endswith(".txt") else {"task": "fashion-mnist", "data": source}
    loaded = load_task(data | {"model": model.replace("signs", "mlp"), "seed": seed}, harness.CPU)
    if model == "signs":
        network = loaded.task.model.network
        network[2], network[4] = Sign(), Sign()
    return loaded, loaded.task.model


class Run:
    """One training with a full schedule for its budget. `source` is Fashion-MNIST's folder or a text file."""

    def __init__(
        self, source: str, model: str, method: str, budget: float, seed: int, settings: dict[str, Any]
    ) -> None:
        self.budget = budget
        self.seconds = 0.0
        self.steps = 0
        options = dict(settings)
        self._size = options.pop("batch_size", 128)
        self._loaded, start = _loaded(source, model, seed)
        self._task = copy.copy(self._loaded.task)
        self._task.model = copy.deepcopy(start)
        self._step = METHODS[method](self._task, seed, **options)

    def go_on(self) -> None:
        """Its clock runs only in its own turns, from its first step."""
        start = time.perf_counter() - self.seconds
        end = min(self.budget, self.seconds + max(self.budget / _TURNS, _SHORTEST_TURN))
        while self.seconds < end:
            self._step(self._task.batch(self.steps, self._size), SCHEDULES["hold-linear"](self.seconds / self.budget))
            self.steps += 1
            self.seconds = time.perf_counter() - start

    def result(self, split: str) -> dict[str, Any]:
        self._loaded.task.model = self._task.model
        return {"steps": self.steps, "seconds": round(self.seconds, 3), split: self._loaded.metrics(split)}


def together(source: str, model: str, seed: int, entries: list[Entry], split: str) -> list[dict[str, Any]]:
    """All runs take turns from start to end, so that a slow spell of the machine meets each alike."""
    torch.set_num_threads(1)
    for method, _, settings in {entry[0]: entry for entry in entries}.values():
        Run(source, model, method, 0.01, seed, settings).go_on()  # A process's first calls are slow.
    runs = [Run(source, model, method, budget, seed, settings) for method, budget, settings in entries]
    while unfinished := [run for run in runs if run.seconds < run.budget]:
        min(unfinished, key=lambda run: run.seconds / run.budget).go_on()
    return [run.result(split) for run in runs]
