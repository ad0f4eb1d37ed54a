"""The volunteers as their host knows them: letting them in, keeping them up to date, and sending them away."""

from __future__ import annotations

import hashlib
import queue
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from websockets.frames import CloseCode

from es.core import checkpoint, journal
from es.core.protocols import Share
from es.distributed.swarm import messages
from es.distributed.swarm.messages import (
    Begin,
    Found,
    Hello,
    HostedTask,
    Proof,
    Ready,
    Returns,
    ToHost,
    TrainerSpec,
    Welcome,
)
from es.distributed.swarm.network import REFUSED, Link, Server

if TYPE_CHECKING:
    from es.trainer import Trainer

PROBATION = 4  # chunks that must agree with the host's before any return is used
_MOST_BEHIND = 2  # lines that a volunteer may still have to take in when it gets a lease
_MOST_MISMATCHES = 3
_WINDOW = 256  # lines on their way to one volunteer
_KEPT_BYTES = 2**26  # of the journal
_EVICTED = "its returns were wrong beyond rounding"


@dataclass
class Credit:
    """A volunteer's record. It outlasts a connection, and checkpoints keep it."""

    name: str
    chunks: int = 0  # that came in time, and were accepted
    steps: int = 0  # in which any did
    evicted: bool = False
    agreed: int = 0  # chunks that the host has checked
    returned: int = 0

    def audit_share(self, least: float, later: int = 0) -> float:
        """The chance of a check, for the chunk so many `later` than its next. Of its first 50, 14 are checked."""
        return max(least, PROBATION / (self.returned + later + 1))


@dataclass(eq=False)
class Loan:
    """A lease as the host keeps it, with all that it takes to judge an answer that comes generations late."""

    volunteer: Volunteer
    jobs: list[int]
    own: dict[int, Share]  # all that the host has found itself in that generation, as it comes
    sizes: np.ndarray  # how many numbers each job of that generation has
    proof: Proof
    start: float = field(default_factory=time.perf_counter)
    found: list[Found | None] | None = None  # the answer, once one has come from the right weights


@dataclass(eq=False)
class Volunteer:
    """One connection."""

    link: Link
    credit: Credit
    key: str  # of its credit
    has_begun: bool = False
    may_drift: bool = False  # as it is another kind of machine
    generation: int | None = None  # once it has taken in all that was sent. None if it needs a checkpoint.
    sent: int = 0  # checkpoints and lines
    taken: int = 0
    last_checkpoint: int = 0  # `sent` just after that
    mismatches: int = 0  # wrong proofs in a row
    loan: Loan | None = None
    last_lent: int = 0  # a generation
    _delays: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    _job_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=4))

    def is_free(self, generation: int) -> bool:
        is_level = self.generation == generation and self.taken >= max(self.last_checkpoint, self.sent - _MOST_BEHIND)
        return is_level and self.loan is None

    @property
    def is_trusted(self) -> bool:
        return self.credit.agreed >= PROBATION and bool(self._job_seconds)

    def note_times(self, round_trip: float, computing: float, jobs: int) -> None:
        computing = min(computing, round_trip)
        self._delays.append(round_trip - computing)
        self._job_seconds.append(computing / jobs)

    def seconds_for(self, jobs: int) -> float:
        """From lease to answer. One slow answer does not count, such as the first, which includes setting up."""
        return statistics.median_low(self._delays) + jobs * statistics.median_low(self._job_seconds)


