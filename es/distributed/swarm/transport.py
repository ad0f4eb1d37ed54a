"""The host of a swarm, as a trainer sees it: one worker, whose generations may end sooner than it could end them.

The modules that need the extra `swarm` are imported late, so that this one can be imported without it.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from es.core.errors import InputError
from es.core.protocols import Gathered, Work
from es.distributed.swarm.invitation import check_installed
from es.distributed.transport import Audit, Checks, T, Transport

if TYPE_CHECKING:
    from es.distributed.swarm.audit import AuditLog
    from es.distributed.swarm.messages import HostedTask
    from es.trainer import Trainer

_LEVEL_SECONDS = 2.0  # that volunteers get to reach the final weights


def credit_list(credits: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What users see of the stored credits, the largest first."""
    shown = [{key: credit[key] for key in ("name", "chunks", "steps", "evicted")} for credit in credits.values()]
    return sorted(shown, key=lambda credit: -credit["chunks"])


class SwarmTransport(Transport):
    """It works alone until its `server` is open and it has been told to `begin`. The arguments are the server's."""

    def __init__(self, listen: str, advertise: str | None, earlier: Path | None) -> None:
        check_installed()
        from es.distributed.swarm.network import Server
        from es.distributed.swarm.peers import Peers

        super().__init__()
        self.server = Server(listen, advertise, earlier)
        self.peers = Peers(self.server, self.notify)
        self.log: AuditLog | None = None  # None unless volunteers can help
        self.is_in_a_run = False  # A run checks the log itself, as its files must go back with the weights.
        self._has_told_of_idlers = False

    @property
    def has_peers(self) -> bool:
        return True

    def lead(self, trainer: Trainer) -> None:
        if not trainer.engine.keeps_numbers:
            raise InputError(
                "ActivityES cannot train with volunteers, as they follow a run by its journal alone, and its update "
                "also reads the data and a loss for every probe and example: use OpenES"
            )
        self.peers.lead(trainer)

    def begin(
        self,
        folder: Path,
        batches: Callable[[int], Any] | None,
        task: HostedTask | None = None,
        with_frozen: bool = True,
        entries: Iterable[dict[str, Any]] | None = None,
    ) -> None:
        """From now on volunteers help the trainer. The first two arguments are those of the `log`.

        Volunteers are told the `task`, and catch up from checkpoints, or from the journal's `entries` since step 1.
        """
        from es.distributed.swarm.audit import AuditLog

        self.peers.begin(task, with_frozen, entries)
        if self.log is not None:
            self.log.close()
        self.log = AuditLog(folder, self.peers, batches)

    def supervise(self, step: Callable[[Any], T], batch: Any) -> T:
        if self.log is None:
            return step(batch)
        self.log.follow()
        report = step(batch)
        self.log.add(batch)
        return report

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        from es.distributed.swarm.round import Round

        if self.log is None:
            return super().run(work, checks, audit)
        self.peers.start_generation(self.timeout)
        if len(self.peers.volunteers) >= len(work.costs) and not self._has_told_of_idlers:
            self._has_told_of_idlers = True
            self.notify(f"some volunteers sit idle, as there are only {len(work.costs)} chunks: raise min_chunks")
        generation = Round(work, checks.batch, audit, self.peers)
        gathered = generation.run()
        self.log.use(generation.claims())
        self._helpers = len(generation.accepted)
        self.seconds_waited += generation.seconds_waited
        self.status = self.own_status()
        return gathered

    def announce(self) -> None:
        if self.log is not None:
            self.peers.announce()
            self.bytes_sent = self.server.bytes_sent

    def close(self, has_ended: bool = True) -> None:
        """Volunteers exit if the run `has_ended`. Otherwise they wait for it to be resumed."""
        if has_ended and self.log is not None:
            self.peers.wait_until_level(_LEVEL_SECONDS)
        self.server.close(has_ended)
        if self.log is not None:
            self.log.close()
            self.log = None


class Swarm(SwarmTransport):
    """Pass it to a `Trainer` as `comm=`, and anyone with the invitation can help, through `es.volunteer`.

    Use it in a `with` block, at whose end the volunteers exit. After an error they wait for the script to run again.

    Args:
        listen: The address to listen on, as HOST:PORT. With port 0 the system chooses one.
        invitation: The file to write the invitation to. If it exists, its secret is kept, so that volunteers find
            their way back.
        advertise: The HOST or HOST:PORT that volunteers must dial, if that differs from `listen`.
        batches: As for `es.volunteer`. Without it the host keeps a copy of each batch, to check volunteers later.
    """

    def __init__(
        self,
        listen: str,
        invitation: str | os.PathLike[str],
        *,
        advertise: str | None = None,
        batches: Callable[[int], Any] | None = None,
    ) -> None:
        if batches is not None and not callable(batches):
            raise InputError(f"batches must be a function from a generation to its batch, not {type(batches).__name__}")
        super().__init__(listen, advertise, Path(invitation))
        self._batches = batches
        self._scratch = tempfile.TemporaryDirectory(prefix="seedwise-")
        self._step: Callable[[Any], Any] | None = None  # the trainer's, once it has taken one
        try:
            self.server.open(Path(invitation), is_fresh=False)
        except BaseException:
            self.close()
            raise

    @property
    def volunteers(self) -> list[dict[str, Any]]:
        """The `name`, `chunks`, `steps` and `evicted` of each volunteer that has returned anything."""
        return credit_list(self.peers.saved_credits())

    def lead(self, trainer: Trainer) -> None:
        self._redo_wrong_steps(is_last=True)  # those of the trainer before
        super().lead(trainer)
        self._step, self.is_in_a_run = None, False
        if self.server.is_open:
            self.begin(Path(tempfile.mkdtemp(dir=self._scratch.name)), self._batches)

    def supervise(self, step: Callable[[Any], T], batch: Any) -> T:
        self._step = step
        report = super().supervise(step, batch)
        return self._redo_wrong_steps(is_last=False) or report

    def _redo_wrong_steps(self, is_last: bool) -> Any:
        """Each with the batch and the controls that it had. Returns the last one's report, or None if all stand."""
        if self._step is None or self.log is None or self.is_in_a_run:
            return None
        strategy = self.peers.trainer.strategy
        end, controls = strategy.generation, strategy.controls()
        report = None
        while True:
            if (sound := self.log.sound_steps(is_last and strategy.generation == end)) is not None:
                self.log.revisit(sound)
            if strategy.generation == end:
                return report
            entry, batch = self.log.step(strategy.generation)
            strategy.set_controls(entry)
            report = super().supervise(self._step, batch)
            strategy.set_controls(controls)

    def close(self, has_ended: bool = True) -> None:
        """Stop hosting. The end of a `with` block calls this.

        Args:
            has_ended: If true, the last returns are checked, and the volunteers exit. Otherwise they wait for the
                script to run again.
        """
        try:
            if has_ended:
                self._redo_wrong_steps(is_last=True)
        finally:
            super().close(has_ended)
            self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.close(has_ended=error_type is None)
