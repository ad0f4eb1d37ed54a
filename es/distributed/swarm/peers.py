"""The volunteers that are there: letting them in, keeping them up to date, and sending them away."""

from __future__ import annotations

import hashlib
import queue
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from websockets.frames import CloseCode

from es.core.protocols import Leader, Proof, Share
from es.distributed.swarm import audit as judging
from es.distributed.swarm import messages
from es.distributed.swarm.messages import REFUSED, Begin, Hello, Ready, Result
from es.distributed.swarm.network import Event, Link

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


_MOST_MISMATCHES = 3
_EVICTED = "its returns were wrong beyond rounding"


class Answer(NamedTuple):
    volunteer: Volunteer
    loan: Loan
    result: Result | None  # None if there will be none that counts


class Roll:
    """Only the training thread uses it."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.volunteers: dict[Link, Volunteer] = {}
        self.credits: dict[str, Credit] = {}  # by a digest of the key, which is the volunteer's own secret
        self.bytes_sent = 0
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._notify = notify

    def begin(self, history: History, welcome: bytes) -> None:
        """For a new trainer. Those who knew the last one dial again."""
        self._history = history
        self._welcome = welcome
        for volunteer in list(self.volunteers.values()):
            self._drop(volunteer, CloseCode.SERVICE_RESTART)

    def send(self, volunteer: Volunteer, message: bytes) -> None:
        volunteer.link.send(message)
        self.bytes_sent += len(message)

    def feed_all(self) -> None:
        for volunteer in self.volunteers.values():
            self._feed(volunteer)

    def bring_level(self, seconds: float) -> None:
        """Wait, for at most so long, until the volunteers have taken in the last step."""
        deadline = time.perf_counter() + seconds
        while (left := deadline - time.perf_counter()) > 0:
            following = [one for one in self.volunteers.values() if one.has_begun]
            if all(one.generation == self._history.end and one.taken == one.fed for one in following):
                return
            list(self.answers(left))

    def _feed(self, volunteer: Volunteer) -> None:
        if volunteer.has_begun:
            self.bytes_sent += self._history.feed(volunteer)

    def drop_silent(self, timeout: float) -> None:
        for volunteer in list(self.volunteers.values()):
            if volunteer.loan is not None and time.perf_counter() - volunteer.loan.start > timeout:
                self._drop(volunteer, CloseCode.TRY_AGAIN_LATER)

    def is_evicted(self, key: str) -> bool:
        return key in self.credits and self.credits[key].evicted

    def evict(self, key: str, name: str) -> None:
        """It may have hung up, or dialled again, since it lied."""
        self.credits.setdefault(key, Credit(name)).evicted = True
        self._notify(f"volunteer {name!r} is evicted, as {_EVICTED}. The run goes on")
        for same in [other for other in self.volunteers.values() if other.key == key]:
            self._drop(same, REFUSED, _EVICTED)

    def _drop(self, volunteer: Volunteer, code: int, reason: str = "") -> None:
        volunteer.link.close(code, reason)
        if self.volunteers.pop(volunteer.link, None) and not volunteer.credit.returned and not volunteer.credit.evicted:
            del self.credits[volunteer.key]  # Callers who never help must not fill the memory.

    def answers(self, wait: float = 0.0) -> Iterator[Answer]:
        """Deal with the messages that have come, waiting so long for a first. Yields the leases that they settle."""
        for _ in range(self.events.qsize() or wait > 0):  # A flood cannot keep the host here.
            try:
                event = self.events.get(timeout=max(wait, 0))
            except queue.Empty:
                return
            volunteer = self.volunteers.get(event.link)
            if volunteer is not None:
                yield from self._hear(volunteer, event)
            elif isinstance(event.message, Hello):
                self._admit(event.link, event.message)
            elif event.message is not None:
                event.link.close(CloseCode.POLICY_VIOLATION, "a message was out of turn")

    def _admit(self, link: Link, hello: Hello) -> None:
        if hello.version != messages.VERSION:
            link.close(REFUSED, f"the host speaks version {messages.VERSION}: both need one Seedwise")
            return
        key = hashlib.sha256(hello.key).hexdigest()[:16]
        for earlier in [other for other in self.volunteers.values() if other.key == key]:
            self._drop(earlier, CloseCode.GOING_AWAY)
        credit = self.credits.setdefault(key, Credit(messages.as_text(hello.name)))
        if credit.evicted:
            link.close(REFUSED, _EVICTED)
            return
        self.volunteers[link] = volunteer = Volunteer(link, credit, key)
        self.send(volunteer, self._welcome)

    def _hear(self, volunteer: Volunteer, event: Event) -> Iterator[Answer]:
        loan = volunteer.loan
        match event.message:
            case Begin(generation, machine) if not volunteer.has_begun:
                volunteer.has_begun = True
                volunteer.generation = generation
                volunteer.machine = machine
                self._notify(f"volunteer {volunteer.credit.name!r} has joined")
            case Ready(taken) if volunteer.taken <= taken <= volunteer.fed:
                volunteer.taken = taken
            case Result() as result if loan is not None and len(result.found) == len(loan.jobs):
                volunteer.loan = None
                is_proved = self._check_proof(volunteer, loan, result)
                if is_proved:
                    volunteer.note_times(event.time - loan.start, result.seconds, len(loan.jobs))
                yield Answer(volunteer, loan, result if is_proved else None)
            case _:
                self._drop(volunteer, CloseCode.POLICY_VIOLATION, "a message was out of turn")
                if loan is not None:
                    yield Answer(volunteer, loan, None)
        if volunteer.link in self.volunteers:
            self._feed(volunteer)

    def _check_proof(self, volunteer: Volunteer, loan: Loan, result: Result) -> bool:
        if judging.proves(result, loan.proof, volunteer.machine):
            volunteer.mismatches = 0
            return True
        volunteer.mismatches += 1
        volunteer.generation = None
        if volunteer.mismatches == _MOST_MISMATCHES:
            reason = "its weights keep differing from the host's, which only Trainer.step may change"
            self._notify(f"volunteer {volunteer.credit.name!r} is sent away, as {reason}")
            self._drop(volunteer, REFUSED, reason)
        return False
