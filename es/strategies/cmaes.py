"""CMA-ES with the active update, and the weights and learning rates that its relatives share.

Equation numbers are those of Hansen 2016, "The CMA Evolution Strategy: A Tutorial" (arXiv:1604.00772). Integers have
the margin of Hamano et al. 2022 (arXiv:2205.13482), which keeps them from freezing. Choices are the categorical half of
CatCMA (Hamano et al. 2024, arXiv:2405.09962).
"""

from __future__ import annotations

import itertools
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any, ClassVar

import numpy as np
import torch

from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.core.population import GaussianPopulation, Transform, as_rows
from es.core.space.domains import MixedSpace
from es.core.space.variables import Variables
from es.strategies.gaussian import GaussianStrategy, lean, tensor
from es.strategies.shaping import by_rank

DEFAULT_SIGMA = 0.25
MAX_DIMENSION = 10_000
_MAX_CONDITION = 1e14
_UNLIKE_UNITS = 1e10  # the ratio of two coordinates' variances
_CHECK_EVERY = 8  # roots, between which the condition cannot grow from `_UNLIKE_UNITS` to the limit of float64
_UNCHANGED = 0.73  # At most this share of members has the likeliest option of every choice.
_TO_THE_PRESENT = 1 / 3  # how far the origin of a late point's step is moved. Simulated workers chose it.
_SIGNAL_TO_NOISE = 1.5
_FAVOUR = 0.3  # the probability that a start value gets, on top of its even share of the rest


def effective_size(weights: np.ndarray) -> float:
    """The variance-effective selection mass, mu_eff (8)."""
    return float(weights.sum() ** 2 / (weights @ weights))


class Recombination:
    """The defaults of table 1, for dimension `n`. `speed_up` multiplies the covariance's learning rates.

    Two constants follow pycma instead of the 2016 text: the 3 in c_sigma (there 5), and the 1/4 in c_mu, which keeps
    it positive for the smallest populations.
    """

    def __init__(self, n: int, population: int, speed_up: float = 1.0) -> None:
        raw = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))  # (49)
        good, bad = raw.clip(min=0), raw.clip(max=0)
        self.n, mu_eff = n, effective_size(good)
        self.c_sigma = (mu_eff + 2) / (n + mu_eff + 3)  # (55)
        self.d_sigma = 1 + 2 * max(0.0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + self.c_sigma
        self.c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)  # (56)
        self.c_1 = speed_up * min(2, population / 3) / ((n + 1.3) ** 2 + mu_eff)  # (57)
        self.c_mu = min(1 - self.c_1, speed_up * 2 * (0.25 + mu_eff + 1 / mu_eff - 2) / ((n + 2) ** 2 + mu_eff))  # (58)
        negative_sum = min(
            1 + self.c_1 / self.c_mu,  # (50)
            1 + 2 * effective_size(bad) / (mu_eff + 2),  # (51)
            (1 - self.c_1 - self.c_mu) / (n * self.c_mu),  # (52)
        )
        self._by_place = np.stack([good / good.sum(), negative_sum * bad / -bad.sum()])  # (53)
        self._expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))

    def weights(self, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Each member's positive and negative weight, and mu_eff, which ties raise."""
        positive, negative = by_rank(self._by_place, costs)
        return positive, negative, 1 / float(positive @ positive)

    def step_size(self, path: Any, updates: int) -> tuple[float, bool]:
        """The factor on sigma (44), and h_sigma: whether the covariance's path may advance."""
        norm = math.sqrt(path @ path)
        unbiased = norm / math.sqrt(1 - (1 - self.c_sigma) ** (2 * updates))
        factor = math.exp(min(1.0, self.c_sigma / self.d_sigma * (norm / self._expected_norm - 1)))
        return factor, unbiased < (1.4 + 2 / (self.n + 1)) * self._expected_norm

    def decay(self, h_sigma: bool, weight_sum: float) -> float:
        """What remains of the old covariance in (47)."""
        return 1 + self.c_1 * (not h_sigma) * self.c_c * (2 - self.c_c) - self.c_1 - self.c_mu * weight_sum


def cumulate(path: Any, rate: float, mu_eff: float, step: Any) -> Any:
    """An evolution path's next value (43, 45). With mu_eff 0 it only fades."""
    return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mu_eff) * step


