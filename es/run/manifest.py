"""The names in a run folder, and its manifest: the list of the files that the run has written.

A run lists a file before it writes it, and never deletes or replaces one that is not listed. Checkpoints are not in
the list, as `es.core.checkpoint` knows its own. This needs no torch, so a refusal is quick.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from es.core import stored
from es.core.errors import InputError, first_line
from es.core.files import partial_of, write_json
from es.core.migrate import FORMAT
from es.core.settings import read_table
from es.run import migrate

MANIFEST, CONFIG, PROVENANCE, SUMMARY = "manifest.json", "config.toml", "provenance.json", "summary.json"
METRICS, JOURNAL = "metrics.jsonl", "journal.log"
START, MODEL, BEST = "start.safetensors", "model.safetensors", "best.safetensors"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"  # PEFT's names
CHECKPOINTS, CURVES = "checkpoints", "tensorboard"
INVITATION, KEY = "invitation", "invitation.key"
AUDIT = ".audit"  # a host's log. It has a copy of the best model from the time when it began.
HOSTING = (INVITATION, KEY, AUDIT)
TRIALS = "trials"  # in a sweep's folder
TUNING = "tuning.json"  # among the trials


def read(folder: Path) -> list[str] | None:
    """The run's files, in the order in which it first wrote them. None if no run has written in this folder.

    The best model counts only while it says that it is one, as users save files of their own under that name.
    """
    if (path := folder / MANIFEST).is_file():
        names = _listed(path)
    elif not (folder / CONFIG).is_file() or not (names := migrate.files(read_table(folder / CONFIG), folder)):
        return None
    return [name for name in names if name != BEST or "best" in stored.remarks(folder / BEST)]


def _listed(path: Path) -> list[str]:
    try:
        names = [Path(name) for name in json.loads(path.read_bytes())["seedwise_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or is not a run's ({first_line(error)}): choose another --out") from None
    return [str(name) for name in names if name.parts and not name.is_absolute() and ".." not in name.parts]


def write(folder: Path, names: Iterable[str]) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, "seedwise_files": list(dict.fromkeys(names))})


def weights_name(folder: Path) -> str:
    """The file in which the run in `folder` has saved its result."""
    return ADAPTER if ADAPTER in (read(folder) or ()) else MODEL


def check_free(folder: Path, overwrite: bool) -> None:
    """Refuse a place where a new run would destroy something."""
    names = read(folder)  # This refuses a file of the user's that has the manifest's name.
    left_by_a_kill = {folder / MANIFEST, partial_of(folder / MANIFEST), partial_of(folder / CONFIG)}
    if not folder.exists() or (folder.is_dir() and set(folder.iterdir()) <= left_by_a_kill):
        return
    if names is None:
        raise InputError(f"{folder} exists and is not a run folder: choose another --out")
    if not overwrite:
        raise InputError(f"{folder} already holds a run: add --resume or --overwrite, or choose another --out")
    _check_checkpoints(folder)
    for name in (*names, CHECKPOINTS):
        for place in (Path(name), *Path(name).parents[:-1]):
            if (folder / place).is_symlink():
                raise InputError(f"{folder / place} is a link, which no run makes: remove it, or choose another --out")


def check_resumable(folder: Path) -> None:
    """Refuse a folder that only looks like a run's."""
    if read(folder) is None:
        raise InputError(
            f"{folder} is not a run folder, as no run wrote its {CONFIG}: "
            f"to train with those settings, give --config {folder / CONFIG} and another --out"
        )
    _check_checkpoints(folder)


def check_names(folder: Path, needed: Iterable[str]) -> None:
    """Refuse a file that the run has not written, and that has a name which the run will need."""
    own = read(folder) or []
    taken = [name for name in needed if name not in own and os.path.lexists(folder / name)]
    taken += [name for name in (CHECKPOINTS, CURVES) if (folder / name).is_file()]
    if taken:
        raise InputError(
            f"{folder / taken[0]} is not known to be a run's, and would be replaced: move it, or choose another --out"
        )


def check_input(folder: Path, source: str) -> str:
    """Refuse a new run that reads a file, or a folder of files, which it would remove from `folder`."""
    doomed = {folder.resolve() / name for name in read(folder) or ()}
    doomed |= {file.resolve() for file in stored.checkpoints(folder / CHECKPOINTS)}
    if doomed and doomed & {file.resolve() for file in (Path(source), *Path(source).glob("*"))}:
        raise InputError(f"the new run reads {source}, which --overwrite would destroy: choose another --out")
    return source


def _check_checkpoints(folder: Path) -> None:
    for file in stored.checkpoints(folder / CHECKPOINTS):
        outline = stored.outline(file)
        if outline is not None and "run" not in outline:
            raise InputError(
                f"{file} was written by Trainer.save, not by a run: read it with Trainer.load, or move it away"
            )
