"""A generation's traffic: a short header from every worker, and then the results of its share."""

from __future__ import annotations

import time

import numpy as np

from es.core.errors import TrainingError
from es.core.protocols import Audit, Checks, Gathered, Status, Transport, Work
from es.distributed.audit import cross_check, differing_ranks
from es.distributed.dealing import deal, updated_speeds

_HEADER = np.dtype([*((name, "<u4") for name in Checks._fields), ("clock", "<f4"), ("seconds", "<f4"), ("flags", "u1")])
_STOP, _UNBATCHED = 1, 2
_MISMATCHES = {
    "batch": "the batches differ between workers {ranks}. Every worker must pass the same batch: seed the shuffle "
    "alike on all, as in DataLoader(..., generator=torch.Generator().manual_seed(0)), and use no DistributedSampler",
    "settings": "the generation, seed, lr, sigma or chunk size differs between workers {ranks}: change them on all "
    "workers alike",
}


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
        mine = work.run(range(shares[transport.rank], shares[transport.rank + 1]))
        finished = time.perf_counter()

        status = transport.own_status()
        flags = _STOP * status.stop | _UNBATCHED * (mine.refusal is not None)
        header = np.array((*checks, status.seconds, finished - start, flags), _HEADER).tobytes()
        headers = np.frombuffer(transport.gather(header, np.full(transport.size, len(header))), _HEADER)
        for column, message in _MISMATCHES.items():
            if ranks := differing_ranks(headers[column]):
                raise TrainingError(message.format(ranks=ranks))

        sizes = np.diff(work.edges[shares]) * mine.numbers.itemsize
        numbers = np.frombuffer(transport.gather(mine.numbers.tobytes(), sizes), mine.numbers.dtype).copy()
        any_flags = np.bitwise_or.reduce(headers["flags"])
        transport.status = Status(float(headers["clock"].max()), bool(any_flags & _STOP))
        costs = np.diff(np.append(0, work.costs.cumsum())[shares])
        self._speeds = updated_speeds(self._speeds, costs, headers["seconds"].astype(np.float64))
        transport.seconds_waited += time.perf_counter() - finished
        if drifted := differing_ranks(headers["weights"]):
            return Gathered(numbers, drifted=drifted)

        if audit.share and transport.size > 1:
            cross_check(transport, work, numbers, shares, audit)
        refusal = mine.refusal
        if refusal is None and any_flags & _UNBATCHED:
            refusal = "vmap failed on another worker"
        return Gathered(numbers, None if mine.observed is None else transport.add_up(mine.observed), refusal)
