"""Which files a run is known to have written. Nothing else is ever deleted or replaced. This needs no torch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from es.core import stored
from es.core.errors import InputError
from es.core.files import first_bytes, toml_bytes
from es.core.settings.base import Table
from es.core.settings.common import RunSettings
from es.core.settings.tables import read_table
from es.run import places, provenance
from es.run.kinds import find_kind
from es.run.places import (
    ADAPTER,
    ADAPTER_CONFIG,
    BEST,
    CHECKPOINTS,
    CONFIG,
    CURVES,
    INVITATION,
    JOURNAL,
    KEY,
    METRICS,
    MODEL,
    PROVENANCE,
    START,
    SUMMARY,
)

FILES = (SUMMARY, MODEL, METRICS, JOURNAL, START, PROVENANCE, CONFIG)
_ALWAYS_SAVED = {"format", "task", "seed", "validate_every", "checkpoint_seconds", "device"}
_FIRST_ROW = re.compile(rb'\{"step": \d+, "train_seconds": .*"phase_seconds"')
_FIRST_ENTRY = re.compile(rb'[0-9a-f]{8} \{"step":')
_CREDENTIALS = {KEY: re.compile(rb"-+BEGIN PRIVATE KEY"), INVITATION: re.compile(rb"seedwise://")}
_START_BYTES = 4096
# What transformers writes beside the weights, for the folders that have no list of their own.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_USUAL_COMPANIONS = ("config.json", "generation_config.json", *_TOKENIZER_FILES)


def check_new(path: Path, overwrite: bool) -> None:
    """Refuse a place where a new run would destroy something."""
    has_config = (path / CONFIG).is_file()
    if has_config and not _is_run(path):
        raise InputError(f"{path} exists and is not a run folder: choose another --out")
    places.check_free(path, overwrite)
    if not has_config:
        return
    _check_names(path)
    for name in (*FILES, weights_name(path), CHECKPOINTS, CURVES):
        if (path / name).is_symlink():
            raise InputError(f"{path / name} is a link, which no run makes: remove it, or choose another --out")


def check_resumable(path: Path) -> None:
    """Refuse a folder that only looks like a run's."""
    if not _is_run(path):
        raise InputError(
            f"{path} is not a run folder, as no run wrote its {CONFIG}: "
            f"to train with those settings, give --config {path / CONFIG} and another --out"
        )
    _check_names(path)


def check_inputs(path: Path, settings: RunSettings) -> None:
    """Refuse a new run that reads a file which it would remove from `path`."""
    if not (path / CONFIG).is_file():
        return
    doomed = {path.resolve() / name for name in (*FILES, BEST, weights_name(path), *companions(path))}
    doomed |= {file.resolve() for file in stored.checkpoints(path / CHECKPOINTS)}
    may_be_paths = [setting.name for setting in settings.declared() if setting.anchor]
    for source in map(Path, settings.keywords(may_be_paths).values()):
        if source.is_absolute() and doomed & {file.resolve() for file in (source, *source.glob("*"))}:
            raise InputError(f"the new run reads {source}, which --overwrite would destroy: choose another --out")


def check_companions(path: Path, names: Iterable[str]) -> None:
    """Refuse a fine-tune whose tokenizer or configuration would replace a file of the user's."""
    earlier = [*companions(path), weights_name(path)]
    names = list(names)
    if ADAPTER_CONFIG in names:
        names.append(ADAPTER)
    for name in names:
        if os.path.lexists(path / name) and name not in earlier:
            raise _in_the_way(path / name)


def weights_name(path: Path) -> str:
    """The file in which the run in `path` saves its result."""
    if (path / PROVENANCE).is_file():
        is_adapter = ADAPTER_CONFIG in provenance.read(path).companions
    else:
        has_adapter_alone = (path / ADAPTER).exists() and not (path / MODEL).exists()
        is_adapter = has_adapter_alone and bool(stored.checkpoints(path / CHECKPOINTS))
        is_adapter = is_adapter and _is_fine_tune(read_table(path / CONFIG))
    return ADAPTER if is_adapter else MODEL


def companions(path: Path) -> list[str]:
    """The names of the files that the fine-tune in `path` has written beside its weights, which come first."""
    if not (path / MODEL).exists() and not (path / ADAPTER).exists():
        return []
    if not (path / weights_name(path)).exists():
        return []
    if (path / PROVENANCE).exists():
        listed = provenance.read(path).companions
        return [name for name in listed if not Path(name).is_absolute() and ".." not in Path(name).parts]
    if weights_name(path) == ADAPTER:
        return [ADAPTER_CONFIG, *_TOKENIZER_FILES]
    return list(_USUAL_COMPANIONS) if _is_fine_tune(read_table(path / CONFIG)) else []


def event_files(path: Path) -> list[Path]:
    """The TensorBoard files that hold a run's metrics."""
    found = (file for file in (path / CURVES).glob("events.out.tfevents.*") if file.is_file())
    return [file for file in found if b"phase_seconds/" in first_bytes(file, _START_BYTES)]


def credentials(path: Path) -> list[Path]:
    """The private key and the invitation that a host has written."""
    return [path / name for name, start in _CREDENTIALS.items() if _starts_with(path / name, start)]


def _is_run(path: Path) -> bool:
    """One that was killed as it started has only its configuration to show, which must then be as it was written."""
    if not (path / CONFIG).is_file():
        return False
    table = read_table(path / CONFIG)
    if not table.keys() >= _ALWAYS_SAVED:
        return False
    return _has_traces(path) or (path / CONFIG).read_bytes() == toml_bytes(table)


def _has_traces(path: Path) -> bool:
    """Whether anything but the configuration shows that a run has been here."""
    if _starts_with(path / METRICS, _FIRST_ROW) or _starts_with(path / JOURNAL, _FIRST_ENTRY):
        return True
    if any(stored.part(file, "run") for file in stored.checkpoints(path / CHECKPOINTS)):
        return True
    return (path / PROVENANCE).is_file() and provenance.read(path).settings is not None


def _starts_with(file: Path, pattern: re.Pattern[bytes]) -> bool:
    return file.is_file() and pattern.match(first_bytes(file, _START_BYTES)) is not None


def _is_fine_tune(table: Table) -> bool:
    kind = find_kind(str(table.get("task")))
    return kind is not None and kind.fine_tunes


def _check_names(path: Path) -> None:
    """Refuse a file that has one of a run's names, but that this run cannot have written."""
    for file in stored.checkpoints(path / CHECKPOINTS):
        outline = stored.outline(file)
        if outline is not None and "run" not in outline:
            raise InputError(
                f"{file} was written by Trainer.save, not by a run: read it with Trainer.load, or move it away"
            )
    table = read_table(path / CONFIG)
    own = {CONFIG}
    if _has_traces(path):
        own |= {METRICS, weights_name(path), SUMMARY, PROVENANCE}
        if "method" in table:
            own.add(JOURNAL)
        if "method" in table and not _is_fine_tune(table):
            own.add(START)
    elif "method" in table and (path / METRICS).is_file():  # The journal's first line follows these.
        own.add(START)
    for name in FILES:
        file = path / name
        is_empty = file.is_file() and file.stat().st_size == 0
        if file.is_dir() or (name not in own and os.path.lexists(file) and not is_empty):
            raise _in_the_way(file)
    for name in (CHECKPOINTS, CURVES):
        if (path / name).is_file():
            raise _in_the_way(path / name)


def _in_the_way(file: Path) -> InputError:
    return InputError(f"{file} is not known to be a run's, and would be replaced: move it, or choose another --out")
