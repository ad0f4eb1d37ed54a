"""When a search starts again, and with what."""

from __future__ import annotations

from es.core.errors import check_choice
from es.core.noise.philox import Key, Stream

_MOST_DOUBLINGS = 9
_LARGEST_POPULATION = 2**14  # unless the first run's is larger


class Restarts:
    """The schedule of restarts. IPOP (Auger and Hansen 2005) doubles the population each time.

    BIPOP (Hansen 2009) spends as much again on small runs with a small sigma.
    """

    def __init__(self, kind: str | None, population: int, seed: int) -> None:
        self.count = 0
        self._bipop = kind is not None and check_choice("restarts", kind, ("ipop", "bipop")) == "bipop"
        self._first = self._large = population
        self._seed = seed
        self._small = False  # the regime of the run under way
        self._began = self._last_large_run = self._large_lead = 0  # in evaluations

    def is_overdue(self, evaluations: int) -> bool:
        """A small run may use half of what the last large one did."""
        return self._small and evaluations - self._began >= self._last_large_run / 2

    def next(self, evaluations: int) -> tuple[int, float, int]:
        """The next run's population, the factor on its sigma, and its seed, given the evaluations so far."""
        used, self._began = evaluations - self._began, evaluations
        if self._small:
            self._large_lead -= used
        elif self.count:  # the very first run belongs to neither regime
            self._large_lead += used
            self._last_large_run = used
        self.count += 1
        seed, *words = map(int, Key(self._seed, Stream.RESTARTS, self.count).words(0, 3))
        self._small = self._bipop and self._large_lead > 0
        if self._small:
            u, v = (word / 2**64 for word in words)
            population = int(self._first * (self._large / (2 * self._first)) ** (u * u))
            return max(self._first, population + population % 2), 10 ** (-2 * v), seed
        if 2 * self._large <= min(self._first << _MOST_DOUBLINGS, _LARGEST_POPULATION):
            self._large *= 2
        return self._large, 1.0, seed
