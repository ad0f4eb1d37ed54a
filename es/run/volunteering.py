"""A volunteer: it follows a host's run by its journal, and evaluates the chunks that it is lent."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from es.core import checkpoint, journal
from es.core.batches import quick_fingerprint, tensors_in
from es.core.errors import (
    InputError,
    NonFiniteError,
    SeedwiseError,
    TrainingError,
    check_number,
    check_same,
    first_line,
)
from es.core.protocols import Loss
from es.distributed.swarm.invitation import Invitation, check_installed
from es.strategies.base import Strategy
from es.trainer import Trainer

if TYPE_CHECKING:
    from es.distributed.swarm.messages import Lease, Returns, Welcome

Batches = Callable[[int], Any]  # from the number of steps that are finished to the next one's batch
Build = Callable[["Welcome"], tuple[Strategy[Any], Loss, Batches]]
PATIENCE = 1800.0
_STATE_TIMES, _STATE_SPARE = 16, 2**26  # A host's state may be so many times as large as ours, and so many bytes more.


def volunteer(
    invitation: str | os.PathLike[str],
    strategy: Strategy[Any],
    loss: Loss,
    batches: Batches,
    *,
    name: str | None = None,
    timeout: float = PATIENCE,
) -> int:
    """Help the run of an `es.Swarm` until it ends.

    Args:
        invitation: The invitation's file, or the line in it.
        strategy: A strategy made as the host made its own. The weights need not be the same.
        loss: The same loss as the host's.
        batches: `batches(n)` is the batch that the host steps on when its strategy's `generation` is n.
        name: The name by which the host credits this volunteer, of up to 64 characters. By default it is random.
        timeout: For how many seconds a host that is lost is dialled again.

    Returns:
        The number of chunks that this volunteer has evaluated.
    """
    if not callable(batches):
        raise InputError(f"batches must be a function from a generation to its batch, not a {type(batches).__name__}")
    source = invitation if isinstance(invitation, str) else Path(invitation)
    return serve(Invitation.read(source), lambda _: (strategy, loss, batches), name, timeout)


def serve(invitation: Invitation, build: Build, name: str | None, timeout: float) -> int:
    """`build` is called again if the host comes back with other settings."""
    check_installed()
    from es.distributed.swarm import messages
    from es.distributed.swarm.network import Client

    name = f"volunteer-{os.urandom(4).hex()}" if name is None else name
    if not isinstance(name, str) or not 0 < len(name) <= 64 or not name.isprintable():
        raise InputError(f"a name must have 1 to 64 printable characters, not {name!r:.100}")
    hello = messages.Hello(messages.VERSION, os.urandom(16), name)
    follower: Follower | None = None
    chunks = 0
    with contextlib.closing(Client(invitation, hello, check_number("timeout", timeout))) as client:
        for message in client.messages():
            if isinstance(message, messages.Welcome):
                if follower is None or follower.welcome != message:
                    follower = Follower(*build(message), message)
                own_bytes = sum(tensor.nbytes for tensor in tensors_in(follower.checkpoint_state()))
                client.checkpoint_limit = _STATE_TIMES * own_bytes + _STATE_SPARE
                generation = follower.strategy.generation if follower.can_follow_journal else None
                client.answer(messages.Begin(generation, messages.machine_of(follower)))
            elif follower is None:
                raise TrainingError("the host sent a message out of turn")
            elif isinstance(message, messages.Lease):
                returns = follower.work_on(message, client.is_connected)
                client.answer(returns)
                chunks += sum(found is not None for found in returns.found)
            else:
                if isinstance(message, messages.JournalLine):
                    follower.take_line(message.line)
                else:
                    follower.take_checkpoint(message.data)
                client.answer(messages.Ready())
                follower.look_ahead()
    return chunks


@contextlib.contextmanager
def _from_the_host(what: str) -> Iterator[None]:
    try:
        yield
    except (SeedwiseError, MemoryError):
        raise
    except Exception as error:
        raise TrainingError(f"the host's {what} cannot be used: {first_line(error)!r:.200}") from error


class Follower(Trainer):
    """A trainer that takes its steps from the host's journal, and its plans from the host's leases."""

    def __init__(self, strategy: Strategy[Any], loss: Loss, batches: Batches, welcome: Welcome) -> None:
        from es.distributed.swarm.messages import SHARED_OPTIONS, TrainerSpec

        theirs = welcome.spec
        with _from_the_host("welcome"):
            options = {name: theirs.options[name] for name in SHARED_OPTIONS}
        super().__init__(strategy, loss, comm="local", **options)
        own = TrainerSpec.of(self)
        check_same("the host's strategy has other settings", theirs.settings, own.settings)
        if theirs.shapes != own.shapes:
            raise InputError("the host's model has other parameters, shapes or types than this one")
        self.welcome = welcome
        self.can_follow_journal = theirs.unsearched == own.unsearched  # Only a checkpoint has the other tensors.
        self._batches = batches
        self._ready: tuple[int, int, Any] | None = None  # a generation, its batch's checksum, and that batch prepared
        self._was_lent = False

    def take_checkpoint(self, data: bytes) -> None:
        self._ready = None
        with _from_the_host("checkpoint"):
            self.load_state_dict(checkpoint.decode(data))
        self._caller.min_chunks = 1  # Only the host plans.

    def take_line(self, line: bytes) -> None:
        """If the host's own update has failed too, its next proof will differ, and a checkpoint follows."""
        generation = self.strategy.generation
        batch = self._batches(generation) if self._caller.has_running_state() else ...
        with _from_the_host("journal"), contextlib.suppress(NonFiniteError):
            entry = journal.from_line(line)
            if entry is not None and entry["step"] == generation + 1:
                self.redo(entry, batch)

    def look_ahead(self) -> None:
        """Prepare the next batch while the host does. There may be none, and any other error will come again."""
        if self._was_lent:
            self._was_lent = False
            with contextlib.suppress(Exception):
                self._batch()

    def _batch(self) -> tuple[int, Any]:
        if self._ready is None or self._ready[0] != self.strategy.generation:
            batch = self._batches(self.strategy.generation)
            self._ready = self.strategy.generation, quick_fingerprint(batch), self.prepared(batch)
        return self._ready[1:]

    def work_on(self, lease: Lease, is_wanted: Callable[[], bool]) -> Returns:
        """A job that cannot be done by the host's plan is left to the host."""
        from es.distributed.swarm.messages import Found, Proof, Returns

        found: list[Found | None] = [None] * len(lease.jobs)
        if lease.generation != self.strategy.generation:
            return Returns(Proof(-1, []), 0.0, found)  # A wrong proof brings a checkpoint.
        self._was_lent = True
        if self.engine.state_dict()["plan"] != lease.conditions.plan:
            self._ready = None  # The plan decides in which precision a batch is prepared.
        with _from_the_host("lease"):
            lease.conditions.apply_to(self)
        checksum, batch = self._batch()
        if checksum != lease.batch:
            raise InputError(f"the batch of step {lease.generation + 1} is not the host's: both need the same data")
        work = self.engine.work(self.engine.ask(), batch)
        if vars(work.plan) != lease.conditions.plan or max(lease.jobs, default=0) >= len(work.costs):
            raise TrainingError("this machine cannot evaluate the members in the same chunks as the host")
        start = time.perf_counter()
        for place, job in enumerate(lease.jobs):
            if is_wanted() and (share := work.run(range(job, job + 1))).fallback_reason is None:
                found[place] = Found.of(share)
        seconds = time.perf_counter() - start
        return Returns(Proof.of(self), seconds, found)
