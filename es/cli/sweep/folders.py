"""Which folder of a sweep holds a run: one that was begun for it and still has its settings and data, or a new one.

A folder's name has a digest of the settings that the plan gave, and its config lists them as `given`. The name says
what the run began with, and the config what it has now: a resume by hand may have changed its budget or its workers.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from es.cli.sweep.plan import PROGRAMS, PlannedRun
from es.core.errors import AUTO, InputError
from es.core.files import checksum
from es.core.settings import Table, as_stored, is_path, is_reference, read_table, with_paths, without
from es.run import migrate, provenance
from es.run.config import Program
from es.run.kinds import kind_of, load_task
from es.run.manifest import CONFIG
from es.run.provenance import Provenance
from es.run.results import is_finished, read_summary
from es.run.settings import LIMITS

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


def _digest(program: Program, given: Table) -> str:
    """Files count by their names alone, as they may move."""
    decisive = {name: value for name, value in given.items() if not program.settings[name].incidental}
    named = with_paths(decisive, program.settings, lambda path: Path(path).name)
    return hashlib.sha256(ascii([program.package, sorted(named.items())]).encode()).hexdigest()[:8]


def _differences(run: PlannedRun, stored: Table) -> set[str]:
    """Among the settings that the plan gives, and the limits that a resume gave. Defaults may have changed since."""
    names = (run.given.keys() & run.decisive) | set(LIMITS).intersection(stored.get("given", LIMITS))
    return {name for name in names if stored.get(name) != run.config.get(name)}


def _files_now(run: PlannedRun) -> Provenance:
    """The task's code or prompts, where the plan has them."""
    task = run.config["task"].removeprefix("gym:")
    file = Path(task.rpartition(":")[0] if is_reference(task) else task)
    has_file = not kind_of(run.config).is_built_in and file.is_file()
    return Provenance(files={str(file): checksum(file)} if has_file else {})


class Folders:
    """The folders in `parent` of some planned runs. A new one is named by the settings in which the runs differ."""

    def __init__(self, parent: Path, runs: list[PlannedRun]) -> None:
        self._parent, self.shown = parent, differing(runs)
        self._checksums: dict[str, int | None] = {}
        self._existing: dict[str, list[tuple[Path, Table]]] = defaultdict(list)  # by a digest, or by a run's `key`
        for path in sorted(parent.glob(f"*/{CONFIG}")):
            with contextlib.suppress(InputError):  # A folder that cannot be read holds no run of this plan.
                self._index(path.parent)
        self._found: dict[object, Path] = {}
        self.planned: dict[Path, PlannedRun] = {}
        edited: dict[str, Path] = {}  # the user's files, each with a run that used it
        for identity, run in {run.identity: run for run in runs}.items():
            if (folder := self._search(run)) is None:
                folder = self._new_folder(run)
            else:
                edited |= dict.fromkeys(provenance.read(folder).edited_files(_files_now(run)), folder)
            self._found[identity], self.planned[folder] = folder, run
        for name, folder in edited.items():
            print(f"es: {name} has changed since {folder} was run, which still counts", file=sys.stderr)

    def of(self, run: PlannedRun) -> Path:
        return self._found[run.identity]

    def _index(self, folder: Path) -> None:
        """A run that is as it began also counts for a plan that spells out one of its defaults, or leaves one out."""
        program = PROGRAMS["es" if "method" in read_table(folder / CONFIG) else "baseline"]
        stored = program.read_stored(folder)
        stored |= dict.fromkeys(stored.get("measured", ()), AUTO)
        given = {name: stored[name] for name in stored.get("given", ()) if name in stored}
        keys = re.findall(r"(?<=-)[0-9a-f]{8}(?=-|$)", folder.name)
        if _digest(program, given) in keys:
            keys.append(PlannedRun(program, given).key)
        for key in keys:
            self._existing[key].append((folder, stored))

    def _new_folder(self, run: PlannedRun) -> Path:
        """A name that another run has taken gets a number."""
        words = [run.label, *(f"{name}={value}" for name, value in values_of(run, self.shown).items())]
        safe = re.sub(r"[^A-Za-z0-9._=]+", "-", "-".join(words))[:_LONGEST].rstrip("-")
        folder = first = self._parent / f"{safe}-{_digest(run.program, run.given)}"
        if (first / CONFIG).exists():
            print(f"es: {first} has other settings or data than the plan, and does not count", file=sys.stderr)
        numbers = itertools.count(2)
        while folder in self.planned or (folder / CONFIG).exists():
            folder = first.with_name(f"{first.name}-{next(numbers)}")
        return folder

    def _search(self, run: PlannedRun) -> Path | None:
        """The data and the task's file may have moved since the run began, but must not have changed."""
        migrated = migrate.sweep_digest(run.decisive, run.given, run.program.presets(run.given))
        keys = _digest(run.program, run.given), run.key, migrated
        alike = [found for key in keys for found in self._existing[key] if _differences(run, found[1]) <= {"task"}]

        def has_moved(stored: Table) -> bool:
            return any(stored.get(name) != run.config.get(name) for name in ("task", "data"))

        for folder, stored in sorted(alike, key=lambda found: has_moved(found[1])):
            is_same = self._has_same_data(folder, without(stored, "data") | run.given)
            if not has_moved(stored):
                if is_same is False:
                    raise InputError(
                        f"{folder} was trained on other data than {stored.get('data', stored['task'])} now holds: "
                        "restore them, or choose another --out"
                    )
                return folder
            if stored["task"] == run.config["task"]:
                if is_same:
                    return folder
            elif is_finished(read_summary(folder)):  # A run cannot be resumed with another path to its task.
                gone = {crc for name, crc in provenance.read(folder).files.items() if not Path(name).exists()}
                if is_same or gone.intersection(_files_now(run).files.values()):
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
