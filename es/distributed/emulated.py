"""One worker that does its real work in a job of many, whose other workers are made up. It is only good for timing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from torch import Tensor

from es.core.protocols import Audit, Checks, Gathered, Sizes, Team, Work
from es.distributed.collective import Exchange, deal
from es.distributed.transport import LocalTransport


class EmulatedTransport(LocalTransport):
    """It has the dearest share of workers that are equally fast. Every other worker echoes its messages at once."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.jobs = 0  # the most in one exchange, of which a step may have several
        self.gathered_bytes = 0  # in the last exchange, from all workers
        self._names = list(range(workers))
        self._rank = 0
        self._random = np.random.default_rng(0)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def names(self) -> list[int]:
        return self._names

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        self.jobs = max(self.jobs, len(work.costs))
        self.gathered_bytes = 0
        shares = deal(work.costs, np.ones(self.size))
        self._rank = int(np.diff(np.append(0, work.costs.cumsum())[shares]).argmax())
        gathered = Exchange(self)(work, checks, Audit())
        self._rank = 0
        # Echoed losses would tie, and an update's time depends on how its weights are spread.
        spread = self._random.random(len(gathered.numbers), np.float32)
        return gathered._replace(numbers=gathered.numbers * (1 + spread))

    def gather(self, mine: bytes, sizes: Sizes | None = None) -> bytes:
        total = len(mine) * self.size if sizes is None else int(np.sum(sizes))
        self.bytes_sent += len(mine)
        self.gathered_bytes += total
        return (mine * -(-total // len(mine)))[:total] if mine else bytes(total)

    def add_up(self, mine: np.ndarray) -> np.ndarray:
        return mine * self.size

    def notify(self, message: str) -> None:
        """Its notices would be about a run that nobody has asked for."""


class EmulatedTeam(Team):
    """Computes the part of worker `place` among `count`, and leaves out the others'. `size` is 0 on a GPU."""

    def __init__(self, count: int, size: int) -> None:
        self.place = 0
        self.count = count
        self.has_memory = size > 0
        self._halves = list(np.full((2, size), 0, np.uint8))  # written, so that its pages are there

    def add_up(self, part: Callable[[int, int], Tensor]) -> Tensor:
        return part(0, 1) if self.has_memory else part(self.place, self.count)

    def fill(self, write: Callable[[np.ndarray, int, int], None]) -> np.ndarray:
        self._halves.reverse()
        write(self._halves[0], self.place, self.count)
        return self._halves[0]