class CMAES(GaussianStrategy):
    """Learns a full covariance matrix: the choice for hard problems in up to some hundreds of dimensions.

    Members are drawn with a root of C, so that `C^(-1/2) y` is simply z. In few dimensions it is the symmetric root.
    In more it is the Cholesky factor, which searches as well and costs far less (Krause et al. 2016). Unlike the
    eigenvectors, whose signs and order depend on the library and its threads, both are unique, so replicas can differ
    by rounding only. The arguments are those of `GaussianStrategy`, and the subject may also be a dict of `Float`,
    `Int` and `Choice`.
    """

    _ALWAYS_DOUBLE = True
    _STATE: ClassVar[tuple[str, ...]] = ("covariance", "root", "condition", "sigma_path", "covariance_path", "updates")

    @wraps(GaussianStrategy.__init__, assigned=())  # type: ignore[misc]  # The class shows that signature.
    def __new__(cls, subject: Any = None, /, *arguments: Any, **options: Any) -> CMAES:
        if cls is CMAES and isinstance(subject, Mapping):
            return super().__new__(MixedCMAES)
        return super().__new__(cls)

    def _begin(self) -> None:
        n = self._n
        if n > MAX_DIMENSION:
            raise InputError(
                f"CMAES on {n:,} parameters needs matrices of {8 * n * n / 1e9:,.1f} GB each, and its limit is "
                f"{MAX_DIMENSION:,} parameters: use LMMAES or SepCMAES, whose memory is linear, or OpenES"
            )
        self.resize(self._size)
        self._covariance = torch.eye(n, dtype=torch.float64, device=self.space.device)
        self._root, self._condition = self._covariance.clone(), 1.0
        self._sigma_path = self._covariance_path = torch.zeros_like(self._centre)
        self._updates = 0
        self._origins: dict[bytes, tuple[torch.Tensor, torch.Tensor]] = {}  # the mean and the step, by drawn row

    def resize(self, population: int) -> None:
        """Go on with another number of members. Call it between generations."""
        self._size = population
        self._rates = rates = Recombination(self._n, population)
        # C moves by about n (c_1 + c_mu) a generation, so it is decomposed only when that has added up to a half.
        self._lag = max(1, int(0.5 / (self._n * (rates.c_1 + rates.c_mu))))

    @property
    def _xp(self) -> Any:
        """The library of `lean` arrays."""
        return np if self._centre.is_cpu else torch

    def _shape(self) -> Transform:
        root = lean(self._root)
        return lambda z: tensor(lean(z) @ root)  # (39)

    def _unshape(self, y: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve(self._root, y, left=False)

    def _shape_deviations(self) -> Any:
        return abs(lean(self._covariance).diagonal()) ** 0.5

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        rates, xp = self._rates, self._xp
        positive, negative, mu_eff = rates.weights(costs)
        if (
            population.given is not None and not population.is_late
        ):  # That a point from elsewhere is bad says nothing about the shape.
            negative = np.where(np.arange(len(costs)) < population.given_count, 0.0, negative)
        decay_sum = 1 + float(negative.sum())
        if xp is torch:
            positive, negative = self._tensor(positive), self._tensor(negative)  # type: ignore[assignment]
        blocks = [(lean(population.normals(block)), lean(population.shaped(block))) for block in population.blocks()]
        z, y = blocks[0] if len(blocks) == 1 else map(xp.concatenate, zip(*blocks, strict=True))
        step = positive @ y  # (41)
        self._centre = tensor(lean(self._centre) + self._sigma * lean(self._scale) * step)  # (42)

        self._updates += 1
        sigma_path = cumulate(lean(self._sigma_path), rates.c_sigma, mu_eff, positive @ z)  # (43)
        factor, h_sigma = rates.step_size(sigma_path, self._updates)
        self._sigma *= factor  # (44)

        path = cumulate(lean(self._covariance_path), rates.c_c, mu_eff * h_sigma, step)  # (45)
        self._sigma_path, self._covariance_path = tensor(sigma_path), tensor(path)
        weights = rates.c_mu * (positive + negative * self._n / ((z * z).sum(1) + 1e-300))  # (46)
        # (47), with the rank-one term as one more row. No population reads C, so it may change in place.
        rows, weighted = xp.concatenate([y, path[None]]), xp.concatenate([y * weights[:, None], rates.c_1 * path[None]])
        covariance = lean(self._covariance)
        covariance *= rates.decay(h_sigma, decay_sum)
        covariance += weighted.T @ rows
        if self._updates % self._lag == 0:
            self._renew_root(not population.is_from_philox)  # Such a journal's steps all had the symmetric root.

    def _renew_root(self, may_be_triangular: bool) -> None:
        """Where C changes slowly and is far from singular, its eigenvalues need only be checked now and then."""
        may_be_triangular &= self._lag > 1
        if not may_be_triangular or self._condition > _UNLIKE_UNITS or self._updates % (_CHECK_EVERY * self._lag) == 0:
            self._decompose()
        if may_be_triangular and self._condition <= _UNLIKE_UNITS:
            self._root = tensor(self._xp.linalg.cholesky(lean(self._covariance))).T.contiguous()

    def _take_out_units(self) -> None:
        """Move C's diagonal into the scales, so that coordinates with unlike units do not use up its condition."""
        deviations = self._covariance.diagonal().sqrt()
        self._covariance = self._covariance / deviations / deviations[:, None]
        self._covariance_path = self._covariance_path / deviations
        self._set_deviations(self._sigma * self._scale * deviations)

    def _decompose(self) -> None:
        if self._condition > _UNLIKE_UNITS and self.space.module is None:
            variances = lean(self._covariance).diagonal()
            if variances.max() > _UNLIKE_UNITS * variances.min() > 0:
                self._take_out_units()
        values, vectors = self._xp.linalg.eigh(lean(self._covariance))
        smallest, largest = float(values[0]), float(values[-1])
        self._condition = largest / smallest if smallest > 0 else math.inf
        if self._condition > 10 * _MAX_CONDITION or not 1e-20 < largest < 1e20:
            # For a search that runs on past stop(): keep C positive, and move its scale into sigma.
            values = (values / largest).clip(min=0.1 / _MAX_CONDITION)
            self._covariance = tensor((vectors * values) @ vectors.T)
            self._covariance_path = self._covariance_path / math.sqrt(largest)
            self._sigma *= math.sqrt(largest)
        self._root = tensor((vectors * values**0.5) @ vectors.T)

    def draw(self) -> Iterator[np.ndarray]:
        """Ever more members of this generation, as rows, for `tell_late`. For a search on a CPU."""
        yield from self._take_waiting()
        for turn in itertools.count():
            seed, self.seed = self.seed, int(Key(self.seed, Stream.TRIALS, self.generation, turn).words(0, 1)[0])
            population, self.seed = self._sample(), seed
            steps = torch.cat([population.shaped(block) for block in population.blocks()]) * self._sigma * self._scale
            for row, step in zip(as_rows(population.members(0, range(self._size))), steps, strict=True):
                self._origins[row.tobytes()] = self._centre, step
                yield row

    def tell_late(self, rows: np.ndarray, losses: np.ndarray) -> None:
        """Tell as many rows as a population has, which may have been drawn in earlier generations.

        The new mean is that of the best points. But the paths and C learn from each one's step, taken mostly from the
        mean that it was drawn at: from the present mean, all late points would seem to lead back.
        """
        population, points = self.ask(), torch.from_numpy(rows).to(self.space.tensors[0])
        centres, steps = self._centre.repeat(len(rows), 1), self._steps_to(points)
        for place, row in enumerate(rows):
            if origin := self._origins.pop(row.tobytes(), None):
                centres[place], steps[place] = origin
        behind = centres - self._centre
        population.given = points, self._unshape((steps + _TO_THE_PRESENT * behind) / (self._sigma * self._scale))
        population.is_late = True
        costs = np.where(np.isfinite(losses), -losses if self.maximize else losses, np.inf)
        if costs.min() < costs.max():
            self._centre = self._centre + (1 - _TO_THE_PRESENT) * tensor(self._rates.weights(costs)[0]) @ behind
        self.tell(population, losses)

    def _steps_to(self, points: torch.Tensor) -> torch.Tensor:
        return self._normals_of(points) @ self._root * self._sigma * self._scale

    def stop(self) -> dict[str, float]:
        return super().stop() | ({"condition": self._condition} if self._condition > _MAX_CONDITION else {})


class MixedCMAES(CMAES):
    """What `CMAES` gives for a dict of variables: it has a margin for integers, and is CatCMA for choices.

    `sigma` is a share of each variable's range.
    """

    _STATE = ("categories",)

    def __init__(self, subject: Mapping[str, Any], /, *, sigma: Any = None, **options: Any) -> None:
        self.variables = variables = Variables(subject)
        self._categories = Categories(variables.counts, variables.favoured) if variables.counts else None
        super().__init__(MixedSpace(variables), sigma=DEFAULT_SIGMA if sigma is None else sigma, **options)
        self._keep_margin()

    def _default_population(self) -> int:
        return 4 + int(3 * math.log(max(len(self.variables.numeric) + len(self.variables.choices), 2)))

    def _sample(self) -> GaussianPopulation:
        population = super()._sample()
        if self._categories is not None:
            key, columns = Key(self.seed, Stream.CHOICES, self.generation), self.variables.choices
            uniforms = key.words(0, self._size * len(columns)).reshape(self._size, -1) / 2.0**64
            population.choices = torch.from_numpy(columns), torch.tensor(self._categories.draw(uniforms))
        return population

    def _update(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        super()._update(population, costs)
        if self._categories is not None and costs.min() < costs.max():
            drawn = population.members(0, range(len(population))).numpy()[:, self.variables.choices]
            self._categories.update(drawn.astype(int), self._rates.weights(costs)[0])
        self._keep_margin()
        mean = self._box.to_points(self._centre)
        if self._categories is not None:
            mean.numpy()[self.variables.choices] = self._categories.likeliest()
        self.space.assign_flat(mean)

    def _keep_margin(self) -> None:
        if self.variables.is_integer.any():
            margin = min(1 / (self._n * self._size), 0.2)
            deviations = self.coordinate_deviations()
            centre, widened = with_margin(self.variables, self._centre.numpy(), deviations, margin)
            self._centre, self._scale = torch.from_numpy(centre), self._scale * torch.from_numpy(widened / deviations)

    def settings(self) -> dict[str, Any]:
        tables = {name: table | {"start": None} for name, table in self.variables.describe().items()}
        return super().settings() | {"checksum of the variables": zlib.crc32(json.dumps(tables).encode())}


def with_margin(
    variables: Variables, centre: np.ndarray, deviations: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """A centre and deviations, on the unit scale, at which each integer changes with a probability of `margin` or more.

    Between the ends, half of that goes to each side.
    """
    from scipy.special import ndtr, ndtri  # It takes a while, and most searches have no integers.

    nearest = variables.from_unit(centre)
    half = variables.is_integer / 2
    below, above = variables.to_unit(nearest - half), variables.to_unit(nearest + half)
    is_lowest, is_highest = nearest == variables.low, nearest == variables.high

    # At an end, the centre comes closer to the one threshold, but no closer than the middle of its integer.
    threshold, reach = np.where(is_lowest, above, below), -ndtri(margin)
    at_end = np.maximum(deviations, (above - below) / 2 / reach)
    centre_at_end = threshold + (centre - threshold).clip(-reach * at_end, reach * at_end)

    down, up = ndtr((below - centre) / deviations), ndtr((centre - above) / deviations)
    is_short = np.minimum(down, up) < margin / 2
    shares = np.stack([down, up, 1 - down - up]).clip(min=margin / 2) - margin / 2
    down, up, _ = margin / 2 + shares * (1 - 3 * margin / 2) / shares.sum(0)
    within = (above - below) / (-ndtri(down) - ndtri(up))
    centre_within = below - ndtri(down) * within

    is_at_end = variables.is_integer & (is_lowest | is_highest)
    cases = [is_at_end, variables.is_integer & is_short]
    return np.select(cases, [centre_at_end, centre_within], centre), np.select(cases, [at_end, within], deviations)


class Categories:
    """Independent choices. Their probabilities lie end to end in one array.

    They follow the natural gradient, by a step whose length adapts as in ASNG (Akimoto et al. 2019).
    """

    def __init__(self, counts: list[int], favoured: list[int | None]) -> None:
        self._counts = np.array(counts)
        self._firsts = self._counts.cumsum() - self._counts
        self._floors = self._spread((1 - _UNCHANGED ** (1 / len(counts))) / (self._counts - 1))
        self._probabilities = self._spread(1 / self._counts)
        for first, count, place in zip(self._firsts, counts, favoured, strict=True):
            if place is not None:
                self._probabilities[first : first + count] *= 1 - _FAVOUR
                self._probabilities[first + place] += _FAVOUR
        self._path = np.zeros_like(self._probabilities)
        self._step, self._path_by_chance = 1.0, 0.0

    def _spread(self, one_a_choice: np.ndarray) -> np.ndarray:
        return one_a_choice.repeat(self._counts)

    def _each(self) -> list[np.ndarray]:
        return np.split(self._probabilities, self._firsts[1:])

    def likeliest(self) -> list[int]:
        return [int(probabilities.argmax()) for probabilities in self._each()]

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """[members, choices], from as many numbers between 0 and 1."""
        columns = zip(self._each(), uniforms.T, strict=True)
        return np.stack([probabilities[:-1].cumsum().searchsorted(column) for probabilities, column in columns], 1)

    def update(self, drawn: np.ndarray, weights: np.ndarray) -> None:
        old = self._probabilities
        chosen = np.bincount((drawn + self._firsts).ravel(), weights.repeat(drawn.shape[1]), len(old))
        whitened = (chosen - old) / np.sqrt(old)  # Its length is that of the gradient in the Fisher metric.
        length = math.sqrt(whitened @ whitened)
        if length < 1e-12:
            return
        moved = old + min(self._step / length, 1.0) * (chosen - old)
        above = (moved - self._floors).clip(min=0)
        room = 1 - np.add.reduceat(self._floors, self._firsts)
        self._probabilities = self._floors + above * self._spread(room / np.add.reduceat(above, self._firsts))

        rate = self._step / math.sqrt((self._counts - 1).sum())
        self._path = (1 - rate) * self._path + math.sqrt(rate * (2 - rate)) * whitened / length
        self._path_by_chance = (1 - rate) ** 2 * self._path_by_chance + rate * (2 - rate)
        signal = float(self._path @ self._path) / _SIGNAL_TO_NOISE
        self._step = min(self._step * math.exp(rate * (signal - self._path_by_chance)), 1.0)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"probabilities": torch.from_numpy(self._probabilities), "path": torch.from_numpy(self._path)}
        return arrays | {"step": self._step, "path_by_chance": self._path_by_chance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._probabilities, self._path = state["probabilities"].numpy().copy(), state["path"].numpy().copy()
        self._step, self._path_by_chance = state["step"], state["path_by_chance"]
