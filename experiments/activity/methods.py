"""The contenders, and one run of any of them with a full schedule for its budget."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

import es
from backprop_baseline.muon import Muon
from es.activity import whitening
from es.cli.defaults import TUNED
from es.muon import roles_of
from es.settings.common import RunSettings
from es.settings.schedules import SCHEDULES
from es.tasks.load import load_task
from es.tasks.task import LoadedTask
from experiments import harness

Step = Callable[[Any, float], object]  # of the batch and the factor on the learning rate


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
        stepper = Muon(parameters, lr, dict(zip(parameters, roles_of(task.model, parameters), strict=True)))
    layers = [layer for layer in task.model.modules() if isinstance(layer, nn.Linear)] if damping else []
    moments: dict[nn.Module, Any] = {}
    steps = [0]

    def observe(layer: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if torch.is_grad_enabled() and whitening.is_due(steps[0]):
            moments[layer] = whitening.refreshed(moments.get(layer), inputs[0].detach().flatten(0, -2))

    for layer in layers:
        layer.register_forward_pre_hook(observe)

    def step(batch: Any, factor: float) -> None:
        stepper.param_groups[0]["lr"] = lr * factor
        stepper.zero_grad()
        task.loss(task.model, batch).mean().backward()
        for layer in layers:
            layer.weight.grad = whitening.whitened(layer.weight.grad, moments[layer], damping)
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
    "backprop, whitened": backprop,
    "ActivityES": partial(seedwise, "ActivityES"),
    "OpenES": partial(seedwise, "OpenES"),
    "OpenES, dense": partial(seedwise, "OpenES", noise="dense"),
    "EvoTorch PGPE": pgpe,
}
OPENES = {"mlp": TUNED["fashion-mnist", "mlp"].table(), "text": TUNED["txt", "transformer"].table()}


@cache
def _loaded(source: str, model: str, seed: int) -> tuple[LoadedTask, nn.Module]:
    data = RunSettings(task=source) if source.endswith(".txt") else RunSettings(task="fashion-mnist", data=source)
    loaded = load_task(data | RunSettings(model=model.replace("signs", "mlp"), seed=seed), harness.CPU)
    if model == "signs":
        network = loaded.task.model.network
        network[2], network[4] = Sign(), Sign()
    return loaded, loaded.task.model


def run(source: str, model: str, method: str, seconds: float, seed: int, **settings: Any) -> dict[str, Any]:
    """`source` is Fashion-MNIST's folder or a text file. The clock starts with the first step."""
    torch.set_num_threads(1)
    loaded, start_model = _loaded(source, model, seed)
    task, size = loaded.task, settings.pop("batch_size", 128)
    task.model = copy.deepcopy(start_model)
    step, steps, start = METHODS[method](task, seed, **settings), 0, time.perf_counter()
    while (spent := (time.perf_counter() - start) / seconds) < 1:
        step(task.batch(steps, size), SCHEDULES["hold-linear"](spent))
        steps += 1
    seconds = time.perf_counter() - start
    return {
        "steps": steps,
        "seconds": seconds,
        "validation": loaded.metrics("validation"),
        "test": loaded.metrics("test"),
    }
