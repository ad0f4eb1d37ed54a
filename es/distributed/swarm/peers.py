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
from es.distributed.swarm.messages import Begin, Found, Hello, Proof, Ready, Returns
from es.distributed.swarm.network import REFUSED, Link, Server

if TYPE_CHECKING:
    from es.trainer import Trainer

PROBATION = 4  # chunks that must agree with the host's before any return is used
_MOST_BEHIND = 2  # lines that a volunteer may still have to take in when it gets a lease
_MOST_MISMATCHES = 3
_WINDOW = 256  # lines on their way to one volunteer
_KEPT_BYTES = 2**26  # of the journal
_EVICTED = "its returns were wrong beyond rounding"
_UNLIKE = "its weights keep differing from the host's, which only Trainer.step may change"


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
    deadline: float = 0.0  # until which the host leaves the jobs to it
    found: list[Found | None] = field(default_factory=list)  # the answer


@dataclass(eq=False)
class Volunteer:
    """One connection."""

    link: Link
    credit: Credit
    key: str  # of its credit
    has_begun: bool = False
    may_drift: bool = False  # as it is another kind of machine
    generation: int | None = None  # once it has taken in all that was sent. None if it needs a checkpoint.
    behind: int = 0  # checkpoints and lines that were sent, and that it has yet to take in
    is_loading: bool = False  # whether the first of those is a checkpoint
    mismatches: int = 0  # wrong proofs in a row
    loan: Loan | None = None
    last_lent: int = 0  # a generation
    _delays: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    _job_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=4))

    def is_free(self, generation: int) -> bool:
        is_level = self.generation == generation and self.behind <= _MOST_BEHIND and not self.is_loading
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

    def send_to(self, volunteer: Volunteer) -> None:
        """Send what it lacks, as far as its window allows."""
        if not self._has_lines_from(volunteer.generation):
            is_mid_step = self.end != self._trainer.strategy.generation
            if not volunteer.has_begun or volunteer.behind or is_mid_step:
                return
            # A wrong proof may mean that the weights were changed between steps, which an older checkpoint lacks.
            if self._checkpoint is None or (volunteer.mismatches and self._checkpoint[0] != self.end):
                self._checkpoint = self.end, checkpoint.encode(self._trainer.checkpoint_state(self._with_frozen))
            volunteer.generation, state = self._checkpoint
            volunteer.link.send_checkpoint(state)
            volunteer.behind, volunteer.is_loading = 1, True
        assert volunteer.generation is not None
        while volunteer.generation < self.end and volunteer.behind < _WINDOW:
            volunteer.link.send(self._lines[volunteer.generation - self.end])
            volunteer.generation += 1
            volunteer.behind += 1

    def _has_lines_from(self, generation: int | None) -> bool:
        """Whether the lines since then are kept, and are few or else shorter than a checkpoint."""
        if generation is None or not 0 <= (behind := self.end - generation) <= len(self._lines):
            return False
        weights = self._trainer.strategy.space.tensors
        return behind <= _WINDOW or behind * len(self._lines[-1]) <= sum(tensor.nbytes for tensor in weights)


