"""The release's worker in an emulated job. For each line `WORKLOAD WORKERS MEMBERS` it prints a step's times."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import workload
from es.distributed.exchange import Exchange
from es.distributed.group import Group

import es


class Echoes(Group):
    """As `es.distributed.emulated` does it."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._names = list(range(workers))

    @property
    def names(self) -> list[int]:
        return self._names

    def gather(self, mine: bytes, sizes: Sequence[int] | None = None) -> bytes:
        total = len(mine) * self.size if sizes is None else sum(sizes)
        return (mine * -(-total // len(mine)))[:total]


class Spreading(Exchange):
    def __call__(self, *arguments: Any) -> Any:
        self._speeds = np.ones(self._group.size)
        gathered = super().__call__(*arguments)
        spread = np.random.default_rng(0).random(len(gathered.numbers), np.float32)
        return gathered._replace(numbers=gathered.numbers * (1 + spread))


@cache
def job(name: str, workers: str, members: str) -> tuple[es.Trainer, Any]:
    strategy, loss, batch, chunk = getattr(workload, name)(int(members))
    trainer = es.Trainer(strategy, loss, comm=Echoes(int(workers)), chunk_size=chunk)
    trainer._exchange = Spreading(trainer._group)
    return trainer, batch


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        trainer, batch = job(*line.split())
        print(json.dumps(trainer.step(batch).seconds), flush=True)
