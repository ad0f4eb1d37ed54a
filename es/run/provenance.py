"""What a run began from, so that a later command can tell what has changed. This needs no torch."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from es.core import stored
from es.core.errors import InputError, first_line
from es.core.files import checksum, read_bytes, write_json
from es.core.migrate import FORMAT
from es.core.settings import Table, anchor_path, relative_path
from es.run.manifest import ADAPTER_CONFIG, CHECKPOINTS, PROVENANCE

_MAX_BYTES = 2**26


@dataclass
class Provenance:
    """The checksums are CRC-32s. Whatever a folder has no record of is None or empty, and is not checked."""

    settings: Table | None = None  # as the run wrote its config
    data: int | None = None  # of a built-in task's data
    samples: list[int] = field(default_factory=list)  # of a Python task's first batch, and of the data that it holds
    losses: list[float] = field(default_factory=list)  # of a Python task on its first batch, near the start weights
    machine: str = ""  # where the samples and the losses were taken
    files: dict[str, int] = field(default_factory=dict)  # the user's code and prompts, by path
    optimizer_weights: int | None = None
    companions: dict[str, int] = field(default_factory=dict)  # what a fine-tune writes beside its weights, by name

    def write(self, folder: Path) -> None:
        files = {relative_path(name, folder): crc for name, crc in self.files.items()}
        write_json(folder / PROVENANCE, {"format": FORMAT, **dataclasses.asdict(self), "files": files})

    def has_other_data(self, now: Provenance) -> bool:
        return self.data not in (None, now.data) or (self._has_other_samples(now) and self.machine == now.machine)

    def _has_other_samples(self, now: Provenance) -> bool:
        """Edited code may hold more than it did."""
        return not set(self.samples) <= set(now.samples)

    def edited_files(self, now: Provenance) -> list[str]:
        """The user's files that have neither stayed as they were, nor moved unchanged to where `now` has them."""
        moved = set(now.files.values())
        return [
            name
            for name, crc in self.files.items()
            if crc not in moved and not (Path(name).is_file() and checksum(Path(name)) == crc)
        ]

    def doubts(self, now: Provenance) -> Iterator[str]:
        """In words, the changes that may be harmless."""
        for name in self.edited_files(now):
            yield f"{name} has changed since the run last used it"
        if self._has_other_samples(now) and self.machine != now.machine:
            yield "the task's data differ from the run's first, if only by rounding on other hardware or threads"
        for name, crc in now.companions.items():
            if name != ADAPTER_CONFIG and self.companions.get(name, crc) != crc:  # That one says where the base is.
                yield f"the base model's {name} has changed since the run last used it"

    def loss_rounding(self, now: Provenance) -> float | None:
        """The share by which one loss may differ between the two. None if it may differ by any, and nothing is suspect.

        Other hardware draws other dropout, and can lead a simulation elsewhere.
        """
        if self.machine == now.machine:
            return 1e-6
        is_suspect = bool(self.edited_files(now)) or self._has_other_samples(now)
        return 1e-3 if is_suspect or self._hardware() == now._hardware() else None

    def _hardware(self) -> list[str]:
        parts = self.machine.rsplit(", ", 4)
        return parts[:1] + parts[3:]  # without the cores and the threads


def read(folder: Path) -> Provenance:
    """Of a folder that lacks the file, only the checksum of the data is known, from its checkpoints."""
    path = folder / PROVENANCE
    if not path.exists():
        runs = (stored.part(checkpoint, "run") for checkpoint in stored.checkpoints(folder / CHECKPOINTS))
        return Provenance(data=next((run["data_checksum"] for run in runs if "data_checksum" in run), None))
    data = read_bytes(path, _MAX_BYTES)
    try:
        table = json.loads(data)
        version = table.pop("format")
        table["settings"] = table["settings"] and {"format": version} | table["settings"]
        return Provenance(**table | {"files": {anchor_path(name, folder): crc for name, crc in table["files"].items()}})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged or is not a run's ({first_line(error)}): move it away") from None