class RecentJournal:
    """The newest lines of the journal, which lead to the generation `end`. They bring volunteers up to date."""

    def __init__(self, trainer: Trainer, with_frozen: bool) -> None:
        self._trainer = trainer
        self._with_frozen = with_frozen
        self.restart(trainer.strategy.generation)

    def restart(self, generation: int) -> None:
        self.end = generation
        self._lines: deque[bytes] = deque()
        self._bytes = 0
        self._checkpoint: tuple[int, bytes] | None = None  # the last that was sent, after its generation

    def add(self, line: bytes) -> None:
        self._lines.append(messages.encode(messages.JournalLine(line)))
        self._bytes += len(self._lines[-1])
        self.end += 1
        while self._bytes > _KEPT_BYTES:
            self._bytes -= len(self._lines.popleft())
        if self._checkpoint is not None and self.end - self._checkpoint[0] > min(_WINDOW, len(self._lines)):
            self._checkpoint = None

    def send_to(self, volunteer: Volunteer) -> int:
        """Send what it lacks, as far as its window allows. Returns the bytes."""
        size = 0
        if not self._has_lines_from(volunteer.generation):
            is_mid_step = self.end != self._trainer.strategy.generation
            if volunteer.taken < volunteer.sent or is_mid_step:
                return 0
            size = self._send_checkpoint(volunteer)
        assert volunteer.generation is not None
        while volunteer.generation < self.end and volunteer.sent - volunteer.taken < _WINDOW:
            line = self._lines[volunteer.generation - self.end]
            volunteer.link.send(line)
            volunteer.generation += 1
            volunteer.sent += 1
            size += len(line)
        return size

    def _has_lines_from(self, generation: int | None) -> bool:
        """Whether the lines since then are kept, and are few or else shorter than a checkpoint."""
        if generation is None or not 0 <= (behind := self.end - generation) <= len(self._lines):
            return False
        weights = self._trainer.strategy.space.tensors
        return behind <= _WINDOW or behind * len(self._lines[-1]) <= sum(tensor.nbytes for tensor in weights)

    def _send_checkpoint(self, volunteer: Volunteer) -> int:
        """A wrong proof may mean that the weights were changed between steps, and an older one would lack that."""
        if self._checkpoint is None or (volunteer.mismatches and self._checkpoint[0] != self.end):
            self._checkpoint = self.end, checkpoint.encode(self._trainer.checkpoint_state(self._with_frozen))
        volunteer.generation, data = self._checkpoint
        volunteer.link.send_checkpoint(data)
        volunteer.sent += 1
        volunteer.last_checkpoint = volunteer.sent
        return len(data)


