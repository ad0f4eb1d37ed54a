"""Gaussian noise, and populations that are a function of it.

NumPy does not promise that its samplers stay the same, so the numbers come from raw words. A direction takes whole
words; each is two little-endian int32, and k stands for the normal quantile `sqrt(2) erfinv((k + 1/2) / 2^31)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from es.core.errors import InputError
from es.core.noise import signs
from es.core.noise.philox import Key, Stream
from es.core.population import FlatPopulation
from es.core.space.parameters import Space

Transform = Callable[[torch.Tensor], torch.Tensor]
_ROOT_2 = torch.tensor(math.sqrt(2), dtype=torch.float64)
_KEPT_ELEMENTS = 2**26  # directions up to this many are drawn once, for evaluation and update both


def centred_uniforms(key: Key, directions: range, count: int, device: torch.device) -> torch.Tensor:
    """float64 in (-1, 1): [directions, count]."""
    integers = signs.draw(key, directions, 4 * count).view("<i4")
    if device.type == "cpu":  # Every step is exact, so both ways give the same bits.
        uniforms = integers + 0.5
        uniforms *= 2.0**-31
        return torch.from_numpy(uniforms)
    return signs.upload(integers, device).double().add_(0.5).mul_(2.0**-31)


class GaussianPopulation(FlatPopulation):
    """Member i is `transform(z_i)`, for standard normal z. If `mirrored`, members 2k and 2k + 1 take z_k and -z_k.

    `transform` maps [rows, dimension] to [rows, space.size]. It must hold its own references to the state that it
    reads, and the strategy must replace that state, not write to it.
    """

    given: tuple[torch.Tensor, torch.Tensor] | None = None  # the first members, which were not drawn, and their z
    choices: tuple[torch.Tensor, torch.Tensor] | None = None  # columns that are not Gaussian, and each member's values

    def __init__(
        self,
        space: Space,
        size: int,
        seed: int,
        generation: int,
        like: torch.Tensor,
        transform: Transform,
        mirrored: bool,
    ) -> None:
        super().__init__(space, size, seed, generation)
        self._like, self._transform, self._mirrored = like, transform, mirrored
        self._kept: dict[range, torch.Tensor] = {}

    def _block(self, span: range) -> torch.Tensor:
        z = self._normals(span)
        rows = self._transform(torch.stack([z, -z], 1).flatten(0, 1) if self._mirrored else z)
        if self.choices is not None:
            rows[:, self.choices[0]] = self.choices[1][span.start : span.stop].to(rows)
        return rows if self.given is None else _overwritten(rows, self.given[0], span)

    @property
    def given_count(self) -> int:
        return 0 if self.given is None else len(self.given[0])

    def _normals(self, span: range) -> torch.Tensor:
        if (z := self._kept.get(span)) is None:
            directions = range(span.start // 2, span.stop // 2) if self._mirrored else span
            key, like = Key(self.seed, Stream.GAUSSIANS, self.generation), self._like
            z = centred_uniforms(key, directions, like.numel(), like.device).erfinv_().mul_(_ROOT_2)
            z = z if like.dtype == z.dtype else z.to(like.dtype)
            z = z if self.given is None else _overwritten(z, self.given[1], span)
            if len(self) * like.numel() <= _KEPT_ELEMENTS:
                self._kept[span] = z
        return z

    def normals(self) -> Iterator[torch.Tensor]:
        """All the z, one a member or pair, in blocks of rows. They must not be written to."""
        return map(self._normals, self.blocks())

    def moments(self, first: Any, second: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        """`sum of first[i] z_i` and `sum of second[i] z_i^2`, with one weight a member or pair."""
        first = torch.as_tensor(first).to(self._like)
        second = None if second is None else torch.as_tensor(second).to(self._like)
        wanted = len(self) // 2 if self._mirrored else len(self)
        if any(weights is not None and weights.shape != (wanted,) for weights in (first, second)):
            raise InputError(f"moments needs {wanted} weights, one for each member or, if they are mirrored, each pair")
        linear = torch.zeros_like(self._like)
        square = torch.zeros_like(self._like)
        start = 0
        for z in self.normals():
            rows = slice(start, start := start + len(z))
            linear.addmv_(z.T, first[rows])
            if second is not None:
                square.addmv_(z.square().T, second[rows])
        return linear, square


def _overwritten(rows: torch.Tensor, first: torch.Tensor, span: range) -> torch.Tensor:
    """`rows` are the members `span`, and `first` replaces the population's first ones."""
    part = first[span.start : span.stop]
    rows[: len(part)] = part
    return rows
