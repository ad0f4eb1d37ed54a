"""The task of a call of `es.fit`. Only that call has its model and data."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NoReturn

from es.core.errors import InputError
from es.core.settings.common import RunSettings
from es.data.kinds.kind import Kind

PREFIX = "fit:"  # before the name of the model's class


class Fitted(Kind[RunSettings]):
    form = ""  # No command takes it.
    steps = 1000
    is_user_code = True
    is_measured = True

    def recognises(self, task: str) -> bool:
        return task.startswith(PREFIX) and task.removeprefix(PREFIX).isidentifier()

    def load(self, settings: RunSettings) -> NoReturn:
        raise InputError("this run is from es.fit, and only its script has the model and the data: run that again")

    def input_files(self, settings: RunSettings) -> list[Path]:
        script = Path(getattr(sys.modules.get("__main__"), "__file__", "")).resolve()
        return [script] if script.is_file() else []
