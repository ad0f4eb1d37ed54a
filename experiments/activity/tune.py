"""Which settings should each contender have? Only validation data is looked at, on a seed that `run` does not use."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import Any

from experiments import harness
from experiments.activity.methods import together

TUNING = Path(__file__).with_name("tuning.json")


def grid(**values: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


ADAM, MUON = {"optimizer": ("adam",)}, {"optimizer": ("muon",)}
# (model, method, seconds a trial, the settings to try). Backprop is offered every optimizer and whitening that we are.
TRIALS = [
    ("transformer", "backprop", 4, grid(**MUON, lr=(0.02, 0.04, 0.07), batch_size=(8, 16), damping=(0, 10))),
    ("transformer", "backprop", 4, grid(**ADAM, lr=(8e-3,), batch_size=(8,), damping=(0, 10))),
    ("transformer", "backprop", 12, grid(**MUON, lr=(0.02, 0.04), batch_size=(8, 16), damping=(0, 10))),
    ("transformer", "ActivityES", 30, grid(**MUON, lr=(0.02, 0.04), batch_size=(8,), damping=(0, 2))),
    ("transformer", "ActivityES", 30, grid(**MUON, lr=(0.04,), batch_size=(8,), damping=(2,), probes=(8,))),
    ("transformer", "ActivityES, full", 10, grid(**MUON, lr=(0.012, 0.04), batch_size=(4,), damping=(2,), probes=(2,))),
    ("mlp", "backprop", 1, grid(**ADAM, lr=(4e-3, 8e-3), batch_size=(128, 256, 512), damping=(0, 2, 10))),
    ("mlp", "backprop", 1, grid(**MUON, lr=(0.015, 0.03, 0.06), batch_size=(512, 1024, 2048), damping=(0,))),
    ("mlp", "ActivityES", 2.5, grid(**ADAM, lr=(8e-3,), batch_size=(512,), damping=(10,), probes=(4, 16))),
    (
        "mlp",
        "ActivityES",
        2.5,
        grid(**MUON, lr=(0.015, 0.03), batch_size=(1024, 2048), damping=(0,), probes=(4, 8, 16)),
    ),
    ("mlp", "ActivityES, full", 4, grid(**ADAM, lr=(4e-3, 8e-3), batch_size=(128, 256), damping=(10,))),
    ("mlp", "OpenES, dense", 4, grid(lr=(3e-3, 1e-2), sigma=(0.02,), population=(32,), batch_size=(128,))),
    ("mlp", "EvoTorch PGPE", 4, grid(lr=(3e-3, 1e-2), sigma=(0.02,), population=(32,), batch_size=(256,))),
    ("cnn", "backprop", 4, grid(**ADAM, lr=(5e-3,), batch_size=(32, 64), damping=(0, 2))),
    ("cnn", "backprop", 4, grid(**MUON, lr=(5e-3, 0.012), batch_size=(32, 64, 128), damping=(0, 2))),
    ("cnn", "ActivityES", 12, grid(**ADAM, lr=(5e-3,), batch_size=(64,), damping=(2,), probes=(1,))),
    ("cnn", "ActivityES", 12, grid(**MUON, lr=(5e-3, 0.012), batch_size=(32, 64), damping=(2,), probes=(1,))),
    ("signs", "backprop", 4, grid(lr=(2e-3, 8e-3), batch_size=(256,), damping=(0, 10))),
    ("signs", "ActivityES", 4, grid(sigma=(0.3, 1.0), lr=(2e-3, 8e-3), batch_size=(256,), probes=(4,))),
]


def best(model: str, method: str) -> list[dict[str, Any]]:
    """The best settings for each length of trial."""
    trials = [trial for trial in harness.load(TUNING) if (trial["model"], trial["method"]) == (model, method)]
    trials.sort(key=lambda trial: -trial["validation"]["loss"])
    chosen = list({trial["budget"]: trial["settings"] for trial in trials}.values())
    return [settings for place, settings in enumerate(chosen) if settings not in chosen[:place]]


def sources(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--text", required=True, help="a text file")
    return parser


def main() -> None:
    parser = sources(__doc__)
    parser.add_argument("models", nargs="+", choices=sorted({trial[0] for trial in TRIALS}))
    options = parser.parse_args()
    results = [trial for trial in harness.load(TUNING) if trial["model"] not in options.models]
    for model in options.models:
        source = options.text if model == "transformer" else options.data
        entries = [(method, seconds, each) for name, method, seconds, all_ in TRIALS if name == model for each in all_]
        found = together(source, model, 7, entries, "validation")
        for (method, budget, settings), result in zip(entries, found, strict=True):
            results.append({"model": model, "method": method, "budget": budget, "settings": settings, **result})
            print(results[-1], flush=True)
        harness.save(TUNING, results)


if __name__ == "__main__":
    main()
