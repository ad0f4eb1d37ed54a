"""How well does CompactGA train a network of binary weights on digits, and does racing help?"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import es
from es.run.kinds import load_task
from experiments import harness

LIMIT = 0.25  # every weight and bias is this or its negative
# name -> the learning rates that are tried, on validation data
METHODS = {
    "CompactGA": (0.005, 0.015),
    "CompactGA, racing": (0.005, 0.015),
    "OpenES on the signs": (0.003, 0.01),
    "backprop, straight-through": (0.001, 0.003),
    "OpenES, real weights": (0.01, 0.03),
}


class Sign(nn.Module):
    """Binary in the forward pass, and the identity to autograd."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return torch.where(weight > 0, LIMIT, -LIMIT) + (weight - weight.detach())


def stepper(method: str, model: nn.Module, loss: Any, lr: float, seed: int) -> Callable[[Any, float], object]:
    """A function of the batch and the share of the budget that is left."""
    if method in ("OpenES on the signs", "backprop, straight-through"):
        for layer in [layer for layer in model.modules() if isinstance(layer, nn.Linear)]:
            for name in ("weight", "bias"):
                nn.utils.parametrize.register_parametrization(layer, name, Sign())
    if method.startswith("backprop"):
        optimizer = torch.optim.Adam(model.parameters(), lr)

        def descend(batch: Any, left: float) -> None:
            optimizer.param_groups[0]["lr"] = lr * left
            optimizer.zero_grad()
            loss(model, batch).mean().backward()
            optimizer.step()

        return descend
    if method.startswith("CompactGA"):
        strategy = es.CompactGA(
            model, population=128, limit=LIMIT, confidence=0.9 if "racing" in method else None, seed=seed
        )
    else:
        strategy = es.OpenES(model, population=128, sigma=0.03 if "signs" in method else 0.01, seed=seed)
    trainer = es.Trainer(strategy, loss, chunk_size=128)

    def step(batch: Any, left: float) -> None:
        strategy.lr = lr * left
        trainer.step(batch)

    return step


def train(method: str, lr: float, seed: int, seconds: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    task = load_task({"task": "digits", "model": "mlp:width=32,depth=1", "seed": seed}, harness.CPU)
    step, steps = stepper(method, task.task.model, task.task.loss, lr, seed), 0
    step(task.batch(0, 256), 0.0)  # start-up is not training
    start = time.perf_counter()
    while (left := 1 - (time.perf_counter() - start) / seconds) > 0:
        step(task.batch(steps := steps + 1, 256), left)
    metrics = {split: task.metrics(split) for split in ("validation", "test")}
    return {"method": method, "lr": lr, "seed": seed, "seconds": seconds, "steps": steps, **metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    seconds, results = parser.parse_args().seconds, []
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for method, rates in METHODS.items():
            trials = pool.starmap(train, [(method, lr, 0, seconds) for lr in rates])
            best = min(trials, key=lambda trial: trial["validation"]["loss"])
            repeats = pool.starmap(train, [(method, best["lr"], seed, seconds) for seed in (1, 2)])
            results += trials + repeats
            scores = [run["test"]["accuracy"] for run in (best, *repeats)]
            spread = f"{statistics.median(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})"
            print(f"{method}: lr {best['lr']}, {best['steps']} steps, {spread}", flush=True)
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
