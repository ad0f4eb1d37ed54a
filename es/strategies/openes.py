"""OpenAI's evolution strategy (Salimans et al. 2017), with sign noise and an exact update."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from es.core.errors import InputError, NonFiniteError, check_choice, check_flag, check_integer
from es.core.mirrored import EXACT_LIMIT, MirroredPopulation
from es.core.noise.philox import Key, Stream
from es.strategies.base import check_pairs
from es.strategies.optimizers import OptimizerFactory
from es.strategies.shaping import SHAPINGS, to_integers, without_outliers
from es.strategies.stepping import SteppingStrategy

BASELINES = ("pairs", "leave-one-out")
_MAX_TERMS = 2**20  # population x rank; past it the integer weights of the exact update get too coarse


class OpenES(SteppingStrategy[MirroredPopulation]):
    """Estimates the gradient as `sum of shaped loss * direction / (population * sigma)`, and steps against it.

    Args:
        subject: a module, whose parameters with `requires_grad` are searched in place, or a start vector.
        population: members per generation.
        sigma: the standard deviation of every weight's perturbation, or "auto".
        lr: the learning rate: 3e-3 by default, or the rate that an optimizer factory gave. Or "auto".
        per_tensor: whether each tensor's noise and steps are in proportion to its size. By default only with "auto".
        noise: "lowrank" perturbs each matrix by outer products, so that all members share one matrix product.
            "dense" draws a sign for every weight, and is far slower.
        rank: the outer products in a low-rank perturbation.
        shaping: "ranks" (centred), "zscore", "raw", or "signs": only which member of each pair is better.
        baseline: what a member's loss is compared with: its mirror image's ("pairs"), or, with a direction for
            every member, the mean of the others ("leave-one-out").
        optimizer: "adam", "sgd", "muon", or a function from a list of tensors to a `torch.optim` optimizer.
        weight_decay: decoupled, as in AdamW.
        decay_to: "zero", or "start": the weights at the first step, of which a copy is then kept.
        masters: whether bfloat16 weights get a float32 copy, in which small steps add up. Without one, each step is
            rounded at random, from the seed, and is right on average.
        maximize: whether higher losses are better.
        seed: fixes all the noise, from 0 to 2^64 - 1.
    """

    def __init__(
        self,
        subject: Any,
        /,
        *,
        population: int = 256,
        sigma: float | str = 0.01,
        lr: float | str | None = None,
        per_tensor: bool | None = None,
        noise: str = "lowrank",
        rank: int = 1,
        shaping: str = "ranks",
        baseline: str = "pairs",
        optimizer: str | OptimizerFactory = "adam",
        weight_decay: float = 0.0,
        decay_to: str = "zero",
        masters: bool = True,
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(subject, seed=seed, maximize=maximize)
        self._rank = check_integer("rank", rank, 1, 64)
        self._size = check_integer("population", population, 2, _MAX_TERMS // self._rank)
        self._baseline = check_choice("baseline", baseline, BASELINES)
        if baseline == "pairs":
            check_pairs(self._size)
        self._noise = check_choice("noise", noise, ("lowrank", "dense"))
        if noise == "dense" and rank != 1:
            raise InputError(f'rank={rank} has no meaning for dense noise: drop it, or use noise="lowrank"')
        self._shaping = check_choice("shaping", shaping, SHAPINGS)
        if shaping == "signs" and baseline != "pairs":
            raise InputError('shaping="signs" compares the members of a pair, so it needs baseline="pairs"')
        self._has_masters = check_flag("masters", masters)
        self._begin_stepping(sigma, optimizer, lr, 3e-3, weight_decay, self._has_masters, per_tensor)
        self._optimizer.decays_to_start = check_choice("decay_to", decay_to, ("zero", "start")) == "start"
        if decay_to == "start" and not weight_decay:
            raise InputError('decay_to="start" does nothing without a weight_decay: give one')

    def _sample(self) -> MirroredPopulation:
        self._check_measured()
        rank = self._rank if self._noise == "lowrank" else None
        pairs = self._baseline == "pairs"
        return MirroredPopulation(
            self.space, self._size, self.seed, self.generation, self._sigma, rank, pairs, self.scales
        )

    def _update(self, population: MirroredPopulation, costs: np.ndarray) -> None:
        # Ranks would weigh all windows alike, and so bring back a bias from the truncation.
        shaping = "raw" if population.windows > 1 and self._shaping == "ranks" else self._shaping
        is_guarded = shaping == "raw" and self.guards_losses
        if is_guarded:
            costs = without_outliers(costs)
        halves = SHAPINGS[shaping](costs) / 2  # halved first, so that no difference overflows
        if self._baseline == "pairs":
            gaps = halves[0::2] - halves[1::2]
        else:
            halves = halves - halves.min()  # Equal losses must give exactly no direction.
            gaps = (halves - math.fsum(halves / len(halves))) * (2 * len(halves) / (len(halves) - 1))
        weights, unit = to_integers(gaps, EXACT_LIMIT // self._rank)
        scale = unit / (len(weights) * population.sigma)
        if is_guarded and scale * EXACT_LIMIT > self._optimizer.largest_gradient:
            raise NonFiniteError(
                f"the losses of generation {self.generation} differ by up to {np.abs(gaps).max():.3g}, which would "
                'overflow the update, so the weights were left as they were: scale the loss, or use shaping="ranks"'
            )
        key = Key(self.seed, Stream.UPDATES, self.generation)
        self._optimizer.step(
            population.combiner(weights, scale), skipped=self.space.ties, key=key, team=population.team
        )

    def bytes_to_share(self) -> int | None:
        return self._optimizer.sharing.size if self._optimizer.can_be_shared else None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "population": self._size,
            "noise": self._noise,
            "rank": self._rank,
            "shaping": self._shaping,
            "baseline": self._baseline,
            "decay_to": "start" if self._optimizer.decays_to_start else "zero",
            "masters": self._has_masters,
        }
