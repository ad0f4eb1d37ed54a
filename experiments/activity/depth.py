"""What does a step of the byte-level transformer cost as it gets deeper, and what does compiling save?"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import es
from es.data.builtin import next_byte_loss
from es.data.models import for_text
from experiments import harness
from experiments.activity import methods

DEPTHS, ROUNDS = (4, 12), 9
FIRST_TIMED = 20  # a generation, from which none of the timed ones repeats the trials


def stepper(depth: int, kind: str) -> Callable[[], Any]:
    """Eight windows of 64 bytes, under Muon."""
    torch.manual_seed(0)
    model, context = for_text(f"transformer:depth={depth}")
    batch = torch.randint(256, (8, context + 1))
    if kind == "backprop":
        task = es.Task(model=model, loss=next_byte_loss)
        return partial(methods.backprop(task, 0, 1e-3, optimizer="muon"), batch, 1.0)
    options = {"estimator": "full", "probes": 2} if kind == "full" else {}
    strategy = es.ActivityES(model, optimizer="muon", lr=1e-3, **options)
    strategy.generation = FIRST_TIMED
    return partial(es.Trainer(strategy, next_byte_loss, compile=kind == "local, compiled").step, batch)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    kinds = ("backprop", "local", "local, compiled", "full")
    steps = {f"{kind}, depth {depth}": stepper(depth, kind) for kind in kinds for depth in DEPTHS}
    seconds = harness.medians(harness.side_by_side(steps, ROUNDS))
    print(seconds)
    harness.save(Path(__file__).with_name("depth.json"), seconds)


if __name__ == "__main__":
    main()