class Peers:
    """The volunteers that are connected, and the credits of all that have helped. Only the training thread uses it."""

    def __init__(self, server: Server, notify: Callable[[str], None]) -> None:
        self.volunteers: dict[Link, Volunteer] = {}
        self.credits: dict[str, Credit] = {}  # by a digest of the key, which is the volunteer's own secret
        self.answered: list[Loan] = []  # from the right weights, and not yet judged
        self.own_seconds: deque[float] = deque(maxlen=8)  # that the host's last jobs took
        self.notify = notify
        self._inbox = server.inbox

    def lead(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._spec = messages.TrainerSpec.of(trainer)  # now, while it is still as a volunteer builds its own
        self._machine = messages.machine_of(trainer)

    def begin(
        self, task: messages.HostedTask | None, with_frozen: bool, entries: Iterable[dict[str, Any]] | None
    ) -> None:
        """Welcome volunteers to the present trainer. Those who knew the last one dial again."""
        self._welcome = messages.encode(messages.Welcome(self._spec, task))
        self._history = RecentJournal(self.trainer, with_frozen)
        if entries is not None:
            self._history.restart(0)
            for entry in entries:
                self._history.add(journal.to_line(entry))
        self._drop(self.volunteers.values(), CloseCode.SERVICE_RESTART)

    def saved_credits(self) -> dict[str, dict[str, Any]]:
        return {key: asdict(credit) for key, credit in self.credits.items() if credit.returned or credit.evicted}

    def restore_credits(self, saved: dict[str, dict[str, Any]]) -> None:
        self.credits |= {key: Credit(**credit) for key, credit in saved.items()}

    def announce(self) -> None:
        """Send the line of the step that the host is about to make, so that all update at once."""
        self._history.add(journal.to_line(self.trainer.entry() | {"step": self.trainer.strategy.generation + 1}))
        for volunteer in self.volunteers.values():
            self._history.send_to(volunteer)

    def start_generation(self, timeout: float) -> None:
        overdue, everyone = time.perf_counter() - timeout, self.volunteers.values()
        self._drop((one for one in everyone if one.loan and one.loan.start < overdue), CloseCode.TRY_AGAIN_LATER)
        present = {one.key for one in everyone}  # Callers who never help must not fill the memory.
        self.credits = {key: one for key, one in self.credits.items() if one.returned or one.evicted or key in present}
        if self._history.end != self.trainer.strategy.generation:  # It was loaded, or was told its losses by hand.
            self._history.restart(self.trainer.strategy.generation)
            for volunteer in everyone:
                volunteer.generation = None
        for volunteer in everyone:
            self._history.send_to(volunteer)

    def wait_until_level(self, seconds: float) -> None:
        """Wait, for at most so long, until the volunteers have taken in the last step."""
        deadline = time.perf_counter() + seconds
        while (left := deadline - time.perf_counter()) > 0:
            following = [one for one in self.volunteers.values() if one.has_begun]
            if all(one.generation == self._history.end and not one.behind for one in following):
                return
            self.listen(left)

    def is_evicted(self, key: str) -> bool:
        return key in self.credits and self.credits[key].evicted

    def evict(self, key: str, name: str) -> None:
        """It may have hung up, or dialled again, since it lied."""
        self.credits.setdefault(key, Credit(name)).evicted = True
        self.notify(f"volunteer {name!r} is evicted, as {_EVICTED}. The run goes on")
        self._drop((one for one in self.volunteers.values() if one.key == key), REFUSED, _EVICTED)

    def _drop(self, volunteers: Iterable[Volunteer], code: int, reason: str = "") -> None:
        for volunteer in list(volunteers):
            volunteer.link.close(code, reason)
            del self.volunteers[volunteer.link]

    def listen(self, wait: float = 0.0) -> bool:
        """Deal with the messages that have come, waiting so long for a first. Returns whether there were any."""
        count = self._inbox.qsize() or wait > 0  # A flood cannot keep the host here.
        for _ in range(count):
            try:
                link, message, arrival = self._inbox.get(timeout=max(wait, 0))
            except queue.Empty:
                return False
            if (volunteer := self.volunteers.get(link)) is not None:
                self._hear(volunteer, message, arrival)
                if link in self.volunteers:
                    self._history.send_to(volunteer)
            elif isinstance(message, Hello):
                self._admit(link, message)
            elif message is not None:
                link.close(CloseCode.POLICY_VIOLATION, "a message was out of turn")
        return count > 0

    def _admit(self, link: Link, hello: Hello) -> None:
        key = hashlib.sha256(hello.key).hexdigest()[:16]
        if hello.version != messages.VERSION:
            link.close(REFUSED, f"the host speaks version {messages.VERSION}: both need one Seedwise")
        elif self.is_evicted(key):
            link.close(REFUSED, _EVICTED)
        else:
            self._drop((earlier for earlier in self.volunteers.values() if earlier.key == key), CloseCode.GOING_AWAY)
            credit = self.credits.setdefault(key, Credit(messages.as_text(hello.name)))
            self.volunteers[link] = Volunteer(link, credit, key)
            link.send(self._welcome)

    def _hear(self, volunteer: Volunteer, message: messages.ToHost | None, arrival: float) -> None:
        loan = volunteer.loan
        match message:
            case Begin(generation, machine) if not volunteer.has_begun:
                volunteer.has_begun = True
                volunteer.generation = generation
                volunteer.may_drift = machine != self._machine
                self.notify(f"volunteer {volunteer.credit.name!r} has joined")
            case Ready() if volunteer.behind:
                volunteer.behind -= 1
                volunteer.is_loading = False
            case Returns(proof, seconds, found) if loan is not None and len(found) == len(loan.jobs):
                volunteer.loan = None
                if loan.proof.accepts(proof, volunteer.may_drift):
                    volunteer.mismatches = 0
                    volunteer.note_times(arrival - loan.start, seconds, len(found))
                    loan.found = found
                    self.answered.append(loan)
                else:
                    volunteer.mismatches += 1
                    volunteer.generation = None
                if volunteer.mismatches == _MOST_MISMATCHES:
                    self.notify(f"volunteer {volunteer.credit.name!r} is sent away, as {_UNLIKE}")
                    self._drop([volunteer], REFUSED, _UNLIKE)
            case _:
                self._drop([volunteer], CloseCode.POLICY_VIOLATION, "a message was out of turn")
