"""A generation's traffic: a short header from every worker, and then the results of its share."""

from __future__ import annotations

import struct
import time

import numpy as np

from es.cluster.audit import cross_check, differing_ranks
from es.cluster.dealing import deal, updated_speeds
from es.errors import TrainingError
from es.protocols import Audit, Checks, Gathered, Status, Transport, Work

_HEADER = struct.Struct("<IIIffB")
_STOP, _UNBATCHED = 1, 2
_MISMATCHES = (
    "the batches differ between workers {ranks}. Every worker must pass the same batch: seed the shuffle alike on "
    "all, as in DataLoader(..., generator=torch.Generator().manual_seed(0)), and use no DistributedSampler",
    "the generation, seed, lr, sigma or chunk size differs between workers {ranks}: change them on all workers alike",
)


class Exchange:
    """Deals each generation's jobs by the speeds that the workers have shown, and gathers the results."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._speeds = np.ones(transport.size)

    def __call__(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        """The header goes first because workers that disagree may also disagree on the shares' sizes."""
        transport = self._transport
        if len(self._speeds) != transport.size:
            self._speeds = np.ones(transport.size)
        shares = deal(work.costs, self._speeds)
        start = time.perf_counter()
        mine = work.run(shares[transport.rank])
        finished = time.perf_counter()

        status = transport.own_status()
        flags = _STOP * status.stop | _UNBATCHED * (mine.refusal is not None)
        header = _HEADER.pack(*checks, status.seconds, finished - start, flags)
        headers = _HEADER.iter_unpack(transport.gather(header, [len(header)] * transport.size))
        *columns, weights, clocks, seconds, all_flags = zip(*headers, strict=True)
        for column, message in zip(columns, _MISMATCHES, strict=True):
            if ranks := differing_ranks(column):
                raise TrainingError(message.format(ranks=ranks))

        sizes = [work.size(share) * mine.numbers.itemsize for share in shares]
        numbers = np.frombuffer(transport.gather(mine.numbers.tobytes(), sizes), mine.numbers.dtype).copy()
        transport.status = Status(max(clocks), any(flag & _STOP for flag in all_flags))
        costs = [sum(work.costs[share.start : share.stop].tolist()) for share in shares]
        self._speeds = updated_speeds(self._speeds, costs, seconds)
        transport.seconds_waited += time.perf_counter() - finished
        if drifted := differing_ranks(weights):
            return Gathered(numbers, drifted=drifted)

        if audit.share and transport.size > 1:
            cross_check(transport, work, numbers, shares, audit)
        refusal = mine.refusal
        if refusal is None and any(flag & _UNBATCHED for flag in all_flags):
            refusal = "vmap failed on another worker"
        return Gathered(numbers, self._tallies(mine.observed), refusal)

    def _tallies(self, mine: bytes) -> list[bytes]:
        if not mine:
            return []
        everyone = self._transport.gather(mine, [len(mine)] * self._transport.size)
        return [everyone[start : start + len(mine)] for start in range(0, len(everyone), len(mine))]
