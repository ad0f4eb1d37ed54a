"""`es train --listen`: the run's learner, with a door for volunteers."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from es.cli import portable
from es.core import journal
from es.data.task import LoadedTask
from es.distributed.swarm.messages import Task
from es.distributed.swarm.transport import SwarmTransport
from es.run.evolution import EsLearner
from es.run.journalling import JournallingTrainer
from es.run.places import AUDIT, BEST, INVITATION, JOURNAL
from es.run.settings import EsSettings


class HostingLearner(EsLearner):
    def __init__(self, trainer: JournallingTrainer, task: LoadedTask, settings: EsSettings, swarm: SwarmTransport):
        super().__init__(trainer, task, settings)
        self._hosting = swarm.hosting
        self._hosting.task = Task(portable.to_travel(settings), task.data_checksum)
        self._hosting.sends_frozen = task.pretrained is None

    def credits(self) -> dict[str, Any]:
        return self._hosting.credits()

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        super().restore(state, folder)
        self._hosting.restore_credits(super().credits())

    def begin(self, folder: Path, is_fresh: bool) -> None:
        entries, _ = journal.following(folder / JOURNAL, 0)
        self._hosting.invite(folder / INVITATION, is_fresh, map(journal.to_line, entries))
        self._log = self._hosting.keep_log(folder / AUDIT, self._batch, [folder / BEST])
        print(
            f"volunteers can dial {self._hosting.address}: es join {folder / INVITATION}", file=sys.stderr, flush=True
        )

    def _batch(self, step: int) -> Any:
        return self._task.batch(step, self._settings.batch_size or 0)

    def sound_steps(self, is_last: bool) -> int | None:
        return self._hosting.review.sound_steps(is_last)

    def revisit(self, step: int) -> None:
        self._log.revisit(step)

    def end(self) -> None:
        self._hosting.close(has_ended=True)
