"""What a host keeps so that it can check a volunteer's chunks long after it has used them."""

from __future__ import annotations

import json
import pickle
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import Struct

from es.core.batches import copy_of
from es.core.errors import InputError, TrainingError, first_line
from es.core.files import write_atomically
from es.core.protocols import Leader, Proof, Share, Work
from es.distributed.swarm.messages import Found, Result

if TYPE_CHECKING:
    from es.distributed.swarm.peers import Roll

_DRIFT = 1e-5  # of the largest sampled weight
_ODD = 1000.0  # times the largest of the host's own numbers
_TALLY_ROUNDING = 1e-3  # of its largest sum
AsSums = Callable[[np.ndarray], np.ndarray]


class Returns(Struct):
    """Of some jobs of one generation."""

    jobs: list[int]
    numbers: list[float]  # end to end
    sums: list[float]  # of what they observed

    @classmethod
    def of(cls, shares: Mapping[int, Share], as_sums: AsSums) -> Returns:
        numbers = np.concatenate([share.numbers for share in shares.values()])
        sums = [as_sums(share.observed) for share in shares.values() if share.observed is not None]
        return cls(list(shares), numbers.tolist(), np.sum(sums, 0).tolist() if sums else [])

    def as_share(self) -> Share:
        return Share(np.array(self.numbers), np.array(self.sums) if self.sums else None)


class Claim(Struct):
    """What was used unchecked of one volunteer in one generation, and what it takes to check that later."""

    name: str
    returns: Returns
    hosts: Returns  # of one job. If that does not repeat, a difference proves nothing.
    rounding: float
    controls: dict[str, float]
    plan: tuple[Any, ...]
    graphs: list[str]


def holds(returns: Returns, work: Work, rounding: float) -> bool:
    """Whether the host finds the same, when it does those jobs now."""
    if max(returns.jobs) >= len(work.costs):
        return False
    own = Returns.of({job: work.run(range(job, job + 1)) for job in returns.jobs}, work.as_sums)
    return len(own.numbers) == len(returns.numbers) and agree(returns.as_share(), own.as_share(), rounding, np.asarray)


def proves(result: Result, proof: Proof, machine: str) -> bool:
    """Whether it has the host's weights. On another kind of machine, most strategies' updates round otherwise."""
    if result.checksum == proof.checksum:
        return True
    if machine == proof.machine or len(result.sample) != len(proof.sample):
        return False
    return bool(np.allclose(result.sample, proof.sample, 0, _DRIFT * np.abs(proof.sample).max()))


def as_share(found: Found, count: int, like: Share) -> Share | None:
    """None if it is not of the size of a job with `count` numbers."""
    observed_bytes = 0 if like.observed is None else like.observed.nbytes
    if (len(found.numbers), len(found.observed)) != (count * like.numbers.itemsize, observed_bytes):
        return None
    numbers = np.frombuffer(found.numbers, like.numbers.dtype.newbyteorder("<")).astype(like.numbers.dtype)
    return Share(numbers, None if like.observed is None else np.frombuffer(found.observed, "<i8"))


@np.errstate(all="ignore")
def agree(claimed: Share, own: Share, rounding: float, as_sums: AsSums) -> bool:
    sizes = np.abs(own.numbers[np.isfinite(own.numbers)])
    tolerance = rounding * np.quantile(sizes, 0.25) if len(sizes) else 0
    if not np.allclose(claimed.numbers, own.numbers, 0, tolerance, equal_nan=True):
        return False
    if claimed.observed is None or own.observed is None:
        return True
    sums = as_sums(own.observed)
    return bool(np.allclose(as_sums(claimed.observed), sums, 0, _TALLY_ROUNDING * np.abs(sums).max()))


class Usual:
    """The size of the host's own numbers. One that is far larger, or not finite, could wreck a run by itself."""

    def __init__(self, own: Iterable[Share], as_sums: AsSums) -> None:
        self._as_sums = as_sums
        sizes = np.array([self._sizes(share) for share in own])
        self._limits = _ODD * np.nan_to_num(sizes, nan=0, posinf=0).max(0).clip(min=1)

    def _sizes(self, share: Share) -> tuple[float, float]:
        sums = 0 if share.observed is None else self._as_sums(share.observed)
        return float(np.abs(share.numbers).max()), float(np.abs(sums).max())

    @np.errstate(all="ignore")
    def holds(self, claimed: Share) -> bool:
        return bool((self._sizes(claimed) <= self._limits).all())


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


class Review:
    """A volunteer that lies from some step on is caught by an audit, or else by the check of its last step."""

    def __init__(self, log: AuditLog, leader: Leader, roll: Roll, notify: Callable[[str], None]) -> None:
        self._log = log
        self._leader = leader
        self._roll = roll
        self._notify = notify

    def sound_steps(self, is_last: bool) -> int | None:
        """How many steps stand, if the next rested on a wrong return. The trainer is left as it is."""
        if not self._due(is_last):
            return None
        self._log.follow()
        if not (due := self._due(is_last)):
            return None
        leader = self._leader
        state, controls = leader.state(with_frozen=False), leader.situation()[0]
        try:
            sound = self._first_wrong(due)
        finally:
            leader.load(state)
            leader.set_controls(controls)
        if sound is None:
            for key in due:
                del self._log.last_used[key]
        else:
            self._notify(f"step {sound + 1} rested on wrong returns, so the run is redone from there")
        return sound

    def _due(self, is_last: bool) -> dict[str, int]:
        """The volunteers to check, each with the generation to begin at."""
        present = {volunteer.key for volunteer in self._roll.volunteers.values()}
        due = {}
        for key, last in self._log.last_used.items():
            if self._roll.is_evicted(key):
                due[key] = 0
            elif is_last or key not in present or self._leader.generation - last >= SAVE_EVERY:
                due[key] = last
        return due

    def _first_wrong(self, due: dict[str, int]) -> int | None:
        log, leader = self._log, self._leader
        reached = None
        for generation, key, claim in log.claims(due):
            log.revisit(generation, reached)
            reached = generation
            leader.adopt(claim.controls, claim.plan, claim.graphs)
            work = leader.work(log.step(generation)[1])
            if holds(claim.returns, work, claim.rounding):
                continue
            if self._roll.is_evicted(key):
                return generation
            if holds(claim.hosts, work, claim.rounding):
                self._roll.evict(key, claim.name)
                return self._first_wrong(due | {key: 0})
            self._notify(
                f"the last chunks of volunteer {claim.name!r} cannot be checked, as the host's own losses of step "
                f"{generation + 1} do not repeat: the loss, the chunks or the model's mode have changed since"
            )
        return None
