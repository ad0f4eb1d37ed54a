"""One step of each kind of training, for `regression`. It reads a case's name from each line, and takes that step.

It runs on the code of other commits too, so it uses only what the manual shows.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import es
from experiments.throughput.compiled import CASES

Step = Callable[[], object]


def generation(name: str, compile: bool) -> Step:
    case = CASES[name]
    x = torch.randint(256, case.shape) if case.has_tokens else torch.randn(case.shape)
    batch = x, x.flatten() if case.has_tokens else torch.randint(10, (len(x),))
    strategy = es.OpenES(case.build().eval(), population=case.members, sigma=1e-3, lr=1e-4)
    trainer = es.Trainer(strategy, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), compile=compile)
    return partial(trainer.step, batch)


def activity(activation: type[nn.Module]) -> Step:
    model = nn.Sequential(nn.Linear(784, 256), activation(), nn.Linear(256, 256), activation(), nn.Linear(256, 10))
    trainer = es.Trainer(es.ActivityES(model), lambda model, b: F.cross_entropy(model(b[0]), b[1], reduction="none"))
    return partial(trainer.step, (torch.randn(128, 784), torch.randint(10, (128,))))


def episodes() -> Step:
    strategy = es.OpenES(nn.Linear(3, 1), population=64, maximize=True)
    return es.Trainer(strategy, es.Episodes("Pendulum-v1")).step


def search(dimension: int) -> Step:
    def rosenbrock(x: np.ndarray) -> float:
        return float((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum())

    return lambda: es.minimize(rosenbrock, np.zeros(dimension), sigma=0.5, max_evaluations=1000)


STEPS: dict[str, Callable[[], Step]] = {
    **{name: partial(generation, name, False) for name in ("llama", "thin-llama", "mlp-1", "mlp-16", "cnn", "lstm")},
    **{f"{name}-compiled": partial(generation, name, True) for name in ("llama", "thin-llama", "mlp-1", "mlp-16")},
    "activity-relu": partial(activity, nn.ReLU),
    "activity-tanh": partial(activity, nn.Tanh),
    "episodes": episodes,
    "minimize-10": partial(search, 10),
    "minimize-100": partial(search, 100),
}


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    built = cache(lambda name: STEPS[name]())
    for line in sys.stdin:
        step, taken = built(line.strip()), 0
        start = time.perf_counter()
        while not taken or time.perf_counter() - start < 0.1:
            step()
            taken += 1
        print((time.perf_counter() - start) / taken, flush=True)


if __name__ == "__main__":
    main()
