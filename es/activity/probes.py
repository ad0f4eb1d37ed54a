"""The signs that probes move units by, and the groups of units that share a probe."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from es.core.noise import signs
from es.core.noise.philox import Key, Stream

MOST_PROBES = 4  # times `Probes.number`, for what is cheap to probe


@dataclass
class Probes:
    """What `ActivityES` asks for. `number` is that of the probes for the layer that is dearest to probe."""

    seed: int
    generation: int
    sigma: float
    number: int
    is_local: bool  # whether the estimator is

    def signs(self, layer: int, round: int, like: torch.Tensor) -> torch.Tensor:
        """A sign for each element of `like`, in row-major order. Layers are numbered in the order of their calls."""
        key, size = Key(self.seed, Stream.PROBES, self.generation, layer), math.prod(like.shape)
        packed = signs.draw(key, range(round, round + 1), signs.packed_size(size))[0]
        return signs.unpack(packed, size, like.dtype, like.device).view(like.shape)


class Groups(NamedTuple):
    """Units in `number` groups of `width`, of which the last may be short. A probe moves one group."""

    number: int
    width: int

    @classmethod
    def of(cls, units: int, probes: int) -> Groups:
        width = -(-units // max(probes, 1))
        return cls(-(-units // width), width)

    def split(self, values: torch.Tensor) -> torch.Tensor:
        """[..., units] as [..., number, width]."""
        if spare := self.number * self.width - values.shape[-1]:
            values = F.pad(values, (0, spare))
        return values.unflatten(-1, (self.number, self.width))

    @staticmethod
    def gradient(moves: torch.Tensor, scores: torch.Tensor, units: int) -> torch.Tensor:
        """[..., units]: the `moves` [..., number, width], which it overwrites, each times its group's score."""
        return moves.mul_(scores.reshape(*moves.shape[:-1], 1)).flatten(-2)[..., :units]
