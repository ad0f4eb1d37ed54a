"""What a host keeps so that it can check a volunteer's chunks long after it has used them."""

from __future__ import annotations

import json
import pickle
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from es.core.batches import copy_of
from es.core.errors import InputError, TrainingError, first_line
from es.core.files import write_atomically
from es.core.protocols import Leader
from es.distributed.swarm.judging import Claim

SAVE_EVERY = 32  # generations between saved states
_TABLES = """
    PRAGMA locking_mode = EXCLUSIVE;  -- so that WAL needs no shared memory, which a network's file system lacks
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS steps (generation INTEGER PRIMARY KEY, line BLOB, batch BLOB, weights INTEGER);
    CREATE TABLE IF NOT EXISTS claims (generation INTEGER, key TEXT, claim BLOB, PRIMARY KEY (generation, key));
"""


class AuditLog:
    """It begins when a first unchecked return is used. It then has the state of that time, and every step since.

    Args:
        folder: its own. If that holds a log, this goes on.
        batches: gives a generation's batch again. Without it the log keeps copies, so its folder must be temporary.
        files: are copied into the folder when the log begins.
    """

    def __init__(
        self, folder: Path, leader: Leader, batches: Callable[[int], Any] | None, files: Sequence[Path] = ()
    ) -> None:
        self.last_used: dict[str, int] = {}  # by volunteer: the last generation with an unchecked return of its
        self._end = 0  # the generation that the logged steps lead to
        self._folder = folder
        self._leader = leader
        self._batches = batches
        self._files = files
        folder.mkdir(exist_ok=True)
        self._database = sqlite3.connect(folder / "steps.sqlite", check_same_thread=False)
        self._database.executescript(_TABLES)
        self._saved = sorted(int(path.stem) for path in folder.glob("*.safetensors") if path.stem.isdigit())
        self._cut(leader.generation)

    def follow(self) -> None:
        """Forget the steps that the trainer has gone back on, and all of them if they no longer lead to its weights."""
        generation = self._leader.generation
        if generation != self._end:
            self._cut(generation)
        if self._saved:
            row = self._database.execute("SELECT weights FROM steps WHERE generation = ?", [generation - 1]).fetchone()
            if row != (self._leader.checksum(),):
                self._cut(0)
        self._end = generation

    def _cut(self, generation: int) -> None:
        """The later steps' lines and batches stay until they are replaced, since they are to be taken again."""
        with self._database as database:
            database.execute("DELETE FROM claims WHERE generation >= ?", [generation])
        self.last_used = dict(database.execute("SELECT key, MAX(generation) FROM claims GROUP BY key"))
        self._keep_states([saved for saved in self._saved if saved < generation])
        self._end = generation

    def _keep_states(self, generations: list[int]) -> None:
        for generation in set(self._saved) - set(generations):
            self._state_file(generation).unlink()
        self._saved = generations

    def _state_file(self, generation: int) -> Path:
        return self._folder / f"{generation}.safetensors"

    def save_state(self) -> None:
        """Call before unchecked returns change anything. Besides the first state, two recent ones keep checks short."""
        generation = self._leader.generation
        if not self._saved:
            for file in self._files:
                (self._folder / file.name).unlink(missing_ok=True)
                if file.is_file():
                    shutil.copy(file, self._folder)
        if not self._saved or generation - self._saved[-1] >= SAVE_EVERY:
            write_atomically(self._state_file(generation), self._leader.state(with_frozen=False))
            self._keep_states(sorted({*self._saved[:1], *self._saved[-1:], generation}))

    def add(self, line: bytes, batch: Any, claims: Mapping[str, Claim]) -> None:
        """The step that has just been taken, with its journal's `line`."""
        generation, self._end = self._end, self._end + 1
        if not self._saved:
            return
        step = generation, line, None if self._batches else _pickled(batch), self._leader.checksum()
        rows = [(generation, key, msgspec.msgpack.encode(claim)) for key, claim in claims.items()]
        try:
            with self._database as database:
                database.execute("INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?)", step)
                database.executemany("INSERT INTO claims VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise TrainingError(f"cannot write to {self._folder}: {error}") from None
        self.last_used |= dict.fromkeys(claims, generation)

    def step(self, generation: int) -> tuple[dict[str, Any], Any]:
        """Its journal's entry, and its batch."""
        query = "SELECT line, batch FROM steps WHERE generation = ?"
        line, batch = self._database.execute(query, [generation]).fetchone()
        entry = json.loads(line.partition(b" ")[2])
        return entry, self._batches(generation) if self._batches else pickle.loads(batch)

    def revisit(self, generation: int, start: int | None = None) -> None:
        """Put the trainer back as it was then. If it is already at an earlier point of the log, that is the `start`."""
        saved = max(saved for saved in self._saved if saved <= generation)
        if start is None or start < saved:
            self._leader.load(self._state_file(saved).read_bytes())
        while self._leader.generation < generation:
            self._leader.redo(*self.step(self._leader.generation))

    def claims(self, since: Mapping[str, int]) -> Iterator[tuple[int, str, Claim]]:
        """Those of some volunteers, each from a generation on, in order. One is dropped when the next is asked for."""
        query = "SELECT generation, key FROM claims WHERE generation >= ? ORDER BY generation"
        for generation, key in self._database.execute(query, [min(since.values())]).fetchall():
            if key in since and generation >= since[key]:
                where = "FROM claims WHERE generation = ? AND key = ?"
                (claim,) = self._database.execute(f"SELECT claim {where}", [generation, key]).fetchone()
                yield generation, key, msgspec.msgpack.decode(claim, type=Claim)
                with self._database as database:
                    database.execute(f"DELETE {where}", [generation, key])

    def close(self) -> None:
        self._database.close()


def _pickled(batch: Any) -> bytes:
    """Only this process reads it again. A copy has none of the data that a view leaves out."""
    try:
        return pickle.dumps(copy_of(batch))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"the host cannot keep this batch for later checks ({first_line(error)}): give es.Swarm batches="
        ) from None