class Peers:
    """The volunteers that are connected, and the credits of all that have helped. Only the training thread uses it."""

    def __init__(self, server: Server, notify: Callable[[str], None]) -> None:
        self.volunteers: dict[Link, Volunteer] = {}
        self.credits: dict[str, Credit] = {}  # by a digest of the key, which is the volunteer's own secret
        self.bytes_sent = 0
        self.notify = notify
        self._inbox = server.inbox

    def lead(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._spec = TrainerSpec.of(trainer)  # now, while the weights are still those that a volunteer starts from
        self._machine = messages.machine_of(trainer)

    def begin(self, task: HostedTask | None, with_frozen: bool, entries: Iterable[dict[str, Any]] | None) -> None:
        """Welcome volunteers to the present trainer. Those who knew the last one dial again."""
        self._welcome = messages.encode(Welcome(self._spec, task))
        self._history = RecentJournal(self._trainer, with_frozen)
        if entries is not None:
            self._history.restart(0)
            for entry in entries:
                self._history.add(journal.to_line(entry))
        self._drop_where(lambda _: True, CloseCode.SERVICE_RESTART)

    def saved_credits(self) -> dict[str, dict[str, Any]]:
        return {key: asdict(credit) for key, credit in self.credits.items() if credit.returned or credit.evicted}

    def restore_credits(self, saved: dict[str, dict[str, Any]]) -> None:
        self.credits |= {key: Credit(**credit) for key, credit in saved.items()}

    def announce(self) -> bytes:
        """Send the line of the step that the host is about to make, so that all update at once. Returns the line."""
        line = journal.to_line(self._trainer.entry() | {"step": self._trainer.strategy.generation + 1})
        self._history.add(line)
        self._update(self.volunteers.values())
        return line

    def start_generation(self, timeout: float) -> None:
        generation = self._trainer.strategy.generation
        if self._history.end != generation:  # The trainer was loaded, or was told its losses by hand.
            self._history.restart(generation)
            for volunteer in self.volunteers.values():
                volunteer.generation = None
        overdue = time.perf_counter() - timeout
        self._drop_where(lambda one: one.loan is not None and one.loan.start < overdue, CloseCode.TRY_AGAIN_LATER)
        self._update(self.volunteers.values())

    def send(self, volunteer: Volunteer, message: bytes) -> None:
        volunteer.link.send(message)
        self.bytes_sent += len(message)

    def _update(self, volunteers: Iterable[Volunteer]) -> None:
        self.bytes_sent += sum(self._history.send_to(one) for one in volunteers if one.has_begun)

    def wait_until_level(self, seconds: float) -> None:
        """Wait, for at most so long, until the volunteers have taken in the last step."""
        deadline = time.perf_counter() + seconds
        while (left := deadline - time.perf_counter()) > 0:
            following = [one for one in self.volunteers.values() if one.has_begun]
            if all(one.generation == self._history.end and one.taken == one.sent for one in following):
                return
            self.listen(left)

    def is_evicted(self, key: str) -> bool:
        return key in self.credits and self.credits[key].evicted

    def evict(self, key: str, name: str) -> None:
        """It may have hung up, or dialled again, since it lied."""
        self.credits.setdefault(key, Credit(name)).evicted = True
        self.notify(f"volunteer {name!r} is evicted, as {_EVICTED}. The run goes on")
        self._drop_where(lambda one: one.key == key, REFUSED, _EVICTED)

    def _drop_where(self, condition: Callable[[Volunteer], bool], code: int, reason: str = "") -> None:
        for volunteer in list(filter(condition, self.volunteers.values())):
            self._drop(volunteer, code, reason)

    def _drop(self, volunteer: Volunteer, code: int, reason: str) -> None:
        volunteer.link.close(code, reason)
        del self.volunteers[volunteer.link]
        if not volunteer.credit.returned and not volunteer.credit.evicted:
            del self.credits[volunteer.key]  # Callers who never help must not fill the memory.

    def listen(self, wait: float = 0.0) -> list[Loan]:
        """Deal with the messages that have come, waiting so long for a first. Returns the loans that they end."""
        ended = []
        for _ in range(self._inbox.qsize() or wait > 0):  # A flood cannot keep the host here.
            try:
                link, message, arrival = self._inbox.get(timeout=max(wait, 0))
            except queue.Empty:
                break
            if (volunteer := self.volunteers.get(link)) is not None:
                loan = volunteer.loan
                self._hear(volunteer, message, arrival)
                if loan is not None and volunteer.loan is None:
                    ended.append(loan)
                if link in self.volunteers:
                    self._update([volunteer])
            elif isinstance(message, Hello):
                self._admit(link, message)
            elif message is not None:
                link.close(CloseCode.POLICY_VIOLATION, "a message was out of turn")
        return ended

    def _admit(self, link: Link, hello: Hello) -> None:
        key = hashlib.sha256(hello.key).hexdigest()[:16]
        if hello.version != messages.VERSION:
            link.close(REFUSED, f"the host speaks version {messages.VERSION}: both need one Seedwise")
        elif self.is_evicted(key):
            link.close(REFUSED, _EVICTED)
        else:
            self._drop_where(lambda earlier: earlier.key == key, CloseCode.GOING_AWAY)
            credit = self.credits.setdefault(key, Credit(messages.as_text(hello.name)))
            self.volunteers[link] = Volunteer(link, credit, key)
            self.send(self.volunteers[link], self._welcome)

    def _hear(self, volunteer: Volunteer, message: ToHost | None, arrival: float) -> None:
        loan = volunteer.loan
        match message:
            case Begin(generation, machine) if not volunteer.has_begun:
                volunteer.has_begun = True
                volunteer.generation = generation
                volunteer.may_drift = machine != self._machine
                self.notify(f"volunteer {volunteer.credit.name!r} has joined")
            case Ready(taken) if volunteer.taken <= taken <= volunteer.sent:
                volunteer.taken = taken
            case Returns(proof, seconds, found) if loan is not None and len(found) == len(loan.jobs):
                volunteer.loan = None
                if loan.proof.accepts(proof, volunteer.may_drift):
                    volunteer.mismatches = 0
                    volunteer.note_times(arrival - loan.start, seconds, len(found))
                    loan.found = found
                else:
                    self._note_mismatch(volunteer)
            case _:
                volunteer.loan = None
                self._drop(volunteer, CloseCode.POLICY_VIOLATION, "a message was out of turn")

    def _note_mismatch(self, volunteer: Volunteer) -> None:
        volunteer.mismatches += 1
        volunteer.generation = None
        if volunteer.mismatches == _MOST_MISMATCHES:
            reason = "its weights keep differing from the host's, which only Trainer.step may change"
            self.notify(f"volunteer {volunteer.credit.name!r} is sent away, as {reason}")
            self._drop(volunteer, REFUSED, reason)
