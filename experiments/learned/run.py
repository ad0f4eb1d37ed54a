"""Does the learned optimizer beat Adam on tasks that it has never seen: other data, widths and lengths?"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn import datasets as bundled
from torch import nn

from backprop_baseline import LearnedOptimizer
from es.run.kinds import load_task
from experiments import harness
from experiments.activity.tune import sources
from experiments.learned.tasks import criterion, network

RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)  # tried on seed 0 with a linear decay, while the loss falls
SEEDS = (1, 2, 3)


class Problem(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module, Any], torch.Tensor]
    batch: Callable[[int], Any]  # of the step
    steps: int
    final: Any  # the large batch that the final loss is measured on


def final_loss(problem: Problem, step: Callable[[int, torch.Tensor], object]) -> tuple[float, float]:
    """Train, calling `step(number, loss)` after each backward pass. The loss, and the seconds a step."""
    began = time.perf_counter()
    for number in range(problem.steps):
        problem.model.zero_grad()
        loss = problem.loss(problem.model, problem.batch(number)).mean()
        if not math.isfinite(loss.item()):
            return math.inf, math.nan
        loss.backward()
        step(number, loss.detach())
    seconds = (time.perf_counter() - began) / problem.steps
    with torch.no_grad():
        return problem.loss(problem.model, problem.final).mean().nan_to_num(math.inf).item(), seconds


def on_arrays(model: nn.Module, x: torch.Tensor, y: torch.Tensor, size: int, steps: int) -> Problem:
    rows = torch.randint(len(x), (steps, size))
    return Problem(model, lambda m, b: criterion(m(b[0]), b[1]), lambda i: (x[rows[i]], y[rows[i]]), steps, (x, y))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(256, 32), nn.LSTM(32, 96, batch_first=True), nn.Linear(96, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.out(self.lstm(self.embed(text))[0])


def with_model(
    make: Callable[[int], Problem], model: Callable[[], nn.Module], **changes: Any
) -> Callable[[int], Problem]:
    return lambda seed: make(seed)._replace(model=model(), **changes)


def reconstruction(model: nn.Module, batch: Any) -> torch.Tensor:
    return criterion(model(x := batch[0].flatten(1) / batch[0].max()), x)


def built_in(settings: dict[str, str], size: int, steps: int) -> Callable[[int], Problem]:
    loaded = cache(lambda: load_task(settings, harness.CPU))

    def make(seed: int) -> Problem:
        task = loaded().task
        torch.manual_seed(seed)
        for part in task.model.modules():
            getattr(part, "reset_parameters", lambda: None)()
        return Problem(
            task.model, task.loss, lambda i: task.batch(i + seed * steps, size), steps, task.batch(0, 32 * size)
        )

    return make


def table(name: str, width: int, steps: int, *style: Any) -> Callable[[int], Problem]:
    def make(seed: int) -> Problem:
        x, y = (torch.tensor(array) for array in getattr(bundled, f"load_{name}")(return_X_y=True))
        x, y = (
            ((x - x.mean(0)) / x.std(0)).float(),
            ((y - y.mean()) / y.std()).float()[:, None] if name == "diabetes" else y,
        )
        torch.manual_seed(seed)
        return on_arrays(network(x.shape[1], width, 3, 1 if y.ndim > 1 else int(y.max()) + 1, *style), x, y, 32, steps)

    return make


def run(problem: Problem, lr: float | None, decay: bool) -> tuple[float, float]:
    """The final loss and the seconds a step: of Adam, or with no `lr` of the learned optimizer."""
    parameters = problem.model.parameters()
    optimizer: Any = torch.optim.Adam(parameters, lr, fused=True) if lr else LearnedOptimizer(parameters, problem.steps)

    def step(number: int, loss: torch.Tensor) -> None:
        if lr is None:
            optimizer.step(loss=loss)
        else:
            optimizer.param_groups[0]["lr"] = lr * (1 - decay * number / problem.steps)
            optimizer.step()

    return final_loss(problem, step)


def main() -> None:
    options, results = sources(__doc__).parse_args(), {}
    torch.set_num_threads(1)
    fashion = partial(dict, task="fashion-mnist", data=options.data)
    text = {"task": options.text, "model": "transformer:depth=2"}
    problems = {
        "diabetes, MLP 3 x 128, 300 steps": table("diabetes", 128, 300),
        "wine, MLP 3 x 8, 15 steps": table("wine", 8, 15),
        "Fashion-MNIST, linear, 500 steps": built_in(fashion(model="linear"), 64, 500),
        "Fashion-MNIST, MLP 2 x 128, 250 steps": built_in(fashion(model="mlp:width=128"), 64, 250),
        "Fashion-MNIST, MLP 2 x 128, 2,000 steps": built_in(fashion(model="mlp:width=128"), 64, 2000),
        "Fashion-MNIST, CNN 16, 250 steps": built_in(fashion(model="cnn:width=16"), 32, 250),
        "text, transformer 2 x 64, 250 steps": built_in(text, 4, 250),
        # These three were chosen before the shipped weights were meta-trained.
        "iris, tanh MLP 3 x 32, 60 steps": table("iris", 32, 60, nn.Tanh),
        "Fashion-MNIST, autoencoder 2 x 64, 400 steps": with_model(
            built_in(fashion(model="linear"), 64, 400), partial(network, 784, 64, 2, 784), loss=reconstruction
        ),
        "text, LSTM 96, 300 steps": with_model(built_in(text, 8, 300), Recurrent),
    }
    for name, make in problems.items():
        tried: dict[float, float] = {}
        for lr in RATES:
            tried[lr] = run(make(0), lr, True)[0]
            if tried[lr] > min(tried.values()):
                break
        best = min(tried, key=tried.__getitem__)
        contenders = {"learned": (None, False), "Adam": (1e-3, False), "tuned Adam": (best, True)}
        runs = [{who: run(make(seed), *how) for who, how in contenders.items()} for seed in SEEDS]
        results[name] = {"tuned lr": best} | {
            who: {"losses": [r[who][0] for r in runs], "seconds": statistics.median(r[who][1] for r in runs)}
            for who in contenders
        }
        print(name, results[name], flush=True)
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
