"""The folder of a search, which docs/formats.md describes. It imports no torch, so that a report need not."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from es.core import migrate
from es.core.errors import InputError, check_same
from es.core.files import LineLog, locked, parse_json_line, read_bytes, read_json_lines, write_atomically, write_json
from es.core.front import front_in_order, front_numbers, signs_of

if TYPE_CHECKING:
    from es.search.plan import SearchPlan

SEARCH, SUMMARY, CHECKPOINT = "search.json", "summary.json", "checkpoint.safetensors"
EVALUATIONS, GENERATIONS = "evaluations.jsonl", "generations.jsonl"
_FILES = [SEARCH, EVALUATIONS, GENERATIONS, CHECKPOINT, SUMMARY]
_KEYS = {
    SEARCH: {"format", "settings"},
    SUMMARY: {"format", "best", "value"},
    EVALUATIONS: {"index", "x", "value"},
    GENERATIONS: {"evaluations", "restarts", "step_sizes"},
}
_MAX_BYTES = 2**28
_WORTH_A_SYNC = 0.05  # seconds of an evaluation
_ADVICE = "To go on from it, choose another folder, and give this one as the warm start"

Line = dict[str, Any]  # of evaluations.jsonl or generations.jsonl


class Outcome(NamedTuple):
    """What the evaluation of one or more consecutive points gave."""

    numbers: np.ndarray  # [points, objectives + constraints]
    seconds: float  # for each point
    error: str | None = None  # why a program gave no value
    stderr: str | None = None  # the end of what that program wrote there

    @classmethod
    def of_line(cls, line: Line) -> Outcome:
        numbers = np.array([[*values_of(line), *line.get("constraints", ())]], float)  # null becomes NaN
        return cls(numbers, line.get("seconds", 0.0), line.get("error"), line.get("stderr"))


Outcomes = Generator[tuple[int, Outcome], None, None]  # as they end, each with the place of its first point
Evaluate = Callable[[Any, range], Outcomes]  # for a span of some points. With a folder, an outcome has one.


def values_of(line: Line) -> list[Any]:
    """One for each objective."""
    return line["value"] if isinstance(line["value"], list) else [line["value"]]


def violation_of(line: Line) -> float:
    return sum(max(limit, 0) for limit in line.get("constraints", ()))


def has_succeeded(line: Line) -> bool:
    return None not in (*values_of(line), *line.get("constraints", ()))


@dataclass
class StoredSearch:
    """What a search's folder holds, apart from the checkpoint."""

    settings: dict[str, Any]
    files: list[str]  # the manifest: the names that the search may write and delete
    evaluations: list[Line]  # in the order that they ended
    generations: list[Line]
    summary: dict[str, Any] | None

    def ranked(self) -> list[Line]:
        """The evaluations that succeeded, from the best to the worst. With several objectives, front by front."""
        lines = list(filter(has_succeeded, self.evaluations))
        keys: Any = front_numbers(self.costs(lines)), [violation_of(line) for line in lines]
        return [lines[place] for place in np.lexsort([[line["index"] for line in lines], *keys])]

    def front(self) -> list[Line]:
        """The undominated evaluations, in the order of their first cost. Call it once one has succeeded."""
        lines = self.ranked()
        broken = np.array([violation_of(line) for line in lines])
        return [lines[place] for place in front_in_order(self.costs(lines), broken)]

    def costs(self, lines: list[Line]) -> np.ndarray:
        """[lines, objectives]"""
        signs = signs_of(self.settings.get("objectives", 1), self.settings.get("maximize", False))
        return np.array([values_of(line) for line in lines], float).reshape(len(lines), len(signs)) * signs


def read_search(folder: Path) -> StoredSearch:
    if (record := _read_object(folder / SEARCH)) is None:
        raise InputError(f"{folder} is not the folder of a search: it has no {SEARCH}")
    record = migrate.search_record(record)
    evaluations, generations = (
        [_checked(line, path) for line in read_json_lines(path)]
        for path in (folder / EVALUATIONS, folder / GENERATIONS)
    )
    summary = _read_object(folder / SUMMARY)
    return StoredSearch(record["settings"], record.get("files", []), evaluations, generations, summary)


def read_checkpoint(folder: Path) -> bytes:
    """Empty if there is none."""
    return (folder / CHECKPOINT).read_bytes() if (folder / CHECKPOINT).exists() else b""


