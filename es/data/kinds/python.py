"""`FILE.py:NAME`: the user's own `es.Task`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from es.core.errors import InputError
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_path, is_reference
from es.data.kinds.kind import Kind

if TYPE_CHECKING:
    from es.data.task import Built


class Python(Kind[RunSettings]):
    form = "FILE.py:NAME"
    is_user_code = True

    def recognises(self, task: str) -> bool:
        return is_reference(task)

    def anchor(self, task: str, folder: Path) -> str:
        return anchor_path(task, folder)

    def check(self, given: RunSettings) -> None:
        super().check(given)
        if given.model is not None:
            raise InputError("--model does not apply to a task from a Python file, which brings its own")

    def load(self, settings: RunSettings) -> Built:
        from es.data import user
        from es.data.task import Built

        return Built(user.import_task(settings.task), "the user's task")

    def input_files(self, settings: RunSettings) -> list[Path]:
        from es.data import user

        return user.source_files([settings.task])
