"""Under mpirun, rank 0 searches and keeps the folder, and all ranks evaluate what it asks for."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from es.core import errors
from es.core.population import spans
from es.core.protocols import Transport
from es.search.outcome import Evaluator, Outcome, Outcomes
from es.search.plan import Callback, Plan, Result, as_rows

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
