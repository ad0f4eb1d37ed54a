"""Writing a search's folder.

A search is a function of its settings and of the values that it is given. So no state is saved: to resume, it starts
again and is given the logged values. If it then asks for other points, as on other hardware, it inherits the log whole.
"""

from __future__ import annotations

import io
import json
import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from es.core.errors import InputError, check_same
from es.core.files import locked, write_atomically
from es.core.settings.tables import FORMAT
from es.run.places import CONFIG, SUMMARY
from es.search import records
from es.search.outcome import Evaluator, Outcome
from es.search.plan import Plan
from es.search.recheck import Logged, Recheck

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
