"""`es.Unrolled` beside truncated and full backprop, and the variance of noise-reuse ES beside that of persistent ES."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

import es
from experiments import harness
from experiments.unrolls import problems

SECONDS, MEMBERS, PAIRS = 6, 64, 128
RATES = 0.01, 0.05, 0.25  # of Adam. Each method gets its best on seed 0.
SEEDS = 1, 2, 3


class Problem(NamedTuple):
    make: Callable[[], Any]
    horizon: int
    truncation: int
    sigma: float


PROBLEMS = {
    "influence balancing": Problem(problems.influence, 1000, 10, 0.1),
    "Lorenz": Problem(problems.lorenz, 8000, 20, 1.0),
    "learning-rate schedule": Problem(partial(problems.schedule, 400), 400, 10, 0.1),
}


def gradients(problem: Problem, parts: Any, steps: int) -> Iterator[Tensor]:
    """By backprop, through one stretch of so many time steps after another."""
    model, start, advance = parts
    while True:
        state = start()
        for _ in range(problem.horizon // steps):
            total, state = 0, tree_map(Tensor.detach, state)
            for _ in range(steps):
                loss, state = advance(model, state, None)
                total = total + loss / steps
            yield torch.autograd.grad(total, model.values)[0]


def backprop(is_full: bool, problem: Problem, parts: Any, lr: float, seed: int) -> Callable[[], object]:
    each = gradients(problem, parts, problem.horizon if is_full else problem.truncation)
    optimizer = torch.optim.Adam([values := parts[0].values], lr)

    def step() -> None:
        values.grad = next(each).nan_to_num(0)
        optimizer.step()

    return step


def unrolled(problem: Problem, parts: Any, lr: float, seed: int) -> Callable[[], object]:
    loss = es.Unrolled(*parts[1:], horizon=problem.horizon, truncation=problem.truncation)
    return es.Trainer(es.OpenES(parts[0], population=MEMBERS, sigma=problem.sigma, lr=lr, seed=seed), loss).step


METHODS = {"ES": unrolled, "truncated backprop": partial(backprop, False), "full backprop": partial(backprop, True)}


@torch.no_grad()
def whole_loss(problem: Problem, parts: Any) -> float:
    torch.manual_seed(1000)
    loss = es.Unrolled(*parts[1:], horizon=problem.horizon, truncation=problem.horizon)(parts[0])
    return loss.nan_to_num(torch.inf).item()


def trained(problem: Problem, method: Any, lr: float, seed: int) -> dict[str, Any]:
    """All methods get the same time on the processor."""
    torch.manual_seed(seed)
    parts = problem.make()
    step, began = method(problem, parts, lr, seed), time.process_time()
    while time.process_time() - began < SECONDS:
        step()
    return {"loss": whole_loss(problem, parts), "values": parts[0].values.tolist()}


@torch.no_grad()
def estimates(problem: Problem, is_persistent: bool) -> Tensor:
    """[pairs, parameters]: each one's estimate of the gradient at the start, summed over the windows of an unroll."""
    torch.manual_seed(0)
    model, start, advance = problem.make()
    step = torch.vmap(lambda values, state: advance(SimpleNamespace(values=values), state, None), randomness="same")
    state = tree_map(lambda part: part.expand(2 * PAIRS, *part.shape), start())
    total = summed = torch.zeros(PAIRS, len(model.values))
    for window in range(problem.horizon // problem.truncation):
        if is_persistent or window == 0:
            signs = torch.randint_like(total, 2) * 2 - 1
            summed = summed + signs
        for _ in range(problem.truncation):
            losses, state = step(model.values + problem.sigma * torch.cat([signs, -signs]), state)
            total = total + summed * (losses[:PAIRS] - losses[PAIRS:])[:, None] / (2 * problem.sigma * problem.horizon)
    return total


def at_the_start(problem: Problem) -> dict[str, Any]:
    """Each method's gradient, summed over the parameters. The truncated one is the mean over an unroll's windows."""
    torch.manual_seed(0)
    parts, windows = problem.make(), problem.horizon // problem.truncation
    reused, persistent = (estimates(problem, is_persistent) for is_persistent in (False, True))
    return {
        "loss": whole_loss(problem, parts),
        "ES": reused.mean(0).sum().item(),
        "truncated backprop": sum(itertools.islice(gradients(problem, parts, problem.truncation), windows)).sum().item()
        / windows,
        "full backprop": next(gradients(problem, parts, problem.horizon)).sum().item(),
        "variances": {"noise-reuse": reused.var(0).sum().item(), "persistent": persistent.var(0).sum().item()},
    }


def main() -> None:
    torch.set_num_threads(1)
    results = {}
    for name, problem in PROBLEMS.items():
        results[name] = {"start": at_the_start(problem)}
        for who, method in METHODS.items():
            lr = min(RATES, key=lambda lr, method=method, problem=problem: trained(problem, method, lr, 0)["loss"])
            runs = [trained(problem, method, lr, seed) for seed in SEEDS]
            results[name][who] = {"lr": lr, "loss": statistics.median(run["loss"] for run in runs), "runs": runs}
        print(name, results[name], flush=True)
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
