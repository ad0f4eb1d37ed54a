"""Whether a folder's log is of the function that is given now. Logged points are evaluated again to find out."""

from __future__ import annotations

import math
from contextlib import closing

import numpy as np

from es.search.outcome import Evaluator, Outcome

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
