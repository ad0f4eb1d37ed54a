"""Which folder of a sweep holds a run: one whose stored settings and data are the run's, or else a new one."""

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from es.cli.sweep.plan import PROGRAMS, PlannedRun
from es.core.errors import AUTO, InputError
from es.core.settings import Table, as_stored, is_path, read_table
from es.run import migrate, provenance
from es.run.kinds import kind_of, load_task
from es.run.manifest import CONFIG
from es.run.provenance import Provenance

_IN_THE_LABEL = ("method", "parallel")
_LONGEST = 150  # characters of a name, before its digest


def differing(runs: list[PlannedRun]) -> set[str]:
    """The settings that the plan gives several values, or gives to only some runs of a method."""
    named = {name for run in runs for name in run.given} - set(_IN_THE_LABEL)
    values: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for run in runs:
        for name in named:
            values[name, run.label].add(repr(run.given.get(name)))
            if name in run.given:
                values[name, None].add(repr(run.given[name]))
    return {name for (name, _), seen in values.items() if len(seen) > 1}


def values_of(run: PlannedRun, names: Collection[str]) -> Table:
    """Of a path, only its end."""
    chosen = {name: as_stored(value) for name, value in run.given.items() if name in names}
    return {name: Path(value).name if is_path(str(value)) else value for name, value in chosen.items()}


class Folders:
    """The folders in `parent` of some planned runs. A new one is named by the settings in which the runs differ."""

    def __init__(self, parent: Path, runs: list[PlannedRun]) -> None:
        self._parent, self.shown = parent, differing(runs)
        self._checksums: dict[str, int | None] = {}
        self._existing: dict[str, list[tuple[Path, Table]]] = defaultdict(list)  # by a run's `key`
        for path in sorted(parent.glob(f"*/{CONFIG}")):
            with contextlib.suppress(InputError):  # A folder that cannot be read holds no run of this plan.
                program = PROGRAMS["es" if "method" in read_table(path) else "baseline"]
                stored = program.read_stored(path.parent)
                stored |= dict.fromkeys(stored.get("measured", ()), AUTO)
                if "given" in stored:
                    keys = [PlannedRun(program, {name: stored[name] for name in stored["given"] if name in stored}).key]
                else:
                    keys = re.findall(r"(?<=-)[0-9a-f]{8}(?=-|$)", path.parent.name)
                for key in keys:
                    self._existing[key].append((path.parent, stored))
        distinct = {run.identity: run for run in runs}
        self._found = {
            identity: self._search(run) or parent / self._new_name(run) for identity, run in distinct.items()
        }
        self.planned = {self.of(run): run for run in distinct.values()}
        edited = {name: one for one in self.planned for name in provenance.read(one).edited_files(Provenance())}
        for name, folder in edited.items():
            print(f"es: {name} has changed since {folder} was run, which still counts", file=sys.stderr)

    def of(self, run: PlannedRun) -> Path:
        return self._found[run.identity]

    def _new_name(self, run: PlannedRun) -> str:
        words = [run.label, *(f"{name}={value}" for name, value in values_of(run, self.shown).items())]
        safe = re.sub(r"[^A-Za-z0-9._=]+", "-", "-".join(words))[:_LONGEST].rstrip("-")
        portable = run.program.portable(run.config, self._parent / "run")
        return f"{safe}-{hashlib.sha256(ascii(sorted(portable.items())).encode()).hexdigest()[:8]}"

    def _search(self, run: PlannedRun) -> Path | None:
        """The data may have moved since the run began, but must not have changed."""
        alike = self._existing[run.key] + self._existing[migrate.sweep_digest(run.decisive, run.given)]
        alike = [(folder, stored) for folder, stored in alike if run.agrees_with(stored)]
        place = run.config.get("data")
        for folder, stored in sorted(alike, key=lambda found: found[1].get("data") != place):
            is_same, is_in_place = self._has_same_data(folder, stored | run.given), stored.get("data") == place
            if is_in_place and is_same is False:
                raise InputError(
                    f"{folder} was trained on other data than {place or run.config['task']} now holds: "
                    "restore them, or choose another --out"
                )
            if is_in_place or (is_same and place is not None):
                return folder
        return None

    def _has_same_data(self, folder: Path, config: Table) -> bool | None:
        """None if that cannot be told, as on a cluster where only the workers see the data."""
        kind = kind_of(config)
        is_a_file = is_path(config["task"]) or "data" in config
        if not (kind.is_built_in and is_a_file) or (saved := provenance.read(folder).data) is None:
            return None
        source = {name: config[name] for name in kind.names - {"seed", "curriculum"} if name in config}
        if (key := repr(sorted(source.items() - {("model", source["model"])}))) not in self._checksums:
            import torch

            self._checksums[key] = None
            with contextlib.suppress(InputError):
                self._checksums[key] = load_task(source, torch.device("cpu")).data_checksum
        return None if self._checksums[key] is None else self._checksums[key] == saved
