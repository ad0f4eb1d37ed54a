"""Populations of quantised weights, each bit drawn with its own probability."""

from __future__ import annotations

from collections.abc import Callable

import torch

from es.core.noise.gaussian import centred_uniforms
from es.core.noise.philox import Key, Stream
from es.core.population import FlatPopulation, Race
from es.core.space.parameters import Space


class BitPopulation(FlatPopulation):
    """`probabilities` are [weights, bits], and `decode` maps bits [..., weights, bits] to weights."""

    is_quantised = True

    def __init__(
        self,
        space: Space,
        size: int,
        seed: int,
        generation: int,
        probabilities: torch.Tensor,
        decode: Callable[[torch.Tensor], torch.Tensor],
        race: Race | None,
    ) -> None:
        super().__init__(space, size, seed, generation, probabilities.numel())
        self.probabilities, self._decode, self.race = probabilities, decode, race
        self._last: tuple[range, torch.Tensor] | None = None

    def bits(self, span: range) -> torch.Tensor:
        """bool [members, weights, bits]."""
        if self._last is None or self._last[0] != span:
            chances = self.probabilities
            draws = centred_uniforms(
                Key(self.seed, Stream.BITS, self.generation), span, chances.numel(), chances.device
            )
            self._last = span, draws.view(len(span), *chances.shape) < 2 * chances - 1
        return self._last[1]

    def _block(self, span: range) -> torch.Tensor:
        return self._decode(self.bits(span))
