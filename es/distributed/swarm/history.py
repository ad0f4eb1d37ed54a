"""Bringing volunteers up to date, from the journal if that is shorter than a checkpoint."""

from __future__ import annotations

from collections import deque

from es.core.protocols import Leader
from es.distributed.swarm import messages
from es.distributed.swarm.volunteers import Volunteer

WINDOW = 256  # entries on their way to one volunteer
_KEPT_BYTES = 2**26


class History:
    """The newest lines of the journal, which lead to the generation `end`."""

    def __init__(self, leader: Leader, with_frozen: bool) -> None:
        self._leader = leader
        self._with_frozen = with_frozen
        self.end = leader.generation
        self._entries: deque[bytes] = deque()
        self._bytes = 0
        self._state: tuple[int, bytes] | None = None  # the last that was sent, and its generation

    def restart(self, generation: int) -> None:
        self.end = generation
        self._entries.clear()
        self._bytes = 0
        self._state = None

    def add(self, line: bytes) -> None:
        self._entries.append(messages.encode(messages.Entry(line)))
        self._bytes += len(self._entries[-1])
        self.end += 1
        while self._bytes > _KEPT_BYTES:
            self._bytes -= len(self._entries.popleft())
        if self._state is not None and self.end - self._state[0] > min(WINDOW, len(self._entries)):
            self._state = None

    def feed(self, volunteer: Volunteer) -> int:
        """Send what it lacks, as far as its window allows. Returns the bytes."""
        sent = 0
        if not self._leads_on(volunteer.generation):
            is_mid_step = self.end != self._leader.generation
            if volunteer.taken < volunteer.fed or is_mid_step:
                return 0
            sent = self._send_state(volunteer)
        assert volunteer.generation is not None
        while volunteer.generation < self.end and volunteer.fed - volunteer.taken < WINDOW:
            entry = self._entries[volunteer.generation - self.end]
            volunteer.link.send(entry)
            volunteer.generation += 1
            volunteer.fed += 1
            sent += len(entry)
        return sent

    def _leads_on(self, generation: int | None) -> bool:
        """Whether the journal is the way from there."""
        if generation is None or not 0 <= (behind := self.end - generation) <= len(self._entries):
            return False
        return behind <= WINDOW or behind * len(self._entries[-1]) <= self._leader.least_state_bytes

    def _send_state(self, volunteer: Volunteer) -> int:
        """A wrong proof may mean that the weights were changed between steps, and an older state would lack that."""
        if self._state is None or (volunteer.mismatches and self._state[0] != self.end):
            self._state = self.end, self._leader.state(self._with_frozen)
        volunteer.generation, state = self._state
        volunteer.link.send_state(state)
        volunteer.fed += 1
        volunteer.state_mark = volunteer.fed
        return len(state)
