"""Meta-train the learned optimizer with ES, on the final loss of whole training runs. It runs alone or under mpirun.

In a generation, each rank trains one task with all the members' optimizers at once, by a compiled step under vmap.
"""

from __future__ import annotations

import argparse
import math
import random
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import es
from backprop_baseline.learned import SHIPPED, controller, load_network
from backprop_baseline.learned.controller import Controller
from es.core.files import write_atomically
from es.distributed.mpi.transport import join
from es.strategies.shaping import SHAPINGS
from experiments import harness
from experiments.learned.tasks import FAMILIES, criterion

MEMBERS, MEASURED_ROWS = 16, 1024


def inner_step(model: nn.Module, network: Controller, shapes: Tensor, own: Any, state: Any, given: Any) -> Any:
    """`Controller.updater`'s step for one member, as a pure function. `own` are that member's weights of `network`."""
    (weights, momenta, squares, rights, memory, losses, betas), (x, y, count, clock) = state, given
    names = [name for name, _ in model.named_parameters()]
    gradients, loss = grad_and_value(
        lambda w: criterion(functional_call(model, dict(zip(names, w, strict=True)), x), y)
    )(weights)
    losses = torch.where(count == 1, loss, losses)
    losses = loss + (losses - loss) * torch.tensor([*controller.LOSS_DECAYS, 1.0])
    momenta = [old + (new - old) * (1 - betas[0]) for old, new in zip(momenta, gradients, strict=True)]
    squares = [old + (new * new - old) * (1 - betas[1]) for old, new in zip(squares, gradients, strict=True)]
    first, second = 1 / (1 - betas**count)
    directions = [m * first / ((v * second).sqrt() + controller.EPSILON) for m, v in zip(momenta, squares, strict=True)]
    norms = torch.stack([part.square().sum().sqrt() for part in (*directions, *weights, *momenta, *gradients)])
    decided = functional_call(network, own, (shapes, clock, losses, norms.view(4, -1), memory))
    memory = decided.where((count - 1) % controller.DECIDES_EVERY == 0, memory)
    rates, shares, rights = controller.BASE_RATE * clock[-1] * memory[:, -2].exp(), memory[:, -1], list(rights)
    for at, direction in enumerate(directions):
        if controller.is_damped(direction.shape):
            matrix = direction.flatten(1)
            right = ((matrix * (rights[at] + controller.EPSILON**0.5)).sum(1, True) * matrix).sum(0)
            rights[at] = right = right / (right.square().sum().sqrt() + controller.TINY)
            directions[at] = (matrix - shares[at] * (matrix * right).sum(1, True) * right).view_as(direction)
    weights = [old - rate * direction for old, rate, direction in zip(weights, rates, directions, strict=True)]
    return weights, momenta, squares, rights, memory, losses, betas


class Batched:
    """Trains copies of a model side by side, each with the optimizer of one member."""

    def __init__(self, model: nn.Module, compile: bool) -> None:
        self._model, self._network, self._compile = model, Controller(), compile
        shapes = controller.shape_inputs([p.shape for p in model.parameters()])
        self._step: Callable[..., Any] = vmap(partial(inner_step, model, self._network, shapes), (0, 0, None))

    def _compiled(self, *arguments: Any) -> Callable[..., Any]:
        eager, (leaves, form) = self._step, tree_flatten(arguments)
        graph = make_fx(lambda *leaves: tree_flatten(eager(*tree_unflatten(list(leaves), form)))[0])(*leaves)
        code, result = torch._inductor.compile(graph, leaves), tree_flatten(arguments[1])[1]
        return lambda *arguments: tree_unflatten([t.contiguous() for t in code(*tree_flatten(arguments)[0])], result)

    @torch.no_grad()
    def trained(self, members: Tensor, start: list[Tensor], x: Tensor, y: Tensor, rows: Tensor) -> list[Tensor]:
        """Each parameter [members, ...], after a step on each of the `rows` [steps, batch]."""
        parts = members.split([p.numel() for p in self._network.parameters()], 1)
        own = {
            name: part.reshape(-1, *p.shape).contiguous()
            for (name, p), part in zip(self._network.named_parameters(), parts, strict=True)
        }
        clocks = torch.tensor([controller.clock_inputs(taken, len(rows)) for taken in range(len(rows))])
        zeros, rights = list(map(torch.zeros_like, start)), [torch.zeros(p[0].numel()) for p in start]
        state = start, zeros, zeros, rights, torch.zeros(len(start), controller.MEMORY), torch.zeros(3)
        betas = torch.stack([controller.betas(one, clocks[0]) for one in own["decays"]])
        state = *tree_map(lambda part: part.expand(len(members), *part.shape).contiguous(), state), betas
        for count, (picked, clock) in enumerate(zip(rows, clocks, strict=True), 1):
            given = x[picked], y[picked], torch.tensor(float(count)), clock.clone()
            if self._compile:
                self._step, self._compile = self._compiled(own, state, given), False
            state = self._step(own, state, given)
        return state[0]


