"""Checking a volunteer's returns long after the host has used them, and finding the first step that they spoiled.

All returns of an evicted volunteer are checked, and the last of one that has stopped. So a volunteer that lies from
some step on is caught, either by an audit during a generation or by the check of its last step.
"""

from __future__ import annotations

import pickle
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from es.core import checkpoint, journal
from es.core.batches import copy_of, fingerprint, quick_fingerprint
from es.core.errors import InputError, TrainingError, first_line
from es.core.files import write_atomically
from es.core.protocols import Share, Work
from es.distributed.swarm.messages import Conditions
from es.distributed.swarm.peers import Peers
from es.distributed.transport import typical_size

SAVE_EVERY = 32  # generations between saved states
_TALLY_ROUNDING = 1e-3  # of its largest sum
_TABLES = """
    PRAGMA locking_mode = EXCLUSIVE;  -- so that WAL needs no shared memory, which a network's file system lacks
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS steps (generation INTEGER PRIMARY KEY, line BLOB, batch BLOB, weights INTEGER);
    CREATE TABLE IF NOT EXISTS claims (generation INTEGER, key TEXT, claim BLOB, PRIMARY KEY (generation, key));
"""


class JobResults(Struct):
    """The results of some jobs of one generation, in a form that can be stored and compared."""

    jobs: list[int]
    numbers: list[float]  # end to end
    sums: list[float]  # of what they observed

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, shares: Mapping[int, Share], work: Work) -> JobResults:
        numbers = np.concatenate([share.numbers for share in shares.values()])
        sums = [work.as_sums(share.observed) for share in shares.values() if share.observed is not None]
        return cls(list(shares), numbers.tolist(), np.sum(sums, 0).tolist() if sums else [])

    @np.errstate(all="ignore")
    def agrees_with(self, own: JobResults, rounding: float) -> bool:
        if (len(self.numbers), len(self.sums)) != (len(own.numbers), len(own.sums)):
            return False
        tolerance = rounding * typical_size(np.array(own.numbers))
        numbers_agree = np.allclose(self.numbers, own.numbers, 0, tolerance, equal_nan=True)
        return numbers_agree and np.allclose(self.sums, own.sums, 0, _TALLY_ROUNDING * np.abs(own.sums).max(initial=0))

    def repeats(self, work: Work, rounding: float) -> bool:
        """Whether the host finds the same when it does these jobs now."""
        if max(self.jobs) >= len(work.costs):
            return False
        own = {job: work.run(range(job, job + 1)) for job in self.jobs}
        return self.agrees_with(JobResults.of(own, work), rounding)


class Claim(Struct):
    """What was used unchecked of one volunteer in one generation, and what it takes to check that later."""

    name: str
    returns: JobResults
    hosts: JobResults  # of one job. If that does not repeat, a difference proves nothing.
    rounding: float
    conditions: Conditions


