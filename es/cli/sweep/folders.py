"""Which folder of a sweep holds a run. One that is already there counts only if it was trained on the same data."""

from __future__ import annotations

import sys
from pathlib import Path

from es.cli.sweep.plan import Run
from es.errors import InputError
from es.settings.config import Config, read_table
from es.store import provenance
from es.store.places import CONFIG
from es.tasks.names import kind_of


class Folders:
    def __init__(self) -> None:
        self._found: dict[Path, Path] = {}
        self._checksums: dict[tuple[str, str | None, int], int | None] = {}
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
                    f"{own} was trained on other data than {run.config.get('data', run.config['task'])} now holds: "
                    "restore them, or choose another --out"
                )
        elif "data" in run.config:
            for config in sorted(own.parent.glob(f"{run.stem}*/{CONFIG}")):
                same = self._has_same_data(run, config.parent)
                if same or (same is None and read_table(config).get("data") == run.config["data"]):
                    return config.parent
        return own

    def _has_same_data(self, run: Run, folder: Path) -> bool | None:
        """None if that cannot be told."""
        config = run.config
        if kind_of(config["task"]) not in ("npz", "txt") and "data" not in config:
            return None
        if (saved := provenance.read(folder).data) is None:
            return None
        rules = read_table(folder / CONFIG).get("npz_rules", 1)
        key = config["task"], config.get("data"), rules
        if key not in self._checksums:
            self._checksums[key] = _data_checksum(config | {"npz_rules": rules})
        return None if self._checksums[key] is None else self._checksums[key] == saved

    def _name_edits(self, folder: Path) -> None:
        for name in provenance.edited_files(provenance.read(folder), provenance.Provenance()):
            if name not in self._edited:
                self._edited.add(name)
                print(f"es: {name} has changed since {folder} was run, which still counts", file=sys.stderr)


def _data_checksum(config: Config) -> int | None:
    """None if the data cannot be read here, as on a cluster where only the workers see them."""
    import torch

    from es.tasks.load import load_task

    try:
        return load_task({key: config[key] for key in config.keys() - {"model"}}, torch.device("cpu")).data_checksum
    except InputError:
        return None
