"""The host of a swarm, as a trainer sees it: one worker, whose generations may end sooner than it could end them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from es.core.errors import InputError
from es.core.protocols import Audit, Checks, Gathered, Leader, T, Work
from es.distributed.swarm.invitation import check_installed
from es.distributed.transport import Transport


def credit_list(credits: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What users see of the stored credits, the largest first."""
    shown = [{key: credit[key] for key in ("name", "chunks", "steps", "evicted")} for credit in credits.values()]
    return sorted(shown, key=lambda credit: -credit["chunks"])


class SwarmTransport(Transport):
    """It works alone until its `hosting` has invited others."""

    def __init__(self, listen: str, advertise: str | None, earlier: Path | None) -> None:
        check_installed()
        from es.distributed.swarm.hosting import Hosting

        super().__init__()
        self.hosting = Hosting(listen, advertise, earlier, self.notify)
        self._contributors = 1

    @property
    def has_peers(self) -> bool:
        return True

    @property
    def contributors(self) -> int:
        return self._contributors

    def lead(self, leader: Leader) -> None:
        if not leader.can_be_followed:
            raise InputError(
                "ActivityES cannot train with volunteers, as they follow a run by its journal alone, and its update "
                "also reads the data and a loss for every probe and example: use OpenES"
            )
        self.hosting.lead(leader)

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        if not self.hosting.is_open:
            return super().run(work, checks, audit)
        generation, gathered = self.hosting.run_round(work, checks, audit, self.timeout)
        self._contributors = 1 + len(generation.contributed)
        self.seconds_waited += generation.seconds_waited
        self.status = self.own_status()
        return gathered

    def supervise(self, step: Callable[[Any], T], batch: Any) -> T:
        return self.hosting.take_step(step, batch) if self.hosting.is_open else step(batch)

    def announce(self) -> None:
        if self.hosting.is_open:
            self.hosting.announce()
            self.bytes_sent = self.hosting.roll.bytes_sent

    def close(self, has_ended: bool = True) -> None:
        """Volunteers exit if the run `has_ended`. Otherwise they wait for it to be resumed."""
        self.hosting.close(has_ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(has_ended=kind is None)


class Swarm(SwarmTransport):
    """Pass it to a `Trainer` as `comm=`, and anyone with the invitation can help, through `es.volunteer`.

    Use it in a `with` block, at whose end the volunteers exit. After an error they wait for the script to run again.

    Args:
        listen: HOST:PORT. With port 0 the system chooses one.
        invitation: the file to write. If it is there, its secret is kept, so that volunteers find their way back.
        advertise: the HOST or HOST:PORT that volunteers must dial, if that differs.
        batches: as for `es.volunteer`. Without it the host keeps a copy of each batch, to check volunteers later.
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
            self.hosting.invite(Path(invitation), is_fresh=False)
        except BaseException:
            self.close()
            raise

    def lead(self, leader: Leader) -> None:
        self._redo_wrong_steps(is_last=True)  # those of the trainer before
        super().lead(leader)
        self._leader = leader
        self._step = None
        self._log = self.hosting.keep_log(Path(tempfile.mkdtemp(dir=self._scratch.name)), self._batches)

    def supervise(self, step: Callable[[Any], T], batch: Any) -> T:
        self._step = step
        report = super().supervise(step, batch)
        return self._redo_wrong_steps(is_last=False) or report

    def _redo_wrong_steps(self, is_last: bool) -> Any:
        """Each with the batch and the controls that it had. Returns the last one's report, or None if all stand."""
        if self._step is None or not self.hosting.is_open:
            return None
        leader = self._leader
        end, controls = leader.generation, leader.situation()[0]
        report = None
        while True:
            if (sound := self.hosting.review.sound_steps(is_last and leader.generation == end)) is not None:
                self._log.revisit(sound)
            if leader.generation == end:
                return report
            entry, batch = self._log.step(leader.generation)
            leader.set_controls(entry)
            report = self.hosting.take_step(self._step, batch)
            leader.set_controls(controls)

    def close(self, has_ended: bool = True) -> None:
        """If the run `has_ended`, the last returns are checked, and volunteers exit. Otherwise they wait for it."""
        try:
            if has_ended:
                self._redo_wrong_steps(is_last=True)
        finally:
            super().close(has_ended)
            self._scratch.cleanup()

    @property
    def volunteers(self) -> list[dict[str, Any]]:
        """The `name`, `chunks`, `steps` and `evicted` of each that has returned anything."""
        return credit_list(self.hosting.credits())
