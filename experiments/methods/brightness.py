"""Accuracy on Fashion-MNIST under changed brightness, of the usual MLP and of one with no bias."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from es.cli.evaluate import config_to_measure
from es.data import datasets
from es.run.kinds import load_task
from es.run.weights import load_weights
from experiments import harness

FACTORS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)  # Pixels are not clipped.
TRAINERS = {"backprop": ("backprop_baseline", "--steps=1000"), "activity": ("es", "--method=activity", "--steps=100")}


def accuracies(trainer: str, bias: str, seed: int, data: str) -> list[float]:
    package, *flags = TRAINERS[trainer]
    with tempfile.TemporaryDirectory() as out:
        flags += [f"--data={data}", f"--model=mlp:bias={bias}", f"--seed={seed}", "--threads=1"]
        harness.train("fashion-mnist", *flags, package=package, out=out)
        model = load_task(config_to_measure(Path(out), None, None), harness.CPU).task.model
        load_weights(Path(out), model)
    arrays = datasets.read_idx(data)
    x, y = torch.tensor(arrays.x_test).float()[:, None], torch.tensor(arrays.y_test)
    with torch.no_grad():
        return [round((model(factor * x).argmax(1) == y).float().mean().item(), 4) for factor in FACTORS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    data = parser.parse_args().data
    results = {}
    for trainer in TRAINERS:
        for bias in ("true", "false"):
            seeds = results[f"{trainer}, bias={bias}"] = [accuracies(trainer, bias, seed, data) for seed in range(3)]
            print(trainer, bias, [statistics.median(values) for values in zip(*seeds, strict=True)], flush=True)
    harness.save(Path(__file__).with_suffix(".json"), {"factors": FACTORS, "accuracy": results})


if __name__ == "__main__":
    main()
