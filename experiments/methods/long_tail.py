"""Rare classes of a long-tailed Fashion-MNIST: ES on balanced accuracy, and backprop with and without class weights.

The ten classes have from 6,000 images down to 60, and the test is the usual, balanced one. Each trainer's rate is
chosen from four, with another seed, by balanced accuracy on the validation split.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import es
from es.cli.evaluate import config_to_measure
from es.data import datasets, supervised
from es.data.datasets import as_examples
from es.data.examples import Examples
from es.run.kinds import load_task
from es.run.weights import load_weights
from experiments import harness

COUNTS = (6000 * 0.01 ** (np.arange(10) / 9)).round().astype(int)
RARE = 3  # the rarest classes, with 60 to 167 images
ES = ("es", "--steps=600", "--population=128", "--batch-size=100", "--sigma=auto")
BACKPROP = ("backprop_baseline", "--steps=600", "--batch-size=100")
CONTENDERS = {
    "plain": (BACKPROP, (1e-3, 3e-3, 1e-2, 3e-2)),
    "weighted": (BACKPROP, (1e-3, 3e-3, 1e-2, 3e-2)),
    "balanced_accuracy": (ES, (1e-2, 3e-2, 1e-1, "auto")),
    "resampled": (BACKPROP, (1e-3, 3e-3, 1e-2, 3e-2)),
}


def _examples() -> Examples:
    arrays = datasets.read_idx(os.environ["FASHION_MNIST"])
    kept = np.concatenate([np.flatnonzero(arrays.y == label)[:count] for label, count in enumerate(COUNTS)])
    return as_examples(arrays._replace(x=arrays.x[kept], y=arrays.y[kept]))


def _batch(examples: Examples, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(examples.inputs(rows)).float(), torch.from_numpy(examples.y[rows])


def _task(loss: Any, balanced_batches: bool = False) -> es.Task:
    examples = _examples()
    task = supervised.build(examples, "mlp:width=64,depth=1", torch.initial_seed()).task
    task.loss = loss
    if balanced_batches:  # In a plain batch most rare classes are absent, so its balanced accuracy would not be known.
        train = examples.splits["train"]
        by_class = [train[examples.y[train] == label] for label in range(10)]

        def batch(step: int, size: int) -> tuple[Tensor, Tensor]:
            return _batch(examples, np.concatenate([np.random.choice(own, size // 10) for own in by_class]))

        task.batch = batch
    return task


def _weighted_loss(model: nn.Module, batch: Any) -> Tensor:
    return supervised.cross_entropy(model, batch) * torch.tensor(COUNTS.mean() / COUNTS).float()[batch[1]]


def plain() -> es.Task:
    return _task(supervised.cross_entropy)


def weighted() -> es.Task:
    return _task(_weighted_loss)


def balanced_accuracy() -> es.Task:
    return _task(lambda model, batch: model(batch[0]).argmax(1) != batch[1], balanced_batches=True)


def resampled() -> es.Task:
    return _task(supervised.cross_entropy, balanced_batches=True)


def accuracies(name: str, lr: float | str, seed: int, out: Path, split: str) -> list[float]:
    """Train, and give each class's accuracy on the split, the rarest first."""
    (package, *flags), _ = CONTENDERS[name]
    flags += [f"--lr={lr}", f"--seed={seed}", "--threads=1", "--validate-every=1000"]
    harness.train(f"{__file__}:{name}", *flags, package=package, out=str(out))
    model = load_task(config_to_measure(out, None, None), harness.CPU).task.model
    load_weights(out, model)
    examples = _examples()
    x, y = _batch(examples, examples.splits[split])
    with torch.no_grad():
        right = (model(x).argmax(1) == y).double()
    return [right[y == label].mean().item() for label in COUNTS.argsort()]


def balanced_validation(name: str, lr: float | str) -> float:
    with tempfile.TemporaryDirectory() as out:
        return round(statistics.mean(accuracies(name, lr, 1000, Path(out), "validation")), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the runs, which es report can show")
    options = parser.parse_args()
    os.environ["FASHION_MNIST"] = options.data
    results = {}
    for name, (_, rates) in CONTENDERS.items():
        trials = {lr: balanced_validation(name, lr) for lr in rates}
        lr = max(trials, key=trials.__getitem__)
        seeds = [accuracies(name, lr, seed, options.out / f"{name}-{seed}", "test") for seed in range(3)]
        results[name] = {"trials": trials, "lr": lr, "rarest_first": seeds}
        print(name, trials, f"all {np.mean(seeds):.3f}, rare {np.mean(seeds, 0)[:RARE].mean():.3f}", flush=True)
    harness.save(Path(__file__).with_suffix(".json"), {"counts": COUNTS.tolist(), "contenders": results})


if __name__ == "__main__":
    main()
