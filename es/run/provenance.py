"""What a run began from, so that a later command can tell what has changed. This needs no torch."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from es.core import stored
from es.core.errors import InputError, first_line
from es.core.files import checksum, read_bytes
from es.core.settings.base import Setting, Table
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_path, is_path, is_reference, relative_path
from es.core.settings.tables import FORMAT
from es.run.kinds import implied, kind_of
from es.run.places import CHECKPOINTS, CONFIG, PROVENANCE

_MAX_BYTES = 2**26


@dataclass
class Provenance:
    """The checksums are CRC-32s. Whatever a folder has no record of is None or empty, and is not checked."""

    settings: Table | None = None
    data: int | None = None  # of a built-in task's data
    samples: list[int] = field(default_factory=list)  # of a Python task's first batch, and of the data that it holds
    losses: list[float] = field(default_factory=list)  # of a Python task on its first batch, near the start weights
    machine: str = ""  # where the samples and the losses were taken
    files: dict[str, int] = field(default_factory=dict)  # the user's code and prompts, by path
    optimizer_weights: int | None = None
    companions: dict[str, int] = field(default_factory=dict)  # what a fine-tune writes beside its weights, by name

    def to_bytes(self, folder: Path) -> bytes:
        files = {relative_path(name, folder): crc for name, crc in self.files.items()}
        return (json.dumps({"format": FORMAT, **dataclasses.asdict(self), "files": files}, indent=2) + "\n").encode()


def read(folder: Path) -> Provenance:
    """Of a folder that lacks the file, only the checksum of the data is known, from its checkpoints."""
    path = folder / PROVENANCE
    if not path.exists():
        runs = (stored.part(checkpoint, "run") for checkpoint in stored.checkpoints(folder / CHECKPOINTS))
        return Provenance(data=next((run["data_checksum"] for run in runs if "data_checksum" in run), None))
    data = read_bytes(path, _MAX_BYTES)
    try:
        table = {"losses": []} | json.loads(data)
        table["files"] = {anchor_path(name, folder): crc for name, crc in table["files"].items()}
        return Provenance(**{known.name: table[known.name] for known in dataclasses.fields(Provenance)})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged or is not a run's ({first_line(error)}): move it away") from None


def settings_change(folder: Path, saved: RunSettings) -> str | None:
    """In words, the first fixed setting that has been edited in the folder's configuration, which is `saved`."""
    began = read(folder).settings
    if began is None:
        return None
    began = implied(type(saved), saved.task).table() | began
    now = saved.table()
    for setting in saved.declared():
        name = setting.name
        if setting.fixed and _meaning(began, setting) != _meaning(now, setting):
            return f"{folder / CONFIG} has been edited: {name} was {began.get(name)!r} and is now {now.get(name)!r}"
    return None


def _meaning(table: Table, setting: Setting) -> Any:
    """A setting's value, less the place of a file. Files may move, since their contents are checked."""
    value = table.get(setting.name)
    if not isinstance(value, str):
        return value
    kind = kind_of(table["task"])
    if is_reference(value):
        return kind.form, Path(value).name
    if setting.name == "task" and is_path(value):
        return kind.form
    if setting.anchor is anchor_path or (setting.name == "model" and kind.fine_tunes):
        return "a file"
    return value


def edited_files(began: Provenance, now: Provenance) -> list[str]:
    """The user's files that have neither stayed as they were, nor moved unchanged to where `now` has them."""
    moved = set(now.files.values())
    return [
        name
        for name, crc in began.files.items()
        if crc not in moved and not (Path(name).is_file() and checksum(Path(name)) == crc)
    ]
