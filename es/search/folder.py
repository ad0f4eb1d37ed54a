"""Reading a search's folder, which docs/formats.md describes. It needs no torch."""

from __future__ import annotations

import io
import json
import math
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from es.core.errors import InputError, check_same, first_line
from es.core.files import locked, read_text, write_atomically
from es.core.settings.tables import FORMAT
from es.run.places import CONFIG, SUMMARY
from es.search import folder as records
from es.search.plan import Plan

SEARCH, EVALUATIONS, GENERATIONS = "search.json", "evaluations.jsonl", "generations.jsonl"
_MAX_BYTES = 2**28
_KEYS = {
    SEARCH: {"format", "settings", "workers"},
    SUMMARY: {"format", "best", "value"},
    EVALUATIONS: {"index", "x", "value"},
    GENERATIONS: {"evaluations", "restarts", "step_sizes"},
}


def _parsed(text: str | bytes, path: Path, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        if missing := _KEYS[path.name] - record.keys():
            raise ValueError(f"it has no {min(missing)}")
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged{where}: {first_line(error)}") from None
    return record


def read_object(path: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    if not path.exists():
        return None
    record = _parsed(read_text(path, _MAX_BYTES), path, "")
    if record["format"] != FORMAT:
        raise InputError(f"{path} has format {record['format']}, from a later Seedwise: upgrade to read it")
    return record


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line with no end was cut off by a crash, or is being written, and is left out."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        whole = ((number, line) for number, line in enumerate(file, 1) if line.endswith(b"\n") and line.strip())
        return [_parsed(line, path, f" in line {number}") for number, line in whole]


def has_succeeded(evaluation: dict[str, Any]) -> bool:
    return evaluation["value"] is not None and None not in evaluation.get("constraints", ())


def ranked(evaluations: Iterable[dict[str, Any]], maximize: bool) -> list[dict[str, Any]]:
    """Those that have succeeded, from the best to the worst."""
    sign = -1 if maximize else 1
    successes = filter(has_succeeded, evaluations)
    return sorted(successes, key=lambda one: (violation_of(one), sign * one["value"], one["index"]))


def violation_of(evaluation: dict[str, Any]) -> float:
    return sum(max(limit, 0) for limit in evaluation.get("constraints", ()))


class Outcome(NamedTuple):
    value: float
    constraints: list[float]
    seconds: float
    error: str | None = None  # why a program gave no value
    stderr: str | None = None  # the end of what it wrote there, if it failed

    @property
    def has_failed(self) -> bool:
        return not (math.isfinite(self.value) and all(map(math.isfinite, self.constraints)))


Outcomes = Generator[tuple[int, Outcome], None, None]  # each with the number of its row, in the order that they end
Evaluator = Callable[[np.ndarray], Outcomes]


Logged = list[tuple[np.ndarray, Outcome]]  # rows, and what they gave

_POINTS = 10, 30  # the fewest and the most that are evaluated twice, if nothing is decided
_IF_SHOWN, _IF_NOT = 0.9 / (1 / 3), 0.1 / (2 / 3)  # the chance under a change, over that under noise
_SURE, _UNLIKELY = 3e4, 0.1  # Noise takes a sign's odds to the first at most once in so many times.
_FAILED = 1e300  # each number of an evaluation that has failed
_OF_A_VALUE, _OF_THE_RANGE = 1e-5, 1e-3  # Rounding is less than both shares. The second counts under a large offset.


class Recheck:
    """`logged` is in its order, and `best` a place in it. A point's *numbers* are its value and its constraints."""

    def __init__(self, logged: Logged, best: int, evaluate: Evaluator) -> None:
        self._logged, self._best, self._evaluate = logged, best, evaluate
        self._width = 1 + len(logged[best][1].constraints)
        self._numbers = np.array([self._numbers_of(outcome) for _, outcome in logged])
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
        return f"a point that gave {_told(self._logged[changed][1])} now gives {_told(self._fresh[changed])}"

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
        """[places, numbers]"""
        found = np.empty((len(places), self._width))
        with closing(self._evaluate(np.array([self._logged[place][0] for place in places]))) as outcomes:
            for number, outcome in outcomes:
                found[number], self._fresh[places[number]] = self._numbers_of(outcome), outcome
        return found

    def _numbers_of(self, outcome: Outcome) -> list[float]:
        numbers = [outcome.value, *outcome.constraints]
        return [_FAILED] * self._width if outcome.has_failed or len(numbers) != self._width else numbers


def _told(outcome: Outcome) -> str:
    if outcome.error is not None:
        return f"no value, as the program {outcome.error}"
    return f"{outcome.value:.10g}" + f" with the constraints {outcome.constraints}" * bool(outcome.constraints)


_WORTH_A_SYNC = 0.05  # seconds of an evaluation
_ADVICE = "To go on from it, choose another folder, and give this one as the warm start"


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


class Departure(Exception):
    """A resumed search has asked for another point than the log has."""


class Logbook(ExitStack):
    """It holds the folder until it is closed. `plan.workers` becomes what it was when the search began.

    The evaluations before the index `inherited` are not replayed: the search goes on from them, as a warm start.
    """

    def __init__(self, folder: Path, plan: Plan, evaluate: Evaluator, command: list[str] | None) -> None:
        super().__init__()
        self.folder, self._plan = folder, plan
        self._settings = json.loads(json.dumps(plan.describe() | ({} if command is None else {"command": command})))
        self.inherited = 0
        with ExitStack() as opening:
            opening.callback(os.close, locked(folder, patience=0))
            self._logged = self._earlier_evaluations()
            log = folder / records.EVALUATIONS
            if not self._logged:
                log.unlink(missing_ok=True)
                self._write_settings()
            else:
                self._check_function(evaluate)
            self._evaluations = opening.enter_context(log.open("ab"))
            self._evaluations.truncate(log.read_bytes().rfind(b"\n") + 1)
            self.push(opening.pop_all())
        self._rewind()

    def _check_function(self, evaluate: Evaluator) -> None:
        logged = list(self._logged.values())
        best = logged.index(records.ranked(logged, self._plan.maximize)[0])
        if change := Recheck(self._read(logged), best, evaluate).difference():
            raise InputError(f"{self.folder} holds the search of another function: {change}. {_ADVICE}")

    def _read(self, evaluations: Iterable[dict[str, Any]]) -> Logged:
        return [(self._plan.row_of(one["x"]), _outcome(one)) for one in evaluations]

    def _write_settings(self) -> None:
        record = {"settings": self._settings, "workers": self._plan.workers, "inherited": self.inherited}
        self._write(records.SEARCH, record)

    def _rewind(self) -> None:
        """Keep the inherited generations. The search will record the others again."""
        logged = records.read_lines(self.folder / records.GENERATIONS) if self.inherited else []
        self.inherited_generations = [one for one in logged if one["evaluations"] <= self.inherited]
        self._generations: IO[bytes] = io.BytesIO()
        self._generations.writelines(map(_line, self.inherited_generations))

    def inherit(self) -> None:
        """After a `Departure`."""
        self.inherited = max(self._logged) + 1
        self._write_settings()
        self._rewind()

    def _inherited(self) -> list[dict[str, Any]]:
        return [self._logged[index] for index in sorted(self._logged) if index < self.inherited]

    def inherited_outcomes(self) -> Logged:
        return self._read(self._inherited())

    def inherited_points(self) -> list[Any]:
        """As labels, from the best to the worst."""
        return [one["x"] for one in records.ranked(self._inherited(), self._plan.maximize)]

    def _take_over(self) -> None:
        """Until something is new, a resumed search may still be refused, so the earlier files stay as they are."""
        if isinstance(replayed := self._generations, io.BytesIO):
            (self.folder / SUMMARY).unlink(missing_ok=True)
            self._generations = self.enter_context((self.folder / records.GENERATIONS).open("wb"))
            self._generations.write(replayed.getvalue())

    def _earlier_evaluations(self) -> dict[int, dict[str, Any]]:
        """By index. If all of them failed, the cause has presumably been mended, and they are dropped."""
        folder, plan = self.folder, self._plan
        stored = records.read_object(folder / records.SEARCH)
        if stored is None:
            names = (records.EVALUATIONS, records.GENERATIONS, SUMMARY, CONFIG)
            if taken := [name for name in names if (folder / name).exists()]:
                raise InputError(f"{folder} is not the folder of a search, and has a {taken[0]}: choose another")
            return {}
        evaluations = records.read_lines(folder / records.EVALUATIONS)
        if not any(map(records.has_succeeded, evaluations)):
            return {}
        try:
            check_same(f"{folder} holds another search", _flat(stored["settings"]), _flat(self._settings))
        except InputError as error:
            raise InputError(f"{error}. {_ADVICE}") from None
        if plan.budget < len(evaluations):
            raise InputError(
                f"{folder} has {len(evaluations):,} evaluations, more than the {plan.budget:,} allowed now"
            )
        plan.workers, self.inherited = stored["workers"], stored.get("inherited", 0)
        return {evaluation["index"]: evaluation for evaluation in evaluations}

    def _write(self, name: str, record: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT} | record, indent=1, allow_nan=False)
        write_atomically(self.folder / name, f"{text}\n".encode())

    def recall(self, first: int, rows: np.ndarray) -> dict[int, Outcome]:
        """The logged outcomes among `rows`, whose indices begin at `first`, by their places in it.

        Those rows become exactly the logged ones.
        """
        found = {}
        for place, row in enumerate(rows):
            if (logged := self._logged.get(first + place)) is None:
                continue
            earlier = self._plan.row_of(logged["x"])
            if not np.allclose(earlier, row, rtol=1e-6, atol=1e-9 * abs(row).max()):  # Hardware may round otherwise.
                raise Departure
            row[:] = earlier
            found[place] = _outcome(logged)
        return found

    def record(self, index: int, row: np.ndarray, outcome: Outcome) -> None:
        self._take_over()
        record = {"index": index, "x": self._plan.labels_of(row), "value": _number(outcome.value)}
        if outcome.constraints:
            record["constraints"] = [_number(limit) for limit in outcome.constraints]
        record["seconds"] = round(outcome.seconds, 6)
        if outcome.error is not None:
            record |= {"error": outcome.error, "stderr": outcome.stderr}
        self._evaluations.write(_line(record))
        self._evaluations.flush()
        if outcome.seconds > _WORTH_A_SYNC:
            os.fsync(self._evaluations.fileno())

    def record_generation(self, record: dict[str, Any]) -> None:
        self._generations.write(_line(record))
        self._generations.flush()

    def record_summary(self, record: dict[str, Any]) -> None:
        self._take_over()
        self._write(SUMMARY, record)


def _outcome(logged: dict[str, Any]) -> Outcome:
    numbers = [logged["value"], *logged.get("constraints", ())]
    value, *constraints = (math.nan if number is None else number for number in numbers)
    return Outcome(value, constraints, logged.get("seconds", 0.0), logged.get("error"))


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """So that an error names the one variable that differs."""
    space = settings.get("space", {})
    return settings | {"space": list(space)} | {f"the variable {name}": table for name, table in space.items()}
