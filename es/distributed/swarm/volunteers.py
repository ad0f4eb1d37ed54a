"""What the host knows of a volunteer."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from es.core.protocols import Proof, Share
from es.distributed.swarm.server import Link

PROBATION = 4  # chunks that must agree with the host's before any return is used
_MOST_BEHIND = 2  # entries that it may still have to take in when it gets a lease


@dataclass
class Credit:
    """It outlasts a connection."""

    name: str
    chunks: int = 0  # that came in time, and were accepted
    steps: int = 0  # in which any did
    evicted: bool = False
    agreed: int = 0  # chunks that the host has checked
    returned: int = 0

    def audit_share(self, least: float, later: int = 0) -> float:
        """For the chunk that is so many `later` than its next. Of its first 50, a liar has 14 checked."""
        return max(least, PROBATION / (self.returned + later + 1))


@dataclass(eq=False)
class Loan:
    """A lease, as the host keeps it."""

    jobs: list[int]
    audited: set[int]  # The volunteer is never told.
    own: dict[int, Share]  # all that the host has found itself in that generation, as it comes
    sizes: np.ndarray  # how many numbers each job of that generation has
    proof: Proof
    rounding: float
    start: float
    deadline: float | None  # None if the host waits for none of it


@dataclass(eq=False)
class Volunteer:
    link: Link
    credit: Credit
    key: str  # of its credit
    has_begun: bool = False
    machine: str = ""
    generation: int | None = None  # once it has taken in all that was sent. None if it needs a state.
    fed: int = 0  # states and entries sent
    taken: int = 0
    state_mark: int = 0  # `fed` just after the last state
    mismatches: int = 0  # wrong proofs in a row
    loan: Loan | None = None
    last_lent: int = 0  # a generation
    _delays: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    _paces: deque[float] = field(default_factory=lambda: deque(maxlen=4))

    def is_free(self, generation: int) -> bool:
        is_level = self.generation == generation and self.taken >= max(self.state_mark, self.fed - _MOST_BEHIND)
        return is_level and self.loan is None

    @property
    def is_trusted(self) -> bool:
        return self.credit.agreed >= PROBATION and bool(self._paces)

    def note_times(self, round_trip: float, computing: float, jobs: int) -> None:
        computing = min(computing, round_trip)
        self._delays.append(round_trip - computing)
        self._paces.append(computing / jobs)

    def seconds_for(self, jobs: int) -> float:
        """From lease to result. One slow answer does not count, such as the first, which includes setting up."""
        return statistics.median_low(self._delays) + jobs * statistics.median_low(self._paces)
