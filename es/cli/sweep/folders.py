"""Which folder of a sweep holds a run. One that is already there counts only if it was trained on the same data."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from es.cli.sweep.naming import folder_name
from es.cli.sweep.plan import Run
from es.core.errors import InputError
from es.core.settings.common import RunSettings
from es.core.settings.tables import read_table
from es.run import config as saved_settings
from es.run import provenance
from es.run.kinds import kind_of, own_settings, with_task_settings
from es.run.places import CONFIG
from es.run.settings import EsSettings

_DIGEST = re.compile(r"(?<=-)[0-9a-f]{8}(?=-|$)")


class Folders:
    """Those in `parent`. A new one is named by the run's values of the settings `shown`."""

    def __init__(self, parent: Path, shown: Collection[str]) -> None:
        self._parent = parent
        self.shown = shown
        self._found: dict[object, Path] = {}
        self._checksums: dict[RunSettings, int | None] = {}
        self._edited: set[str] = set()
        self._existing: dict[str, list[Path]] = defaultdict(list)
        for config in sorted(parent.glob(f"*/{CONFIG}")):
            for digest in _DIGEST.findall(config.parent.name):
                self._existing[digest].append(config.parent)

    def find(self, run: Run) -> Path:
        """One that has the same run on the same data, which may have moved since, or else a new one."""
        if run.identity not in self._found:
            portable = run.seen_from(self._parent / "run")
            found = self._search(run, portable) or self._search(run, run)
            self._found[run.identity] = found or self._parent / folder_name(portable, self.shown)
            self._name_edits(self._found[run.identity])
        return self._found[run.identity]

    def _search(self, run: Run, stored: Run) -> Path | None:
        """`stored` is the run as its folder has it, with relative or absolute paths."""
        alike = [folder for folder in self._existing[stored.digest] if _could_hold(folder, run)]
        if own := next((folder for folder in alike if folder.name.endswith(stored.ending)), None):
            if self._has_same_data(run, own) is False:
                raise InputError(
                    f"{own} was trained on other data than {run.settings.data or run.settings.task} now holds: "
                    "restore them, or choose another --out"
                )
            return own
        for folder in alike if run.settings.data is not None else ():
            same = self._has_same_data(run, folder)
            if same or (same is None and read_table(folder / CONFIG).get("data") == stored.settings.data):
                return folder
        return None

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


def _could_hold(folder: Path, run: Run) -> bool:
    return folder.name.startswith(f"{run.label}-") and read_table(folder / CONFIG).get("seed", 0) == run.settings.seed


def _source(settings: RunSettings, folder: Path) -> RunSettings:
    """The settings that decide what data are read. Those with no flag are as the run in `folder` has stored them."""
    kind = kind_of(settings.task)
    stored = saved_settings.read_either(folder, with_task_settings(EsSettings))
    values = settings.keywords(["task", "data"])
    for setting in own_settings(kind):
        values[setting.name] = getattr(settings if setting.has_flag else stored, setting.name)
    source: RunSettings = kind.settings(**values)
    return source.without("curriculum")  # It changes the batches alone.


def _data_checksum(source: RunSettings) -> int | None:
    """None if the data cannot be read here, as on a cluster where only the workers see them."""
    import torch

    from es.run.load import load_task

    try:
        return load_task(source, torch.device("cpu")).data_checksum
    except InputError:
        return None