@cache
def batched(name: str, compile: bool) -> Batched:
    return Batched(FAMILIES[name].model(), compile)


@torch.no_grad()
def final_losses(
    name: str, members: Tensor, seed: int, compile: bool, most_steps: float = math.inf
) -> tuple[Tensor, int]:
    """Each member's, on the family's task of this seed, and its steps. The start's weights are scaled at random."""
    family, runs = FAMILIES[name], batched(name, compile)
    random.seed(seed)
    torch.manual_seed(seed)
    (x, y), model, (low, high) = family.data(), family.model(), family.steps
    steps, spread = min(round(low * (high / low) ** random.random()), most_steps), random.choice((0, 0, 1))
    start = [p * math.exp(spread * random.uniform(-0.7, 0.7)) for p in model.parameters()]
    if random.random() < 0.5:  # Embeddings are often started small.
        start = [p * 0.02 if p.ndim > 1 and p.std() > 0.45 else p for p in start]
    trained = runs.trained(members, start, x, y, torch.randint(len(x), (steps, family.batch)))
    names, (x, y) = [name for name, _ in model.named_parameters()], (part[:MEASURED_ROWS] for part in (x, y))
    each = (dict(zip(names, weights, strict=True)) for weights in zip(*trained, strict=True))
    return torch.stack([criterion(functional_call(model, weights, x), y) for weights in each]), steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a file for the weights")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--generations", type=int, default=2000)
    parser.add_argument("--start", type=Path, help="weights to go on from")
    parser.add_argument("--uncompiled", action="store_true", help="quicker for a few generations")
    options, group = parser.parse_args(), join()
    if group.value_from_first(options.out.exists) and not options.overwrite:
        parser.error(f"{options.out} exists: choose another --out, or give --overwrite")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    network = Controller() if options.start is None else load_network(options.start)
    strategy = es.OpenES(network, population=MEMBERS, noise="dense", shaping="raw")
    names, inner_steps, began = list(FAMILIES)[group.rank % len(FAMILIES) :: group.size], 0, time.perf_counter()
    for generation in range(options.generations):
        left = 1 - generation / options.generations
        strategy.lr, strategy.sigma = 0.008 * left, 0.02 + 0.02 * left
        population, name = strategy.ask(), names[generation % len(names)]
        members = torch.stack([torch.cat([part.flatten() for part in member.values()]) for member in population])
        losses, steps = final_losses(name, members, generation * group.size + group.rank, not options.uncompiled)
        ranks = SHAPINGS["ranks"](losses.nan_to_num(math.inf, math.inf).double().numpy())
        everyones, counts = zip(*group.gather_values([ranks.tolist(), steps * MEMBERS]), strict=True)
        strategy.tell(population, np.mean(everyones, 0))
        inner_steps, seconds = inner_steps + sum(counts), time.perf_counter() - began
        if group.rank == 0 and (strategy.generation % 50 == 0 or strategy.generation == options.generations):
            write_atomically(options.out, safetensors.torch.save(network.state_dict()))
            print(f"{strategy.generation}: {inner_steps:,} inner steps in {seconds:.0f} s", flush=True)
    if group.rank == 0 and options.out.resolve() == SHIPPED.resolve():
        facts = {"generations": options.generations, "workers": group.size, "inner steps": inner_steps}
        harness.save(Path(__file__).with_name("training.json"), facts | {"seconds": seconds})


if __name__ == "__main__":
    main()
