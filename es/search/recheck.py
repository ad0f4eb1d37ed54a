"""Whether a folder's log is of the function that is given now. Logged points are evaluated again to find out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from contextlib import closing

import numpy as np
from scipy.special import stdtrit

from es.search.outcome import Evaluator, Outcome

Logged = list[tuple[np.ndarray, Outcome]]  # rows, and what they gave

_REPEATS = 8  # of a typical point, to measure the noise
_FALSE_ALARMS = 1e-4  # the chance that a test takes noise for a change
_SIGNS = math.ceil(1 - math.log2(_FALSE_ALARMS))
_OF_A_VALUE, _OF_THE_RANGE = 1e-5, 1e-3  # Rounding is less than both shares. The second counts under a large offset.


class Recheck:
    """`logged` are the successes, in their order. A point's *numbers* are its value and its constraints."""

    def __init__(self, logged: Logged, evaluate: Evaluator) -> None:
        self._logged, self._evaluate = logged, evaluate
        self._rows = np.array([row for row, _ in logged])
        self._numbers = np.array([[outcome.value, *outcome.constraints] for _, outcome in logged])
        self._fresh: dict[int, list[Outcome]] = defaultdict(list)  # by place in `logged`

    def difference(self, best: int, noisy: bool) -> str | None:
        """In words, how the function has changed. It takes two evaluations if the function repeats its values.

        Noise is not judged at the best point, which was lucky.
        """
        repeats = self._most_repeated(best)
        typical = repeats[0]
        self._again(sorted({best, typical}))
        if self._is_repeated(best).all() and self._is_repeated(typical).all():
            return None
        self._again([best, *[typical] * (_REPEATS - 1)])
        is_noise = _is_noise(self._numbers[repeats], self._found(typical), noisy)
        for place in (best, typical):
            if not (self._is_repeated(place) | is_noise).all():
                return self._in_words(place)
        return self._in_words(len(self._logged) - 1) if is_noise[0] and self._has_shifted() else None

    def _most_repeated(self, best: int) -> list[int]:
        """The places of the row that is logged most often. Of several, the nearest to the median value but the best."""
        keys = [row.tobytes() for row in self._rows]
        counts, ranks = Counter(keys), self._numbers[:, 0].argsort().argsort()
        from_median = abs(ranks - len(keys) // 2)
        chosen = min(range(len(keys)), key=lambda place: (-counts[keys[place]], place == best, from_median[place]))
        return [place for place, key in enumerate(keys) if key == keys[chosen]]

    def _again(self, places: list[int]) -> None:
        with closing(self._evaluate(self._rows[places])) as outcomes:
            for number, outcome in outcomes:
                self._fresh[places[number]].append(outcome)

    def _found(self, place: int) -> np.ndarray:
        """[fresh successes, numbers]"""
        width = self._numbers.shape[1]
        given = [[one.value, *one.constraints] for one in self._fresh[place] if not one.has_failed]
        return np.reshape([one for one in given if len(one) == width], (-1, width))

    def _is_repeated(self, place: int) -> np.ndarray:
        """For each number, whether a fresh evaluation gave it again, but for rounding."""
        logged, ranges = self._numbers[place], np.ptp(self._numbers, axis=0)
        rounding = np.minimum(_OF_A_VALUE * abs(logged), np.where(ranges > 0, _OF_THE_RANGE * ranges, math.inf))
        return np.any(abs(self._found(place) - logged) <= rounding, axis=0)

    def _has_shifted(self) -> bool:
        """A sign test, which holds for noise of any shape: whether the latest values have all moved the same way."""
        if len(self._logged) < _SIGNS:
            return False
        signs = set()
        for place in range(len(self._logged))[: -_SIGNS - 1 : -1]:
            self._again([place])
            signs.add(np.sign(self._fresh[place][-1].value - self._numbers[place, 0]))
            if signs not in ({1}, {-1}):
                return False
        return True

    def _in_words(self, place: int) -> str:
        return f"a point that gave {_told(self._logged[place][1])} now gives {_told(self._fresh[place][0])}"


def _is_noise(old: np.ndarray, new: np.ndarray, noisy: bool) -> np.ndarray:
    """For each number, whether it varies at one point, and Student's t-test finds no change in its mean."""
    if len(new) < 2:
        return np.zeros(old.shape[1], bool)
    freedom = len(old) + len(new) - 2
    variance = (len(old) * old.var(0) + len(new) * new.var(0)) / freedom
    error = np.sqrt(variance * (1 / len(old) + 1 / len(new)))
    varies = (np.ptp(old, axis=0) > 0) | (np.ptp(new, axis=0) > 0)
    varies[0] |= noisy  # Wins and losses may all be alike by chance.
    return varies & (abs(old.mean(0) - new.mean(0)) <= stdtrit(freedom, 1 - _FALSE_ALARMS / 2) * error)


def _told(outcome: Outcome) -> str:
    if outcome.error is not None:
        return f"no value, as the program {outcome.error}"
    return f"{outcome.value:.10g}" + f" with the constraints {outcome.constraints}" * bool(outcome.constraints)
