"""The run writer. Whoever is rank 0 writes the run folder, and if that worker is lost, the next takes it over."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from es.core import checkpoint, journal, stored
from es.core.errors import InputError, TrainingError, first_line
from es.core.files import LineLog, locked, parse_json_line, partial_of, replacing, toml_bytes, write_atomically
from es.core.settings import FORMAT, Table
from es.data.task import Pretrained
from es.distributed.transport import Transport
from es.run import manifest, weights
from es.run.manifest import BEST, CHECKPOINTS, CONFIG, CURVES, HOSTING, JOURNAL, MANIFEST, METRICS, PROVENANCE, SUMMARY
from es.run.progress import Curves
from es.run.provenance import Provenance

_REMEMBERED = 16  # A lost writer is at most one step behind, and so is each that is lost before it has taken over.
_TAKEOVER_SECONDS = 10.0  # for the lost writer's lock to go
_STAGE = ".companions.partial"
_LOGS = {METRICS: parse_json_line, JOURNAL: journal.from_line}  # with the readers of their lines


class RunWriter:
    """Every worker has one, and calls `make_new`, `on_first`, `log` and `close`. The rest are for `on_first`."""

    def __init__(self, path: Path, transport: Transport, tensorboard: bool = False) -> None:
        self.path = path
        self._transport = transport
        self._tensorboard = tensorboard
        self._first_workers = transport.size
        self._lock: int | None = None
        self._logs: dict[str, LineLog] = {}
        self._curves: Curves | None = None
        self._recent: deque[tuple[Table, Table | None]] = deque(maxlen=_REMEMBERED)

    def make_new(self) -> None:
        """Make a folder that no other job has, by adding a number to the name if need be."""

        def make() -> bytes:
            path, numbers = self.path, itertools.count(2)
            while True:
                try:
                    path.mkdir(parents=True)
                    return os.fsencode(path)
                except OSError as error:
                    if not os.path.lexists(path):
                        raise InputError(f"cannot make the run folder {path}: {error.strerror}") from None
                path = Path(f"{self.path}-{next(numbers)}")

        self.path = Path(os.fsdecode(self._transport.from_first(make)))

    def on_first(self, action: Callable[[], object]) -> Any:
        """Call `action` on rank 0, and again on the next if that one is lost. All workers wait for its result."""

        def act() -> object:
            self._take_the_folder()
            with self.writing():
                return action()

        return self._transport.value_from_first(act)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Within it, a write that fails ends the run with the way to go on."""
        try:
            yield
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise TrainingError(f"cannot write to {self.path}: {cause}. Mend that, and go on with --resume") from None

    def _take_the_folder(self) -> None:
        """Lock it, so that two jobs cannot write it. A successor also writes the steps that may be missing."""
        if self._lock is not None:
            return
        self._lock = locked(self.path, _TAKEOVER_SECONDS if self._transport.size < self._first_workers else 0)
        if recent := list(self._recent):
            with self.writing():
                self.cut(recent[0][0]["step"] - 1)
                for row, entry in recent:
                    self.append(row, entry)
            self._recent.extend(recent)

    def log(self, row: Table, entry: Table | None) -> None:
        """A step's metrics and its line of the journal. No worker waits for it."""
        if self._transport.rank == 0:
            self._take_the_folder()
            with self.writing():
                self.append(row, entry)
                if self._tensorboard:
                    self._curves = self._curves or Curves(self.claim(f"{CURVES}/{Curves.file_name()}"), row["step"])
                    self._curves.add(row)
        self._recent.append((row, entry))

    def close(self) -> None:
        self._close_logs()
        if self._lock is not None:
            os.close(self._lock)

    def _close_logs(self) -> None:
        for opened in filter(None, [*self._logs.values(), self._curves]):
            opened.close()
        self._logs, self._curves = {}, None

    def claim(self, name: str) -> Path:
        """The place of a file that is about to be written, once the manifest lists it."""
        names = manifest.read(self.path) or []
        if name not in names or not (self.path / MANIFEST).exists():
            manifest.check_names(self.path, [name])
            manifest.write(self.path, [*names, name])
        return self.path / name

    def remove(self, *names: str) -> None:
        """Those of them that the run has written. Their names are then free for the user."""
        own = manifest.read(self.path) or []
        for path in (self.path / name for name in names if name in own):
            if path.is_dir() and path.name in HOSTING:
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        manifest.write(self.path, (name for name in own if name not in names))

    def clear(self) -> None:
        """Remove what an earlier run has written, but for its config and its provenance.

        The newest files go first, so a kill at any point leaves a run that can be resumed, or one that has not begun.
        """
        if weights.read_best(self.path) is None:  # The user may have put a file of their own in its place.
            manifest.write(self.path, (name for name in manifest.read(self.path) or [] if name != BEST))
        self.remove(*(name for name in reversed(manifest.read(self.path) or []) if name not in (CONFIG, PROVENANCE)))
        for file in reversed(stored.checkpoints(self.path / CHECKPOINTS)):
            file.unlink()
        self.remove(PROVENANCE)
        with contextlib.suppress(OSError):  # It stays if it holds anything else.
            (self.path / CURVES).rmdir()

    def remove_unfinished(self) -> None:
        """Remove what writes that were killed have left."""
        partial_files = [partial_of(self.path / name) for name in manifest.read(self.path) or []]
        for file in [*stored.temporary_files(self.path), *partial_files]:
            file.unlink(missing_ok=True)
        shutil.rmtree(self.path / _STAGE, ignore_errors=True)
        stored.remove_unfinished(self.path / CHECKPOINTS)
        stored.remove_unlisted_shards(self.path / CHECKPOINTS)

    def write_config(self, table: Table, provenance: Provenance) -> None:
        """`table` has paths that are relative to the folder."""
        table = {"format": FORMAT, **table}
        write_atomically(self.claim(CONFIG), toml_bytes(table))
        self.claim(PROVENANCE)
        dataclasses.replace(provenance, settings=table).write(self.path)

    def cut(self, step: int) -> None:
        """Keep the metrics and the journal of the first `step` steps: later ones will be written again."""
        self._close_logs()
        self._recent.clear()
        self._open(METRICS, step)
        if JOURNAL in (manifest.read(self.path) or []):
            self._open(JOURNAL, step)
        self.remove(SUMMARY)

    def _open(self, name: str, step: float) -> LineLog:
        read = _LOGS[name]
        self._logs[name] = LineLog(self.claim(name), lambda line: (read(line) or {}).get("step", step + 1) <= step)
        return self._logs[name]

    def append(self, row: Table | None, entry: Table | None) -> None:
        """Both reach the kernel at once, so they outlive the process. They reach the disk with a checkpoint."""
        if row is not None:
            (self._logs.get(METRICS) or self._open(METRICS, row["step"] - 1)).append(row)
        if entry is not None:
            (self._logs.get(JOURNAL) or self._open(JOURNAL, entry["step"] - 1)).append_line(journal.to_line(entry))

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        for log in self._logs.values():
            log.sync()
        checkpoint.write(self.path / CHECKPOINTS, state)

    def write_model(self, model: nn.Module, base: Pretrained | None, recipe: Table | None = None) -> None:
        """The result of a run, and what a pretrained model needs to be loaded."""
        weights.write_weights(self.claim(weights.result_name(base)), weights.result_of(model, base), recipe=recipe)
        if base is None:
            return
        stage = self.path / _STAGE  # From here each file arrives whole, and no link is written through.
        stage.mkdir(exist_ok=True)
        try:
            base.write_companions(stage)
            for file in [file for file in stage.rglob("*") if file.is_file()]:
                place = self.claim(str(file.relative_to(stage)))
                place.parent.mkdir(exist_ok=True)
                with replacing(place) as partial:
                    file.replace(partial)
        finally:
            shutil.rmtree(stage)
