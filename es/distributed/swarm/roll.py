"""The volunteers that are there: letting them in, keeping them up to date, and sending them away."""

from __future__ import annotations

import hashlib
import queue
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from websockets.frames import CloseCode

from es.distributed.swarm import judging, messages
from es.distributed.swarm.history import History
from es.distributed.swarm.messages import REFUSED, Begin, Hello, Ready, Result
from es.distributed.swarm.server import Event, Link
from es.distributed.swarm.volunteers import Credit, Loan, Volunteer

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
