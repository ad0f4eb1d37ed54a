"""The run folder. Only rank 0 opens it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from es.core import checkpoint, journal, stored, tensor_files
from es.core.errors import InputError, check_same
from es.core.files import partial_of, replacing, toml_bytes, write_atomically
from es.core.locking import locked
from es.core.settings.base import Settings, Table
from es.core.settings.paths import portable_table
from es.core.settings.tables import FORMAT, read_table
from es.core.space.parameters import layout
from es.data.task import LoadedTask, Pretrained
from es.run import best
from es.run import manifest as ownership
from es.run import weights as remarks
from es.run.places import (
    ADAPTER,
    AUDIT,
    BEST,
    CHECKPOINTS,
    CONFIG,
    CURVES,
    JOURNAL,
    METRICS,
    MODEL,
    PROVENANCE,
    START,
    SUMMARY,
)
from es.run.provenance import Provenance

_ROW = re.compile(rb'\{"step": (\d+),.*\}\s*\n')
_STAGE = ".companions.partial"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(part) for key, part in item.items()}
        if isinstance(item, list):
            return list(map(strict, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)


def _whole_rows(folder: Path) -> Iterator[tuple[int, bytes, int]]:
    """The step and text of each whole line of metrics, and where it ends. Some may have been lost."""
    end = 0
    with contextlib.suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for line in file:
            end += len(line)
            if match := _ROW.fullmatch(line):
                yield int(match[1]), line, end


def logged_steps(folder: Path) -> set[int]:
    return {step for step, _, _ in _whole_rows(folder)}


def rows_through(folder: Path, step: int) -> list[dict[str, Any]]:
    return [json.loads(line) for number, line, _ in _whole_rows(folder) if number <= step]


def rows_after(folder: Path, step: int) -> list[dict[str, Any]]:
    """The unbroken run of metrics after `step`."""
    rows: list[dict[str, Any]] = []
    with contextlib.suppress(ValueError):
        for number, line, _ in _whole_rows(folder):
            if number == step + len(rows) + 1:
                rows.append(json.loads(line))
    return rows


def _shorten(path: Path, size: int) -> None:
    """A file that is shared through a link gives way to a copy, so that the other folder keeps its own."""
    if path.is_symlink() or path.stat().st_nlink > 1:
        with replacing(path) as partial:
            shutil.copyfile(path, partial)
    os.truncate(path, size)


class RunFolder:
    """Holds a lock on the folder, so that two jobs cannot write it. It waits `patience` seconds for that."""

    def __init__(self, path: Path, patience: float) -> None:
        self.path = path
        self._logs: dict[str, BinaryIO] = {}
        self._lock = locked(path, patience)

    def clear(self) -> None:
        """Remove what an earlier run has written, but for its configuration, in a folder that `ownership` has passed.

        In this order, a kill at any point leaves a run that can be resumed, or one that has not begun.
        """
        path = self.path
        companions = [path / name for name in ownership.companions(path)]
        weights = path / ownership.weights_name(path)
        if best.read(path) is not None:
            (path / BEST).unlink()
        for file in [path / SUMMARY, *companions, weights, *ownership.event_files(path)]:
            file.unlink(missing_ok=True)
        if (path / METRICS).exists():
            _shorten(path / METRICS, 0)
        for file in [path / START, path / JOURNAL, *reversed(stored.checkpoints(path / CHECKPOINTS))]:
            file.unlink(missing_ok=True)
        (path / PROVENANCE).unlink(missing_ok=True)
        self.remove_hosting()
        with contextlib.suppress(OSError):  # It stays if it holds anything else.
            (path / CURVES).rmdir()

    def remove_hosting(self) -> None:
        """Remove what only a host that goes on needs: its log, its invitation, and its private key."""
        shutil.rmtree(self.path / AUDIT, ignore_errors=True)
        for file in ownership.credentials(self.path):
            file.unlink()

    def restore_best(self) -> None:
        """Put back the best model that a host's log began with."""
        if (kept := self.path / AUDIT / BEST).is_file():
            with replacing(self.path / BEST) as partial:
                shutil.copyfile(kept, partial)
        else:
            (self.path / BEST).unlink()

    def remove_unfinished(self) -> None:
        """Remove what writes that were killed have left."""
        partial_files = [partial_of(self.path / name) for name in (*ownership.FILES, ADAPTER, BEST)]
        for file in [*stored.temporary_files(self.path), *partial_files]:
            file.unlink(missing_ok=True)
        shutil.rmtree(self.path / _STAGE, ignore_errors=True)
        stored.remove_unfinished(self.path / CHECKPOINTS)
        stored.remove_unlisted_shards(self.path / CHECKPOINTS)

    def close(self) -> None:
        for log in self._logs.values():
            log.close()
        os.close(self._lock)

    def write_config(self, settings: Settings) -> None:
        write_atomically(self.path / CONFIG, toml_bytes({"format": FORMAT, **portable_table(settings, self.path)}))

    def write_provenance(self, provenance: Provenance) -> None:
        """With the settings of the configuration, which must have been written."""
        provenance = dataclasses.replace(provenance, settings=read_table(self.path / CONFIG))
        write_atomically(self.path / PROVENANCE, provenance.to_bytes(self.path))

    def cut(self, step: int) -> None:
        """Keep the metrics and the journal of the first `step` steps: later ones will be written again."""
        (self.path / METRICS).open("ab").close()
        kept = max((end for number, _, end in _whole_rows(self.path) if number <= step), default=0)
        _shorten(self.path / METRICS, kept)
        if (self.path / JOURNAL).exists():
            _shorten(self.path / JOURNAL, journal.length_through(self.path / JOURNAL, step))
        (self.path / SUMMARY).unlink(missing_ok=True)

    def append(self, row: Mapping[str, Any] | None, entry: Mapping[str, Any] | None) -> None:
        """Both reach the kernel at once, so they outlive the process. They reach the disk with a checkpoint."""
        for name, line in (
            (METRICS, row and f"{to_json(row)}\n".encode()),
            (JOURNAL, entry and journal.to_line(entry)),
        ):
            if line and name not in self._logs:
                self._logs[name] = (self.path / name).open("ab", buffering=0)
            while line:
                line = line[self._logs[name].write(line) :]

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        for log in self._logs.values():
            os.fsync(log.fileno())
        checkpoint.write(self.path / CHECKPOINTS, state)

    def write_weights(self, name: str, tensors: Mapping[str, Any], **about: Any) -> None:
        """Tied weights are stored under each of their names, so `load_state_dict` takes the file as it is."""
        with replacing(self.path / name) as partial:
            tensor_files.save(partial, _tensors(tensors), remarks.as_metadata(**about))

    def write_model(self, model: nn.Module, base: Pretrained | None, recipe: Table | None = None) -> None:
        """The result of a run, with what a pretrained model needs to be loaded. Of one with an adapter, only that."""
        self.write_weights(*_result(model, base), recipe=recipe)
        if base is not None:
            self._write_companions(base.write_companions)

    def write_best(self, task: LoadedTask, record: best.Best) -> None:
        self.write_weights(
            BEST, _result(task.task.model, task.pretrained)[1], best=record._asdict(), recipe=task.recipe
        )

    def _write_companions(self, write: Callable[[Path], None]) -> None:
        """Each file that `write` puts in a folder arrives whole, and no link is written through."""
        stage = self.path / _STAGE
        stage.mkdir(exist_ok=True)
        try:
            write(stage)
            for file in [file for file in stage.rglob("*") if file.is_file()]:
                place = self.path / file.relative_to(stage)
                place.parent.mkdir(exist_ok=True)
                with replacing(place) as partial:
                    file.replace(partial)
        finally:
            shutil.rmtree(stage)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.path / SUMMARY, (to_json({"format": FORMAT, **summary}, indent=2) + "\n").encode())


def _result(model: nn.Module, base: Pretrained | None) -> tuple[str, Mapping[str, Any]]:
    if base is not None and base.adapter is not None:
        return ADAPTER, base.adapter.weights(model)
    return MODEL, model.state_dict()


def _tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def load_weights(folder: Path, model: nn.Module, base: Pretrained | None = None, the_best: bool = False) -> None:
    adapter = None if base is None else base.adapter
    path = folder / (MODEL if adapter is None else ADAPTER)
    if the_best:
        if best.read(folder) is None:
            raise InputError(f"{folder} has no best model: a run keeps one once it has a main validation metric")
        path = folder / BEST
    if not path.exists():
        raise InputError(
            f"{folder} has no {path.name}, as its run has not stopped in good order: add --resume to es train"
        )
    tensors = tensor_files.load(path)
    if adapter is not None:
        adapter.load(model, tensors, str(path))
        return
    check_same(f"{path} is of another model", layout(tensors), layout(_tensors(model.state_dict())))
    model.load_state_dict(tensors, strict=False)
