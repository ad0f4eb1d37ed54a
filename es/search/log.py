"""The evaluation log: what a search has evaluated, what it may still evaluate, and its best point."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import numpy as np

from es.core.errors import InputError, NonFiniteError
from es.core.front import Front, violations
from es.core.population import as_rows, spans
from es.core.protocols import Share, Work
from es.distributed.transport import Audit, Checks, Transport
from es.search.folder import Evaluate, Line, Outcome, Outcomes, SearchFolder
from es.search.plan import Points, SearchPlan
from es.search.pools import Pool

_MOST_REPEATS = 20_000  # known points in a row, after which a space counts as exhausted
_TIMED = 8, 256  # the fewest evaluations that can show run times to vary, and the most that a worker remembers
_SPREAD, _NOTICEABLE = 3, 0.025  # the factor, and the seconds, by which long ones must then exceed short ones
T = TypeVar("T")


class EvaluationLog:
    """Has points evaluated by the workers, within the budget. Every worker has one, and all hold the same.

    The *measures* of a point are its costs, which are lower where it is better, and then its constraints. They are all
    infinite if the point failed, or lay beyond the budget.
    """

    def __init__(self, plan: SearchPlan, evaluate: Evaluate, transport: Transport) -> None:
        self.budget = plan.budget - plan.reserved
        self.count = self.failures = self.repeats = 0
        self.best: tuple[float, float, np.ndarray] | None = None  # its violation, its cost and its row
        self.folder: SearchFolder | None = None  # on rank 0, if the plan has one
        self.resumed: list[Line] = []  # what the folder held when it was opened
        # Logged evaluations that are later than the checkpoint, by point. They wait until the search asks for them.
        self.pending: dict[bytes, list[Line]] = {}
        self._plan, self.transport = plan, transport
        self.front = Front(plan.objectives)  # kept only if there are several
        self._evaluate_here = (
            evaluate if plan.asynchronous is False or plan.workers == 1 else partial(self._timed, evaluate)
        )
        self._evaluate = self._evaluate_here if transport.size == 1 else self._evaluate_together
        self._seconds = deque[float](maxlen=_TIMED[1])  # of this worker's evaluations
        self._cold = plan.workers // transport.size  # evaluations whose time includes starting up
        self._looks = 0  # at the run times
        self._disowned: set[bytes] = set()
        remembers = not plan.noisy and (plan.variables is not None or plan.method == "lq")
        self._known: dict[bytes, np.ndarray] | None = {} if remembers else None
        self._combinations = math.inf if plan.variables is None else plan.variables.combinations()
        self._first: Outcome | None = None
        self._width = plan.objectives  # of the measures
        self._skipped = 0  # indices that a killed search had begun, and that were never evaluated

    def resume(self, lines: list[Line], spent: int) -> None:
        """Go on from a folder's evaluations, of which the search's state reflects the first `spent`."""
        self.resumed = lines
        self._enter_lines(lines[:spent])
        self._wait_for(lines[spent:])

    def _wait_for(self, lines: list[Line]) -> None:
        for line in lines:
            self.pending.setdefault(self._plan.row_of(line["x"]).tobytes(), []).append(line)

    def spend_pending(self) -> None:
        """Count the logged evaluations that the search has not asked for again, as happens on other hardware."""
        self._enter_lines([line for lines in self.pending.values() for line in lines])
        self.pending.clear()

    def _enter_lines(self, lines: list[Line]) -> tuple[Any, Any]:
        """Returns their rows and their measures."""
        if not (lines := sorted(lines, key=lambda line: line["index"])):
            return (), ()
        rows = np.array([self._plan.row_of(line["x"]) for line in lines])
        measures = self._enter(rows, enumerate(map(Outcome.of_line, lines)))
        if self._known is not None:
            self._known.update(zip((row.tobytes() for row in rows), measures, strict=True))
        self._skipped = max(self._skipped, lines[-1]["index"] + 1 - self.count)
        return rows, measures

    @property
    def is_exhausted(self) -> bool:
        return self._known is not None and (len(self._known) == self._combinations or self.repeats > _MOST_REPEATS)

    def all_failed(self) -> NonFiniteError:
        """The error for a search that has no best point."""
        which = "the first evaluation" if self.count == 1 else f"all of the first {self.count} evaluations"
        if self._first is None or self._first.error is None:
            return NonFiniteError(f"{which} gave NaN or infinity: check the function, and the start")
        wrote = f", and wrote:\n{self._first.stderr}" if self._first.stderr else ""
        return NonFiniteError(f"{which} failed. The first {self._first.error}{wrote}")

    def agreed(self, value: T) -> T:
        """Rank 0's array or plain value. Unlike hardware rounds differently, and workers must still decide alike."""
        if self.transport.size == 1:
            return value
        if isinstance(value, np.ndarray):
            return np.array(self.agreed(value.tolist()))  # type: ignore[return-value]
        return self.transport.value_from_first(lambda: value)

    def measure(self, points: Points) -> np.ndarray:
        """[points, 1 + constraints]. A search of variables, or with a surrogate, evaluates no point twice."""
        if isinstance(points, np.ndarray):
            points = self.agreed(points)
        if self._known is None:
            return self._enter(points, self._outcomes(points))
        keys = [row.tobytes() for row in points]
        new = {key: row for key, row in zip(keys, points, strict=True) if key not in self._known}
        self.repeats = 0 if new else self.repeats + len(points)
        if new:
            rows = points if len(new) == len(points) else np.array(list(new.values()))
            measures = self._enter(rows, self._outcomes(rows))
            self._known.update(zip(new, measures, strict=True))
            if len(new) == len(points):
                return measures
        return self.stacked([self._known[key] for key in keys])

    def times_vary(self) -> bool:
        """Whether long evaluations keep workers waiting. All must call, and they compare times ever more rarely."""
        self._looks += 1
        if (generations := self._looks - 1) == 0 or (generations > 4 and generations.bit_count() > 1):
            return False
        seconds = np.concatenate(self.transport.gather_values(list(self._seconds)))
        short, long = np.quantile(seconds, [0.2, 0.9]) if len(seconds) >= _TIMED[0] else (0, 0)
        return bool(long > max(_SPREAD * short, short + _NOTICEABLE))

    def _timed(self, evaluate: Evaluate, points: Points, places: range) -> Outcomes:
        cold, self._cold = places[: self._cold], max(0, self._cold - len(places))
        with closing(evaluate(points, places)) as outcomes:
            for place, outcome in outcomes:
                if place not in cold:
                    self._seconds.append(outcome.seconds)
                yield place, outcome

    def collect(self, pool: Pool, draws: Iterator[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        """The next `count` points to end, and their measures, while each free worker gets one of the `draws`.

        There are fewer once nothing is left to evaluate. Pending lines come first, as they have ended already.
        """
        ended: list[tuple[np.ndarray, np.ndarray]] = []
        lines = sorted((line for lines in self.pending.values() for line in lines), key=lambda line: line["index"])
        if lines:
            self.pending.clear()
            self._wait_for(lines[count:])
            ended += zip(*self._enter_lines(lines[:count]), strict=True)
        while len(ended) < count:
            may_start = len(pool.running) < min(pool.size, self.budget - self.count) and not self.is_exhausted
            row = next(draws, None) if may_start else None
            if row is not None and self._known is not None and (key := row.tobytes()) in self._known:
                self.repeats += 1
                ended.append((row, self._known[key]))
            elif row is not None and not any(np.array_equal(row, other) for other in pool.running.values()):
                self.repeats = 0
                pool.start(row)
            elif pool.running:
                if self.folder is not None:
                    self.folder.sync()
                ended += self._take_in(*pool.collect())
            else:
                break
        return np.array([row for row, _ in ended]), self.stacked([measures for _, measures in ended])

    def _take_in(self, row: np.ndarray, outcome: Outcome) -> list[tuple[np.ndarray, np.ndarray]]:
        if self.folder is not None:
            self.folder.record_evaluation(self.count + self._skipped, row, outcome)
        measures, key = self._enter(row[None], [(0, outcome)])[0], row.tobytes()
        if self._known is not None:
            self._known[key] = measures
        return [] if key in self._disowned else [(row, measures)]

    def disown(self, pool: Pool) -> None:
        """The points under way will count, but not be handed on: they would draw a new run to where the last ended."""
        self._disowned = {row.tobytes() for row in pool.running.values()}

    def stacked(self, measures: list[np.ndarray]) -> np.ndarray:
        """Those of single points. One that failed before any had succeeded may have too few."""
        return np.array([one if len(one) == self._width else np.full(self._width, math.inf) for one in measures])

    def _enter(self, points: Points, outcomes: Iterable[tuple[int, Outcome]]) -> np.ndarray:
        """Count these outcomes of some of the points, and return the measures of all."""
        found = list(outcomes)
        self._first = self._first or found[0][1]
        if self.best is None:  # A point that fails may give a single NaN for all its constraints.
            self._width = max([self._width, *(outcome.numbers.shape[1] for _, outcome in found)])
        width, objectives = self._width, self._plan.objectives
        measures, count = np.full((len(points), width), math.inf), 0
        for start, (numbers, _, _, _) in found:
            count += len(numbers)
            if numbers.shape[1] == width:
                measures[start : start + len(numbers)] = numbers
            elif np.isfinite(numbers).all():
                counts = f"{width - objectives} at one point and {numbers.shape[1] - objectives} at another"
                raise InputError(f"constraints must always return as many numbers, but gave {counts}")
        if self._plan.maximize:
            measures[:, :objectives] *= self._plan.signs
        successes, is_finite = len(points), np.isfinite(measures)
        if np.count_nonzero(is_finite) < is_finite.size:
            measures[~is_finite.all(1)] = math.inf
            successes = int(is_finite.all(1).sum())
        self.count += count
        self.failures += count - successes
        if successes:
            self._keep_best(points, measures)
        return measures

    def _keep_best(self, points: Points, measures: np.ndarray) -> None:
        costs, objectives = measures[:, 0], self._plan.objectives
        if objectives > 1:
            self.front.add(np.asarray(points), measures)
        if self._plan.is_constrained:
            place = int(np.lexsort([costs, broken := violations(measures, objectives)])[0])
            standing = float(broken[place]), float(costs[place])
        else:
            standing = 0.0, float(costs[place := int(costs.argmin())])
        if self.best is None or standing < self.best[:2]:
            if isinstance(points, np.ndarray):
                self.best = *standing, points[place].copy()
            else:
                self.best = *standing, as_rows(points.members(0, range(place, place + 1)))[0]

    def _outcomes(self, points: Any) -> Iterable[tuple[int, Outcome]]:
        """Of the points within the budget. In a folder, each is logged as it ends, unless the log already has it."""
        places = range(min(len(points), self.budget - self.count))
        if self._plan.out is None:
            return self._evaluate(points, places)
        found = {}
        for place in places if self.pending else ():
            if lines := self.pending.get(key := points[place].tobytes()):
                found[place] = Outcome.of_line(lines.pop(0))
                if not lines:
                    del self.pending[key]
        if missing := [place for place in places if place not in found]:
            self.spend_pending()
            missing = missing[: max(0, self.budget - self.count - len(found))]
        with closing(self._evaluate(points[missing], range(len(missing)))) as outcomes:
            for number, outcome in outcomes if missing else ():
                found[place := missing[number]] = outcome
                if self.folder is not None:
                    self.folder.record_evaluation(self.count + self._skipped + place, points[place], outcome)
                    self.folder.sync()
        return sorted(found.items())

    def _evaluate_together(self, points: Points, places: range) -> Outcomes:
        """Share the points among the workers. With a folder they take a job each at a time, so a kill loses little."""
        transport, jobs = self.transport, spans(places, self._plan.points_a_call(len(points)))
        while jobs:
            count = len(jobs) if self._plan.out is None else transport.size
            yield from transport.retry(partial(self._exchange, points, jobs[:count]))
            del jobs[:count]

    def _exchange(self, points: Points, jobs: list[range]) -> list[tuple[int, Outcome]]:
        """Of a population, only the values travel. Other outcomes have no fixed length, and follow as JSON."""
        transport, are_members = self.transport, not isinstance(points, np.ndarray)
        answers: list[Any] = []  # this worker's outcomes, or the words of an error that all must raise together

        def run(mine: range) -> Share:
            outcomes = self._evaluate_here(points, range(jobs[mine[0]].start, jobs[mine[-1]].stop)) if mine else ()
            if are_members:
                return Share(np.concatenate([[], *(outcome.numbers[:, 0] for _, outcome in outcomes)]))
            try:
                answers.extend([start, numbers.tolist(), *rest] for start, (numbers, *rest) in outcomes)
            except InputError as error:
                answers.append(str(error))
            return Share(np.zeros(0))

        edges = np.cumsum([0, *(len(job) if are_members else 0 for job in jobs)])
        values = transport.run(Work(run, edges, np.ones(len(jobs)), None), Checks(), Audit()).numbers
        if are_members:
            return [(jobs[0].start, Outcome(values[:, None], 0.0))]
        answers = [answer for theirs in transport.gather_values(answers) for answer in theirs]
        if errors := [answer for answer in answers if isinstance(answer, str)]:
            raise InputError(errors[0])
        return [(start, Outcome(np.array(numbers), *rest)) for start, numbers, *rest in answers]
