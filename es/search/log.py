"""The account of a search: what was evaluated, what may still be, and the best so far."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from es.core import errors
from es.core.errors import InputError
from es.core.population import spans
from es.core.protocols import Transport
from es.search.folder import Evaluator, Logbook, Outcome, Outcomes
from es.search.plan import Callback, Plan, Result, as_rows

_MOST_REPEATS = 20_000  # in a row, after which a space counts as exhausted


class Standing(NamedTuple):
    """Of two, the smaller is the better."""

    violation: float
    cost: float


def standing_of(measures: np.ndarray) -> Standing:
    return Standing(float(measures[1:].clip(min=0).sum()), float(measures[0]))


class Ledger:
    """A point's *measures* are its cost, which is lower where it is better, and then its constraints.

    They are all infinite if the point failed, or lay beyond the budget. If `remembers`, no point is evaluated twice.
    """

    def __init__(self, plan: Plan, evaluate: Evaluator, logbook: Logbook | None, remembers: bool) -> None:
        self.budget = plan.budget
        self.count = self.failures = 0
        self.best: tuple[Standing, np.ndarray] | None = None
        self.first_failure: Outcome | None = None
        self._sign, self._evaluate, self._logbook = plan.sign, evaluate, logbook
        self._known: dict[bytes, np.ndarray] | None = {} if remembers else None
        self._combinations = math.inf if plan.variables is None else plan.variables.combinations()
        self._repeats = 0
        self._width: int | None = None
        self.inherited: tuple[np.ndarray, np.ndarray] | None = None  # rows, and their measures
        if logbook is not None and logbook.inherited:
            self._inherit(logbook)

    def _inherit(self, logbook: Logbook) -> None:
        points, outcomes = zip(*logbook.inherited_outcomes(), strict=True)
        rows = np.array(points)
        measures = self._entered(rows, outcomes)
        self.count, self.inherited = logbook.inherited, (rows, measures)
        if self._known is not None:
            self._known.update(zip((row.tobytes() for row in rows), measures, strict=True))

    @property
    def is_exhausted(self) -> bool:
        return self._known is not None and (len(self._known) == self._combinations or self._repeats > _MOST_REPEATS)

    def measure(self, rows: np.ndarray) -> np.ndarray:
        """[rows, 1 + constraints]"""
        if self._known is None:
            return self._measure_anew(rows)
        keys = [row.tobytes() for row in rows]
        new = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._known}
        self._repeats = 0 if new else self._repeats + len(rows)
        if new:
            measures = self._measure_anew(np.array(list(new.values())))
            self._known.update(zip(new, measures, strict=True))
            if len(new) == len(rows):
                return measures
        return np.array([self._known[key] for key in keys])

    def _measure_anew(self, rows: np.ndarray) -> np.ndarray:
        outcomes = self._outcomes(rows[: self.budget - self.count])
        self.count += len(outcomes)
        return self._entered(rows, outcomes)

    def _entered(self, rows: np.ndarray, outcomes: Sequence[Outcome]) -> np.ndarray:
        """The measures of `rows`, of which the first have these outcomes."""
        self._width = self._width or 1 + len(outcomes[0].constraints)
        measures = np.full((len(rows), self._width), math.inf)
        for row, measured, outcome in zip(rows, measures, outcomes, strict=False):
            if outcome.has_failed:
                self.failures += 1
                self.first_failure = self.first_failure or outcome
                continue
            if 1 + len(outcome.constraints) != self._width:
                counts = f"{self._width - 1} at one point and {len(outcome.constraints)} at another"
                raise InputError(f"constraints must always return as many numbers, but gave {counts}")
            measured[:] = self._sign * outcome.value, *outcome.constraints
            standing = Standing(sum(max(limit, 0) for limit in outcome.constraints), self._sign * outcome.value)
            if self.best is None or standing < self.best[0]:
                self.best = standing, row.copy()
        return measures

    def _outcomes(self, rows: np.ndarray) -> list[Outcome]:
        """From the logbook where it has them."""
        found = {} if self._logbook is None else self._logbook.recall(self.count, rows)
        if missing := [place for place in range(len(rows)) if place not in found]:
            with closing(self._evaluate(rows[missing])) as outcomes:
                for number, outcome in outcomes:
                    found[place := missing[number]] = outcome
                    if self._logbook is not None:
                        self._logbook.record(self.count + place, rows[place], outcome)
        return [found[place] for place in range(len(rows))]


Order = dict[str, Any]


def _as_order(error: errors.SeedwiseError) -> Order:
    return {"error": [type(error).__name__, str(error)]}


def _raise_any(message: Any) -> None:
    if isinstance(message, dict) and "error" in message:
        kind, words = message["error"]
        raise getattr(errors, kind, errors.TrainingError)(words)


class Ranks:
    """Rank 0 gives orders, and each is answered by all. With `in_rounds`, an order has one point a rank."""

    def __init__(
        self, group: Transport, plan: Plan, evaluate: Evaluator, callback: Callback | None, in_rounds: bool
    ) -> None:
        self._group, self._plan, self._evaluate, self._callback = group, plan, evaluate, callback
        self._in_rounds = in_rounds
        group.timeout = math.inf  # An evaluation may take hours.

    def search(self, lead: Callable[[Evaluator, Callback], Result]) -> Result:
        """All ranks call this, and get the result of `lead`, or its error."""
        if self._group.rank > 0:
            return self._follow()
        try:
            result = lead(self._share_out, self._report)
        except errors.SeedwiseError as error:
            self._exchange(_as_order(error))
            raise
        self._exchange({"result": self._packed(result)})
        return result

    def _follow(self) -> Result:
        while True:
            order, _ = self._exchange(None)
            _raise_any(order)
            if "result" in order:
                return self._unpacked(order["result"])

    def _share_out(self, rows: np.ndarray) -> Outcomes:
        for span in spans(range(len(rows)), self._group.size if self._in_rounds else len(rows)):
            for answer in self._exchange({"rows": rows[span.start : span.stop].tolist()})[1]:
                yield from ((span[place], Outcome(*fields)) for place, fields in answer)

    def _report(self, result: Result) -> bool:
        return any(self._exchange({"report": self._packed(result)})[1])

    def _exchange(self, mine: Order | None) -> tuple[Order, list[Any]]:
        """The order, and every rank's answer."""
        group = self._group

        def attempt() -> tuple[Order, list[Any]]:
            if not (sent := group.broadcast(None if mine is None else json.dumps(mine).encode())):
                raise errors.TrainingError("rank 0 was lost, and it leads the search: start the job again")
            order = json.loads(sent)
            try:
                answer = json.dumps(self._answer(order)).encode() + b"\n"
            except errors.SeedwiseError as error:  # The others wait for this rank, so rank 0 raises it for all.
                answer = json.dumps(_as_order(error)).encode() + b"\n"
            sizes = np.frombuffer(group.gather(np.int64(len(answer)).tobytes(), np.full(group.size, 8)), np.int64)
            return order, [json.loads(line) for line in group.gather(answer, sizes).splitlines()]

        order, answers = group.retry(attempt)
        for answer in answers if mine is not None else ():
            _raise_any(answer)
        return order, answers

    def _answer(self, order: Order) -> Any:
        if "rows" in order:
            places = range(self._group.rank, len(order["rows"]), self._group.size)
            outcomes = self._evaluate(np.array(order["rows"])[places]) if places else ()
            return [(places[number], outcome) for number, outcome in outcomes]
        return (
            "report" in order and self._callback is not None and bool(self._callback(self._unpacked(order["report"])))
        )

    def _packed(self, result: Result) -> dict[str, Any]:
        return vars(result) | {"x": as_rows(self._plan.space.as_point(result.x)).tolist()}

    def _unpacked(self, fields: dict[str, Any]) -> Result:
        return Result(**fields | {"x": self._plan.points_of(np.array(fields["x"]))})
