"""Whether a folder's log is of the function that is given now. Logged points are evaluated again to find out."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import closing

import numpy as np
from scipy.special import stdtrit

from es.search.outcome import Evaluator, Outcome

Logged = list[tuple[np.ndarray, Outcome]]  # rows, and what they gave

_REPEATS = 8  # of a typical point, to measure the noise
_FALSE_ALARMS = 1e-4  # the chance that normal noise is taken for a change
_OF_A_VALUE, _OF_THE_RANGE = 1e-5, 1e-3  # Rounding is less than both shares. The second counts under a large offset.


def difference(logged: Logged, evaluate: Evaluator) -> str | None:
    """In words, how the function differs from `logged`, which are successes, from the best to the worst.

    It takes two evaluations if the function repeats its values, and else ten. Noise is judged at a typical point,
    since the best one was lucky.
    """
    rows = np.array([row for row, _ in logged])
    numbers = np.array([[outcome.value, *outcome.constraints] for _, outcome in logged])
    repeats = _typical(rows)
    typical = repeats[0]
    ranges = np.ptp(numbers, axis=0)
    rounding = np.minimum(_OF_A_VALUE * abs(numbers), np.where(ranges > 0, _OF_THE_RANGE * ranges, math.inf))
    fresh: dict[int, list[Outcome]] = {0: [], typical: []}

    def again(places: list[int]) -> None:
        with closing(evaluate(rows[places])) as outcomes:
            for number, outcome in outcomes:
                fresh[places[number]].append(outcome)

    def found(place: int) -> np.ndarray:
        given = [[one.value, *one.constraints] for one in fresh[place] if not one.has_failed]
        return np.reshape([one for one in given if len(one) == len(ranges)], (-1, len(ranges)))

    def is_repeated(place: int) -> np.ndarray:
        """For the value and each constraint."""
        return np.any(abs(found(place) - numbers[place]) <= rounding[place], axis=0)

    again(list(fresh))
    if (is_repeated(0) & is_repeated(typical)).all():
        return None
    again([0, *[typical] * (_REPEATS - 1)])
    is_noise = _is_noise(numbers[repeats], found(typical))
    for place in fresh:
        if not (is_repeated(place) | is_noise).all():
            return f"a point that gave {_in_words(logged[place][1])} now gives {_in_words(fresh[place][0])}"
    return None


def _typical(rows: np.ndarray) -> list[int]:
    """The places of the row that is logged most often. Of several such rows, the one nearest to the middle."""
    keys = [row.tobytes() for row in rows]
    counts = Counter(keys)
    chosen = max(range(len(keys)), key=lambda place: (counts[keys[place]], -abs(place - len(keys) // 2)))
    return [place for place, key in enumerate(keys) if key == keys[chosen]]


def _is_noise(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each column, whether it varies at one point, and Student's t-test finds no change in its mean."""
    if len(new) < 2:
        return np.zeros(old.shape[1], bool)
    freedom = len(old) + len(new) - 2
    variance = (len(old) * old.var(0) + len(new) * new.var(0)) / freedom
    error = np.sqrt(variance * (1 / len(old) + 1 / len(new)))
    varies = (np.ptp(old, axis=0) > 0) | (np.ptp(new, axis=0) > 0)
    return varies & (abs(old.mean(0) - new.mean(0)) <= stdtrit(freedom, 1 - _FALSE_ALARMS / 2) * error)


def _in_words(outcome: Outcome) -> str:
    if outcome.error is not None:
        return f"no value, as the program {outcome.error}"
    return f"{outcome.value:.10g}" + f" with the constraints {outcome.constraints}" * bool(outcome.constraints)