class AuditLog:
    """It begins when a first unchecked return is used. It then has the state of that time, and every step since.

    Args:
        folder: its own. If that holds a log, this goes on with it.
        batches: gives a generation's batch again. Without it the log keeps copies, so its folder must be temporary.
    """

    def __init__(self, folder: Path, peers: Peers, batches: Callable[[int], Any] | None) -> None:
        self.files: Sequence[Path] = ()  # that are copied into the folder when the log begins
        self.last_used: dict[str, int] = {}  # by volunteer: the last generation that used a return of its unchecked
        self._end = 0  # the generation that the logged steps lead to
        self._used: Mapping[str, Claim] = {}  # in the step under way
        self.folder, self._peers, self._batches = folder, peers, batches
        self._trainer, self._strategy = peers.trainer, peers.trainer.strategy
        folder.mkdir(exist_ok=True)
        self._database = sqlite3.connect(folder / "steps.sqlite", check_same_thread=False)
        self._database.executescript(_TABLES)
        self._saved = sorted(int(path.stem) for path in folder.glob("*.safetensors") if path.stem.isdigit())
        self._cut(self._strategy.generation)

    def follow(self) -> None:
        """Forget the steps that the trainer has gone back on, and all of them if they no longer lead to its weights."""
        generation = self._strategy.generation
        if generation != self._end:
            self._cut(generation)
        if self._saved:
            row = self._database.execute("SELECT weights FROM steps WHERE generation = ?", [generation - 1]).fetchone()
            if row != (self._checksum(),):
                self._cut(0)
        self._end = generation

    def _checksum(self) -> int:
        """Of the weights, in the way that is quickest on their device."""
        space = self._strategy.space
        return fingerprint(space.tensors) if space.device.type == "cpu" else quick_fingerprint(space.tensors)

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
        return self.folder / f"{generation}.safetensors"

    def _state(self) -> bytes:
        return checkpoint.encode(self._trainer.checkpoint_state(False))

    def use(self, claims: Mapping[str, Claim]) -> None:
        """Call before these returns change anything. Besides the first state, two recent ones keep checks short."""
        self._used = claims
        if not claims:
            return
        generation = self._strategy.generation
        if not self._saved:
            for file in self.files:
                (self.folder / file.name).unlink(missing_ok=True)
                if file.is_file():
                    shutil.copy(file, self.folder)
        if not self._saved or generation - self._saved[-1] >= SAVE_EVERY:
            write_atomically(self._state_file(generation), self._state())
            self._keep_states(sorted({*self._saved[:1], *self._saved[-1:], generation}))

    def add(self, batch: Any) -> None:
        """Log the step that has just been taken."""
        generation, self._end = self._end, self._end + 1
        if not self._saved:
            return
        line = journal.to_line(self._trainer.entry())
        step = generation, line, None if self._batches else _pickled(batch), self._checksum()
        rows = [(generation, key, msgspec.msgpack.encode(claim)) for key, claim in self._used.items()]
        try:
            with self._database as database:
                database.execute("INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?)", step)
                database.executemany("INSERT INTO claims VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise TrainingError(f"cannot write to {self.folder}: {error}") from None
        self.last_used |= dict.fromkeys(self._used, generation)

    def step(self, generation: int) -> tuple[dict[str, Any], Any]:
        """Its entry of the journal, and its batch."""
        query = "SELECT line, batch FROM steps WHERE generation = ?"
        line, batch = self._database.execute(query, [generation]).fetchone()
        if (entry := journal.from_line(line)) is None:
            raise TrainingError(f"step {generation + 1} is damaged in {self.folder}: delete that to go on unchecked")
        return entry, self._batches(generation) if self._batches else pickle.loads(batch)

    def revisit(self, generation: int, start: int | None = None) -> None:
        """Put the trainer back as it was then. If it is already at an earlier point of the log, that is the `start`."""
        saved = max(saved for saved in self._saved if saved <= generation)
        if start is None or start < saved:
            self._trainer.load_state_dict(checkpoint.decode(self._state_file(saved).read_bytes()))
        while self._strategy.generation < generation:
            self._trainer.redo(*self.step(self._strategy.generation))

    def sound_steps(self, is_last: bool) -> int | None:
        """Make the checks that are due. If a step rested on a wrong return, this is the number of steps before it.

        The trainer is left as it is. `is_last` says that no more steps will follow.
        """
        if self._due(is_last):
            self.follow()
        if not (due := self._due(is_last)):
            return None
        state, controls = self._state(), self._strategy.controls()
        try:
            sound = self._first_wrong(due)
        finally:
            self._trainer.load_state_dict(checkpoint.decode(state))
            self._strategy.set_controls(controls)
        if sound is None:
            for key in due:
                del self.last_used[key]
        else:
            self._peers.notify(f"step {sound + 1} rested on wrong returns, so the run is redone from there")
        return sound

    def _due(self, is_last: bool) -> dict[str, int]:
        """The volunteers to check, each with the generation to begin at."""
        present = {volunteer.key for volunteer in self._peers.volunteers.values()}
        due = {}
        for key, last in self.last_used.items():
            if self._peers.is_evicted(key):
                due[key] = 0
            elif is_last or key not in present or self._strategy.generation - last >= SAVE_EVERY:
                due[key] = last
        return due

    def _first_wrong(self, due: dict[str, int]) -> int | None:
        reached = None
        for generation, key, claim in self._claims(due):
            self.revisit(generation, reached)
            reached = generation
            claim.conditions.apply_to(self._trainer)
            work = self._trainer.work(self.step(generation)[1])
            if claim.returns.repeats(work, claim.rounding):
                continue
            if self._peers.is_evicted(key):
                return generation
            if claim.hosts.repeats(work, claim.rounding):
                self._peers.evict(key, claim.name)
                return self._first_wrong(due | {key: 0})
            self._peers.notify(
                f"the last chunks of volunteer {claim.name!r} cannot be checked, as the host's own losses of step "
                f"{generation + 1} do not repeat: the loss, the chunks or the model's mode have changed since"
            )
        return None

    def _claims(self, since: Mapping[str, int]) -> Iterator[tuple[int, str, Claim]]:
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
