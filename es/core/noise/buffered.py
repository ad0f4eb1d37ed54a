"""One chunk's members, computed by torch alone from a few tensors, so that a traced graph can take those as inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from es.core.noise import rounding
from es.core.noise.signs import packed_size
from es.core.noise.table import Layout
from es.core.population import Factors, Population
from es.core.space.parameters import working_dtype


class _Buffered(Population):
    """Every method answers for the whole chunk, whatever span it is given."""

    def __init__(self, like: Population, thresholds: Tensor) -> None:
        super().__init__(like.space, len(thresholds), like.seed, like.generation)
        self.is_quantised = like.is_quantised
        self._chunk_thresholds = thresholds

    def _at_random(self, values: Tensor, span: range, dtype: torch.dtype) -> Tensor:
        return rounding.round_at_random(values, self._chunk_thresholds.to(values.device), dtype)


class BufferedSigns(_Buffered):
    """Sign noise. It has the bits of `MirroredPopulation`'s.

    Args:
        signs: int8 [members or pairs, 8 * layout.width], those of each one's direction.
        dense, low_rank: float64 [members], each member's plus or minus sigma, and that over the root of the rank.
            They are [members, parameters] if each tensor has a sigma of its own.
    """

    def __init__(
        self, like: Population, layout: Layout, signs: Tensor, dense: Tensor, low_rank: Tensor, thresholds: Tensor
    ) -> None:
        super().__init__(like, thresholds)
        self._slots = layout.slots
        # Cut here, outside any trace, so that the graphs of two like blocks do not differ by their offsets.
        self._dense = self._by_parameter(dense)
        self._low_rank = self._by_parameter(low_rank)
        order = [index for group in self.space.groups for index in group]
        parts = signs.split([8 * self._slots[index].stride for index in order], 1)
        self._signs = dict(zip(order, parts, strict=True))

    def _by_parameter(self, sigmas: Tensor) -> Sequence[Tensor]:
        return sigmas.unbind(1) if sigmas.ndim == 2 else [sigmas] * len(self.space.tensors)

    def _unrounded(self, parameter: int, span: range) -> Tensor:
        mean = self.space.tensors[parameter].detach()
        if (factors := self._own_factors(parameter, span)) is not None:
            return factors.added_to(mean)
        dtype = working_dtype(mean.dtype)
        sizes = self._dense[parameter].to(dtype)[:, None]
        noise = self._of_members(self._signs[parameter][:, : mean.numel()], dtype) * sizes
        return noise.view(-1, *mean.shape) + mean

    def _own_factors(self, parameter: int, span: range) -> Factors | None:
        slot = self._slots[parameter]
        if not slot.columns:
            return None
        dtype = working_dtype(self.space.tensors[parameter].dtype)
        terms = self._signs[parameter][:, : 8 * slot.size].unflatten(1, (slot.terms, -1))
        left = terms[..., : slot.rows]
        right = terms[..., 8 * packed_size(slot.rows) :][..., : slot.columns]
        sizes = self._low_rank[parameter].to(dtype)[:, None, None]
        return Factors(self._of_members(left, dtype) * sizes, self._of_members(right, dtype))

    def _of_members(self, signs: Tensor, dtype: torch.dtype) -> Tensor:
        """A row for each member, in new memory."""
        repeated = signs.unsqueeze(1).expand(-1, len(self) // len(signs), *signs.shape[1:])
        return repeated.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)


class BufferedRows(_Buffered):
    """Members that were made whole: `rows` is [members, space.size]."""

    def __init__(self, like: Population, rows: Tensor, thresholds: Tensor) -> None:
        super().__init__(like, thresholds)
        self._parts = rows.split([tensor.numel() for tensor in self.space.tensors], 1)

    def _unrounded(self, parameter: int, span: range) -> Tensor:
        like = self.space.tensors[parameter]
        values = self._parts[parameter].view(-1, *like.shape)
        return values.to(like.device, working_dtype(like.dtype), copy=True, memory_format=torch.contiguous_format)
