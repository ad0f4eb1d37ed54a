"""The compact genetic algorithm (Harik, Lobo and Goldberg 1999) on quantised weights, with racing.

Training a network this way is Paul Chiusano's proposal in "Learning without a gradient".
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from es.core.errors import InputError, check_integer, check_number
from es.core.noise import signs, splitmix
from es.core.noise.philox import Key, Stream
from es.core.population import FlatPopulation, philox_integers
from es.core.space.parameters import working_dtype
from es.strategies.base import MAX_POPULATION, Control, Strategy, check_pairs

_PATIENCE = 20  # in units of 1 / lr members: the population that is simulated


@dataclass(eq=False, repr=False)
class BitPopulation(FlatPopulation):
    """Quantised weights, each bit drawn with its own probability."""

    probabilities: torch.Tensor  # [weights, bits]
    limits: torch.Tensor  # [weights]
    is_quantised = True

    def __post_init__(self) -> None:
        self._draws = self.probabilities.shape[1]
        super().__post_init__()
        self._last: tuple[range, torch.Tensor] | None = None
        bars = (2 * self.probabilities - 1).double().mul_(2**31).sub_(0.5).ceil_()
        self._bars = bars.clamp_(max=2**31 - 1).int()  # A bit is set if its uniform int32 is under its bar.

    def bits(self, span: range) -> torch.Tensor:
        """bool [members, weights, bits]."""
        if self._last is None or self._last[0] != span:
            key, bars = Key(self.seed, Stream.BITS, self.generation), self._bars
            draw = philox_integers if self.is_from_philox else splitmix.integers
            self._last = span, draw(key, span, bars.numel(), bars.device).view(len(span), *bars.shape) < bars
        return self._last[1]

    def _block(self, span: range) -> torch.Tensor:
        return _decode(self.bits(span), self.limits)


def _decode(bits: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """From bits [..., weights, bits] to weights."""
    level = bits[..., 0].to(limits.dtype)
    for place in range(1, bits.shape[-1]):
        level.add_(bits[..., place], alpha=2**place)
    top = 2 ** bits.shape[-1] - 1
    return level.mul_(2).sub_(top).div_(top).mul_(limits)


class CompactGA(Strategy[BitPopulation]):
    """Keeps a probability for each bit of each weight, and nudges it toward the winner of each pair of members.

    A weight is one of 2^bits even levels from -limit to limit. The first members have the start as their expectation.
    After each update the module, or `mean`, holds the likeliest quantised weights.

    Args:
        subject: a module, whose parameters with `requires_grad` are searched in place, or a start vector.
        population: members per generation, in pairs.
        bits: for each weight. With 1, weights are -limit or limit.
        limit: the largest level. By default each tensor's largest magnitude at the start, or 1 if that is 0.
        lr: how far one win moves a probability: one over the size of the population that is simulated.
        confidence: under a `Trainer`, a pair is scored on more of the batch only until a t-test puts one ahead with
            this confidence. The loss must then give one value an example. None scores all on the whole batch.
        maximize: whether higher losses are better.
        seed: fixes all the noise, from 0 to 2^64 - 1.
    """

    _STATE = ("lr", "settled", "learnt")
    _CONTROLS = ("lr",)
    lr = Control(zero=True)

    def __init__(
        self,
        subject: Any,
        /,
        *,
        population: int = 64,
        bits: int = 1,
        limit: float | None = None,
        lr: float = 0.005,
        confidence: float | None = None,
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(subject, seed=seed, maximize=maximize)
        self._size = check_pairs(check_integer("population", population, 2, MAX_POPULATION))
        self._bits = check_integer("bits", bits, 1, 16)
        self._limit = None if limit is None else check_number("limit", limit)
        self._confidence = None if confidence is None else check_number("confidence", confidence)
        if self._confidence is not None:
            if not 0.5 < self._confidence < 1:
                raise InputError(f"confidence must lie between 0.5 and 1, not {confidence!r}")
            self.engine = "race"
        self.lr = lr
        # A probability stays this far from 0 and 1, so that a member differs from the likeliest in about one bit.
        self._margin = 1 / max(self.space.size * self._bits, 4)
        self._settled = 0  # updates since the likeliest weights last changed
        self._learnt: tuple[torch.Tensor, torch.Tensor] | None = None  # probabilities [n, bits] and limits [n]

    def _distribution(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Until the first update it follows the weights, which a Trainer may yet replace with those of rank 0."""
        if self._learnt is not None:
            return self._learnt
        start = self.space.flat()
        start = start.to(working_dtype(start.dtype))
        limits = torch.empty_like(start)
        for place in self.space.places:
            limits[place] = self._limit or float(start[place].abs().max()) or 1.0
        probabilities = ((start / limits + 1) / 2).clamp(self._margin, 1 - self._margin)
        return probabilities[:, None].repeat(1, self._bits), limits

    def _sample(self) -> BitPopulation:
        bits = self._distribution()
        return BitPopulation(self.space, self._size, self.seed, self.generation, *bits, confidence=self._confidence)

    def _update(self, population: BitPopulation, costs: np.ndarray) -> None:
        first, second = costs.reshape(-1, 2).T
        wins = (first < second).astype(np.int8) - (first > second)
        if not (wins.any() and self.lr):
            return
        probabilities, limits = self._distribution()
        votes = signs.upload(np.stack([wins, -wins], 1).flatten(), limits.device).to(limits.dtype)
        nudge = torch.zeros_like(probabilities)
        for block in population.blocks():
            nudge.view(-1).addmv_(population.bits(block).flatten(1).to(limits.dtype).T, votes[block.start : block.stop])
        nudged = nudge.mul_(self.lr).add_(probabilities).clamp_(self._margin, 1 - self._margin)
        self._settled = self._settled + 1 if torch.equal(nudged > 0.5, probabilities > 0.5) else 0
        self._learnt = nudged, limits
        self.space.assign_flat(_decode(nudged > 0.5, limits))

    def stop(self) -> dict[str, float]:
        """Converged: the probabilities lie at their margins, and no bit has changed sides for a long time."""
        if self._learnt is None or self._settled * self._size * self.lr < _PATIENCE:
            return {}
        doubt = float(torch.minimum(self._learnt[0], 1 - self._learnt[0]).mean())
        return {"converged": doubt} if doubt <= 1.5 * self._margin else {}

    def settings(self) -> dict[str, Any]:
        own = {"population": self._size, "bits": self._bits, "limit": self._limit, "confidence": self._confidence}
        return super().settings() | own