def _read_object(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    if (record := parse_json_line(read_bytes(path, _MAX_BYTES))) is None:
        raise InputError(f"{path} is damaged: it is not a JSON object")
    migrate.check_format(path, _checked(record, path)["format"])
    return record


def _checked(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if missing := _KEYS[path.name] - record.keys():
        raise InputError(f"{path} is damaged: an entry has no {min(missing)}")
    return record


class SearchFolder(ExitStack):
    """Writes the folder `plan.out`, and holds its lock until it is closed. A folder that it refuses is not changed."""

    def __init__(self, path: Path, plan: SearchPlan) -> None:
        super().__init__()
        self._path, self._plan, self._is_sync_due = path, plan, False

    def take_over(self, evaluate: Evaluate) -> StoredSearch:
        """Returns what can be resumed. A log of nothing but failures is dropped, as their cause may be mended."""
        path, settings = self._path, self._plan.describe()
        self.callback(os.close, locked(path, patience=0))
        empty = StoredSearch(settings, [], [], [], None)
        stored = read_search(path) if (path / SEARCH).exists() else empty
        for name in (*_FILES, "config.toml"):  # That one marks the folder of a training run.
            if name not in stored.files and (path / name).exists():
                raise InputError(f"{path} is not the folder of a search alone, as it has a {name}: choose another")
        if any(map(has_succeeded, stored.evaluations)):
            self._check_same_search(stored, settings, evaluate)
        else:
            stored = empty
        for name in (SUMMARY,) if stored.evaluations else (SUMMARY, CHECKPOINT, GENERATIONS, EVALUATIONS):
            (path / name).unlink(missing_ok=True)
        write_json(path / SEARCH, {"format": migrate.FORMAT, "settings": settings, "files": _FILES})
        self._evaluations = self.enter_context(closing(LineLog(path / EVALUATIONS)))
        return stored

    def _check_same_search(self, stored: StoredSearch, settings: dict[str, Any], evaluate: Evaluate) -> None:
        path, budget = self._path, self._plan.budget
        try:
            check_same(f"{path} holds another search", _by_variable(stored.settings), _by_variable(settings))
        except InputError as error:
            raise InputError(f"{error}. {_ADVICE}") from None
        if budget < (count := len(stored.evaluations)):
            raise InputError(f"{path} has {count:,} evaluations, more than the {budget:,} allowed now")
        if change := _FunctionCheck(stored, self._plan, evaluate).difference():
            raise InputError(f"{path} holds the search of another function: {change}. {_ADVICE}")

    def keep_generations(self, count: int) -> None:
        """Cut off the lines of later generations, which the search will record again."""
        numbers = itertools.count(1)
        log = LineLog(self._path / GENERATIONS, keep=lambda _: next(numbers) <= count)
        self.generations = self.enter_context(closing(log))

    def record_evaluation(self, index: int, row: np.ndarray, outcome: Outcome) -> None:
        value, constraints = _parted(outcome, self._plan.objectives)
        line = {"index": index, "x": self._plan.labels_of(row), "value": value}
        if constraints:
            line["constraints"] = constraints
        line["seconds"] = round(outcome.seconds, 6)
        if outcome.error is not None:
            line |= {"error": outcome.error, "stderr": outcome.stderr}
        self._evaluations.append(line)
        self._is_sync_due |= outcome.seconds > _WORTH_A_SYNC

    def sync(self) -> None:
        """Put dear evaluations beyond the reach of a power cut. It takes milliseconds, so call it when none waits."""
        if self._is_sync_due:
            self._evaluations.sync()
        self._is_sync_due = False

    def record_summary(self, summary: dict[str, Any]) -> None:
        self.sync()
        write_json(self._path / SUMMARY, {"format": migrate.FORMAT} | summary)

    def write_checkpoint(self, data: bytes) -> None:
        self._evaluations.sync()  # A checkpoint must not count evaluations that a power cut could take away.
        write_atomically(self._path / CHECKPOINT, data)


def _by_variable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with an entry for each variable, so that an error names the one that differs."""
    space = settings.get("space", {})
    return settings | {"space": list(space)} | {f"the variable {name}": table for name, table in space.items()}


_POINTS = 10, 30  # the fewest and the most that are evaluated twice, if nothing is decided
_IF_SHOWN, _IF_NOT = 0.9 / (1 / 3), 0.1 / (2 / 3)  # the chance of a sign under a change, over that under noise
_SURE, _UNLIKELY = 3e4, 0.1  # Noise takes a sign's odds to the first at most once in so many times.
_FAILED = 1e300  # stands for each number of an evaluation that has failed
_OF_A_VALUE, _OF_THE_RANGE = 1e-5, 1e-3  # Rounding is less than both shares. The second counts under a large offset.


class _FunctionCheck:
    """Finds out whether a log is of the function that is given now, by evaluating some logged points again."""

    def __init__(self, stored: StoredSearch, plan: SearchPlan, evaluate: Evaluate) -> None:
        self._lines, self._plan, self._evaluate = stored.evaluations, plan, evaluate
        self._best = self._lines.index(stored.ranked()[0])
        self._logged = [Outcome.of_line(line) for line in self._lines]
        self._width = self._logged[self._best].numbers.size
        self._numbers = np.array([self._numbers_of(outcome) for outcome in self._logged])  # [lines, 1 + constraints]
        self._successes = np.flatnonzero(self._numbers[:, 0] != _FAILED)
        ranges = np.ptp(self._numbers[self._successes], axis=0)
        limits = np.where(ranges > 0, _OF_THE_RANGE * ranges, math.inf)
        self._rounding = np.minimum(_OF_A_VALUE * abs(self._numbers), limits)
        self._fresh: dict[int, Outcome] = {}  # the latest, by place
        self._has_varied = np.zeros(self._width, bool)  # between two fresh evaluations of a point

    def difference(self) -> str | None:
        """In words, how the function has changed. It takes two evaluations if the function repeats its values."""
        others = sorted(set(self._successes.tolist()) - {self._best}, key=lambda place: self._numbers[place, 0])
        places = [self._best, others[len(others) // 2]] if others else [self._best]
        differs = abs(self._again(places) - self._numbers[places]) > self._rounding[places]
        if not differs.any():
            return None
        changed = self._proof_of_change(differs.any(0))
        if changed is None:
            suspects = zip(places, differs & ~self._has_varied, strict=True)
            changed = next((place for place, own in suspects if own.any() and self._is_new(place, own)), None)
        if changed is None:
            return None
        then, now = (_in_words(outcomes[changed], self._plan.objectives) for outcomes in (self._logged, self._fresh))
        return f"a point that gave {then} now gives {now}"

    def _proof_of_change(self, suspects: np.ndarray) -> int | None:
        """Wald's sequential test. The latest points, which were not picked for their luck, are evaluated twice.

        A logged number may be under both fresh ones, over both, or further from them than they are from each other.
        Under noise of any shape, each of these signs shows at most a third of the time.
        """
        count = len(self._logged)
        odds = np.tile(suspects, (3, 1)).astype(float)  # of a change, by sign and number
        for turn in range(np.clip(count, *_POINTS)):  # A short log is gone through again, to see any noise.
            place = count - 1 - turn % count
            logged, rounding = self._numbers[place], self._rounding[place]
            low, high = np.sort(self._again([place, place]), axis=0)
            self._has_varied |= high - low > rounding
            if turn >= count or _FAILED in (logged[0], high[0]):
                continue
            distance = np.maximum(low - logged, logged - high)
            factors = np.where([logged < low, logged > high, distance > high - low], _IF_SHOWN, _IF_NOT)
            odds *= np.where(np.maximum(distance, high - low) > rounding, factors, 1)
            if odds.max() > _SURE:
                return place
            if odds.max() < _UNLIKELY:
                break
        return None

    def _is_new(self, place: int, suspects: np.ndarray) -> bool:
        """Whether a number that has shown no noise is now unlike all in the log. A rare win or loss would not be."""
        is_like = abs(self._again([place]) - self._numbers) <= self._rounding
        return bool((suspects & ~is_like[self._successes].any(0)).any())

    def _again(self, places: list[int]) -> np.ndarray:
        """The numbers that these lines' points give now: [places, 1 + constraints]."""
        rows = np.array([self._plan.row_of(self._lines[place]["x"]) for place in places])
        outcomes = [outcome for _, outcome in sorted(self._evaluate(rows, range(len(rows))))]
        self._fresh.update(zip(places, outcomes, strict=True))
        return np.array([self._numbers_of(outcome) for outcome in outcomes])

    def _numbers_of(self, outcome: Outcome) -> list[float]:
        numbers = outcome.numbers[0].tolist()
        return numbers if len(numbers) == self._width and all(map(math.isfinite, numbers)) else [_FAILED] * self._width


def _parted(outcome: Outcome, objectives: int) -> tuple[Any, list[float]]:
    """The first point's value, or its list of them, and its constraints."""
    numbers = outcome.numbers[0].tolist()
    return numbers[:objectives] if objectives > 1 else numbers[0], numbers[objectives:]


def _in_words(outcome: Outcome, objectives: int) -> str:
    if outcome.error is not None:
        return f"no value, as the program {outcome.error}"
    value, constraints = _parted(outcome, objectives)
    return (str(value) if objectives > 1 else f"{value:.10g}") + f" with the constraints {constraints}" * bool(
        constraints
    )
