"""One worker alone. It needs no MPI library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from es.core.protocols import Audit, Checks, Gathered, Sizes, Transport, Work


class LocalTransport(Transport):
    @classmethod
    def open(cls, comm: Any) -> Transport | None:
        is_local = comm is None or (isinstance(comm, str) and comm == "local")
        return cls() if is_local else None

    @property
    def rank(self) -> int:
        return 0

    @property
    def names(self) -> list[int]:
        return [0]

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        share = work.run(range(len(work.costs)))
        self.status = self.own_status()
        return Gathered(share.numbers, share.observed, share.refusal)

    def gather(self, mine: bytes, sizes: Sizes | None = None) -> bytes:
        return mine

    def broadcast(self, data: bytes | None) -> bytes:
        assert data is not None
        return data

    def from_first(self, produce: Callable[[], bytes]) -> bytes:
        return produce()

    def host_peers(self) -> tuple[int, int]:
        return 0, 1
