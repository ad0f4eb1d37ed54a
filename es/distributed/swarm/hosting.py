"""All that a host keeps from one generation to the next. It needs the extra `swarm`."""

from __future__ import annotations

import dataclasses
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from websockets.frames import CloseCode

from es.core.errors import InputError
from es.core.protocols import Audit, Checks, Gathered, Leader, T, Work
from es.distributed.swarm import messages
from es.distributed.swarm.audit import AuditLog, Claim, Review
from es.distributed.swarm.invitation import Credentials, Invitation, split_address
from es.distributed.swarm.network import Listener, Server
from es.distributed.swarm.peers import Credit, History, Roll
from es.distributed.swarm.round import Round

_ANY_ADDRESS = ("0.0.0.0", "[::]")
_LEVEL_SECONDS = 2.0  # that volunteers get to reach the final weights


class Hosting:
    """It takes its port at once, and lets nobody in before `invite`. An invitation may already be at `earlier`."""

    def __init__(self, listen: str, advertise: str | None, earlier: Path | None, notify: Callable[[str], None]) -> None:
        host, port = split_address("listen", listen)
        shown, shown_port = split_address("advertise", advertise or host, 0)
        if earlier is not None and earlier.exists():  # A file of the user's is refused here, and so is never replaced.
            _, earlier_port = split_address("listen", Invitation.read(earlier).address)
            if not port and not shown_port:
                port = earlier_port
        try:
            self._listener = Listener(host, port)
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        if shown in _ANY_ADDRESS:
            shown = socket.gethostname()
        self.address = f"{shown}:{shown_port or self._listener.getsockname()[1]}"
        self.task: messages.Task | None = None  # what `es join` builds its model from
        self.sends_frozen = True
        self.roll = Roll(notify)
        self._notify = notify
        self._server: Server | None = None
        self._leader: Leader | None = None
        self._log: AuditLog | None = None
        self._claims: dict[str, Claim] = {}  # of the last round
        self._line = b""  # of the last step
        self._paces: deque[float] = deque(maxlen=8)
        self._has_told_of_idlers = False

    @property
    def is_open(self) -> bool:
        return self._server is not None and self._leader is not None

    def lead(self, leader: Leader) -> None:
        self._leader = leader
        self._terms = leader.terms()  # now, while the weights are still those that a volunteer starts from
        if self.is_open:
            self._begin(leader)

    def invite(self, path: Path, is_fresh: bool, journal: Iterable[bytes] = ()) -> None:
        """Write the invitation, and open the door. `journal` has the lines from the first step on, if any are known."""
        self._server = Server(self._listener, Credentials(path, self.address, is_fresh), self.roll.events)
        if self._leader is not None:
            self._begin(self._leader)
            self._history.restart(0)
            for line in journal:
                self._history.add(line)

    def _begin(self, leader: Leader) -> None:
        self._history = History(leader, self.sends_frozen)
        welcome = messages.Welcome(self._terms, self.task)
        self.roll.begin(self._history, messages.encode(welcome))

    def keep_log(self, folder: Path, batches: Callable[[int], Any] | None, files: Sequence[Path] = ()) -> AuditLog:
        """From now on, steps can be reviewed. The arguments are those of `AuditLog`."""
        assert self._leader is not None
        if self._log is not None:
            self._log.close()
        self._log = AuditLog(folder, self._leader, batches, files)
        self.review = Review(self._log, self._leader, self.roll, self._notify)
        return self._log

    def take_step(self, step: Callable[[Any], T], batch: Any) -> T:
        assert self._log is not None
        self._log.follow()
        report = step(batch)
        self._log.add(self._line, batch, self._claims)
        return report

    def run_round(self, work: Work, checks: Checks, audit: Audit, timeout: float) -> tuple[Round, Gathered]:
        assert self._leader is not None
        roll = self.roll
        if self._history.end != self._leader.generation:  # The trainer was loaded, or was told its losses by hand.
            self._history.restart(self._leader.generation)
            for volunteer in roll.volunteers.values():
                volunteer.generation = None
        roll.drop_silent(timeout)
        roll.feed_all()
        if len(roll.volunteers) >= len(work.costs) and not self._has_told_of_idlers:
            self._has_told_of_idlers = True
            self._notify(f"some volunteers sit idle, as there are only {len(work.costs)} chunks: raise min_chunks")
        generation = Round(work, checks, audit, self._leader, roll, self._paces)
        gathered = generation.run()
        self._claims = generation.claims()
        if self._claims and self._log is not None:
            self._log.save_state()
        return generation, gathered

    def announce(self) -> None:
        assert self._leader is not None
        self._line = self._leader.next_line()
        self._history.add(self._line)
        self.roll.feed_all()

    def credits(self) -> dict[str, dict[str, Any]]:
        """For a checkpoint."""
        return {key: dataclasses.asdict(one) for key, one in self.roll.credits.items() if one.returned or one.evicted}

    def restore_credits(self, credits: dict[str, dict[str, Any]]) -> None:
        self.roll.credits.update({key: Credit(**one) for key, one in credits.items()})

    def close(self, has_ended: bool) -> None:
        if has_ended and self.is_open:
            self.roll.bring_level(_LEVEL_SECONDS)
        if self._server is not None:
            self._server.close(messages.ENDED if has_ended else CloseCode.SERVICE_RESTART)
            self._server = None
        self._listener.close()
        if self._log is not None:
            self._log.close()
