"""Which folder of a sweep holds a run. One that is already there counts only if it was trained on the same data."""

from __future__ import annotations

import sys
from pathlib import Path

from es.cli.sweep.plan import Run
from es.errors import InputError
from es.settings.common import RunSettings
from es.settings.tables import read_table
from es.store import provenance
from es.store.places import CONFIG
from es.tasks.kinds import kind_of, own_settings


class Folders:
    def __init__(self) -> None:
        self._found: dict[Path, Path] = {}
        self._checksums: dict[RunSettings, int | None] = {}
        self._edited: set[str] = set()

    def find(self, run: Run, parent: Path) -> Path:
        """The folder of its own name, unless another has the same run on the same data, which may have moved since."""
        own = parent / run.name
        if own not in self._found:
            self._found[own] = self._search(run, own)
            self._name_edits(self._found[own])
        return self._found[own]

    def _search(self, run: Run, own: Path) -> Path:
        if (own / CONFIG).is_file():
            if self._has_same_data(run, own) is False:
                raise InputError(
                    f"{own} was trained on other data than {run.settings.data or run.settings.task} now holds: "
                    "restore them, or choose another --out"
                )
        elif run.settings.data is not None:
            for config in sorted(own.parent.glob(f"{run.stem}*/{CONFIG}")):
                same = self._has_same_data(run, config.parent)
                if same or (same is None and read_table(config).get("data") == run.settings.data):
                    return config.parent
        return own

    def _has_same_data(self, run: Run, folder: Path) -> bool | None:
        """None if that cannot be told."""
        if not kind_of(run.settings.task).is_data_file and run.settings.data is None:
            return None
        if (saved := provenance.read(folder).data) is None:
            return None
        source = _source(run.settings, folder)
        if source not in self._checksums:
            self._checksums[source] = _data_checksum(source)
        checksum = self._checksums[source]
        return None if checksum is None else checksum == saved

    def _name_edits(self, folder: Path) -> None:
        for name in provenance.edited_files(provenance.read(folder), provenance.Provenance()):
            if name not in self._edited:
                self._edited.add(name)
                print(f"es: {name} has changed since {folder} was run, which still counts", file=sys.stderr)


def _source(settings: RunSettings, folder: Path) -> RunSettings:
    """The settings that decide what data are read. Those with no flag are as the run in `folder` has stored them."""
    kind = kind_of(settings.task)
    stored = read_table(folder / CONFIG)
    values = settings.keywords(["task", "data"])
    for setting in own_settings(kind):
        planned = getattr(settings, setting.name)
        values[setting.name] = planned if setting.has_flag else stored.get(setting.name, setting.when_absent)
    source: RunSettings = kind.settings(**values)
    return source


def _data_checksum(source: RunSettings) -> int | None:
    """None if the data cannot be read here, as on a cluster where only the workers see them."""
    import torch

    from es.tasks.load import load_task

    try:
        return load_task(source, torch.device("cpu")).data_checksum
    except InputError:
        return None
