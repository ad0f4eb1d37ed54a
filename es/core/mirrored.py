"""Members of sign noise, mirrored unless asked otherwise, and the exact weighted sum of their directions.

A member is made in one of two ways, which give the same bits: by NumPy from the packed signs, which is quicker on a
CPU, or by torch alone from a chunk's buffers, for a GPU or a traced graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from es.core import sums
from es.core.errors import InputError
from es.core.hardware import rounds_products
from es.core.noise import signs
from es.core.noise.signs import SignLayout, SignTable, Slot, layout_of, packed_size, upload_together
from es.core.population import BUFFER_BYTES, Factors, Population, draw_thresholds
from es.core.space.parameters import Rows, working_dtype

EXACT_LIMIT = 2**24  # float32 holds every integer up to here
_KEPT_ELEMENTS = 2**24
_FLIPS = np.array([0x00, 0xFF], np.uint8).reshape(2, 1, 1)


@dataclass(eq=False, repr=False)
class MirroredPopulation(Population):
    """Members 2k and 2k + 1 are `mean + sigma * direction k` and `mean - sigma * direction k`.

    Without `pairs`, member k is `mean + sigma * direction k`.

    With a `rank`, a direction of a matrix is `sum of rank terms a b^T / sqrt(rank)`, and its bytes are those of
    a, b, a, b and so on. Vectors, and all tensors if `rank` is None, take one sign an element.
    With `scales`, each tensor's sigma is multiplied by its own.
    Low-rank members are from Sarkar et al. 2025 (EGGROLL); we use signs where they use Gaussians.
    """

    sigma: float
    rank: int | None
    pairs: bool = True
    scales: Sequence[float] | None = None
    windows: int = 1  # generations for which a pair keeps its direction

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keeps_mean = self.space.size <= _KEPT_ELEMENTS
        self.is_mirrored = self.pairs
        directions = self.size // 2 if self.pairs else self.size
        unroll, first_ahead = self.generation // self.windows, None
        if self.windows > 1:
            first_ahead = int(self._clocks().searchsorted((unroll + 1) * self.windows))
        self._table = SignTable(layout_of(self.space, self.rank), self.seed, unroll, directions, first_ahead)
        self._uploaded: tuple[range, list[Tensor]] | None = None
        self._last_chunk: tuple[range, _ChunkBuffers] | None = None
        self._only_chunk: _ChunkBuffers | None = None
        self._unread: tuple[range, dict[int, Factors | Tensor]] = range(0), {}  # noise that was made with another's

    def reuse_noise(self, windows: int) -> None:
        """From now on, each pair has the direction that it drew when its unroll of so many generations began."""
        if windows != self.windows:
            self.windows, keeps_mean = windows, self.keeps_mean
            self.__post_init__()
            self.keeps_mean = keeps_mean

    def _clocks(self) -> np.ndarray:
        """The generation, and for each pair a lead that staggers the unrolls evenly. So its first one is shorter."""
        return self.generation + np.arange(self.size // 2) * self.windows // (self.size // 2)

    def begins_anew(self) -> np.ndarray:
        """For each member, whether this generation is the first of an unroll."""
        return (self._clocks() % self.windows == 0).repeat(2)

    def focus(self, span: range) -> None:
        self._table.focus(self._directions_of(span))

    def _directions_of(self, span: range) -> range:
        return range(span.start // 2, (span.stop + 1) // 2) if self.pairs else span

    def has_buffers(self, members: int) -> bool:
        return self.space.is_on_one_device and 8 * members * self._table.layout.width <= BUFFER_BYTES

    def buffers(self, span: range) -> list[Tensor]:
        directions = self._directions_of(span)
        window = self._table.window_for(directions) or directions
        *of_members, table = self._upload(window)
        packed = table[directions.start - window.start : directions.stop - window.start]
        if self.pairs and (span.start % 2 or len(span) % 2):  # The chunk splits a pair, so each member gets a row.
            packed = packed.unsqueeze(1).expand(-1, 2, -1).flatten(0, 1)[span.start % 2 :][: len(span)]
        first = span.start - self._members_of(window).start
        return [signs.unpack_to_bytes(packed), *(values[first : first + len(span)] for values in of_members)]

    def on_buffers(self, buffers: Sequence[Tensor]) -> Population:
        chunk = replace(self, size=len(buffers[-1]))
        chunk._only_chunk = _ChunkBuffers(self._table.layout, *buffers)
        return chunk

    def _members_of(self, directions: range) -> range:
        return range(2 * directions.start, 2 * directions.stop) if self.pairs else directions

    def _upload(self, directions: range) -> list[Tensor]:
        """All that these directions' members need on the device. The last is their rows of the table."""
        if self._uploaded is None or self._uploaded[0] != directions:
            members = self._members_of(directions)
            sides = np.tile([1.0, -1.0] if self.pairs else [1.0], len(directions))
            if self.scales is not None:
                sides = np.outer(sides, self.scales)
            arrays = [
                sides * self.sigma,
                sides * (self.sigma / math.sqrt(self.rank or 1)),
                draw_thresholds(self.seed, self.generation, members),
                self._table.rows(directions),
            ]
            self._uploaded = directions, upload_together(arrays, self.space.device)
        return self._uploaded[1]

    def _chunk_of(self, span: range) -> _ChunkBuffers | None:
        """None where the signs are unpacked a group at a time. On a CPU that is quicker."""
        if self._only_chunk is not None or self.space.device.type == "cpu" or not self.has_buffers(len(span)):
            return self._only_chunk
        if self._last_chunk is None or self._last_chunk[0] != span:
            self._last_chunk = span, _ChunkBuffers(self._table.layout, *self.buffers(span))
        return self._last_chunk[1]

    def thresholds_of(self, span: range) -> Tensor:
        chunk = self._chunk_of(span)
        return super().thresholds_of(span) if chunk is None else chunk.thresholds

    def _unrounded(self, parameter: int, span: range) -> Tensor:
        if self.mean is None:
            raise InputError(
                f"the mean has moved on, and over {_KEPT_ELEMENTS:,} parameters no copy of the old one is kept: "
                "read members before tell()"
            )
        mean, noise = self.mean[parameter].detach(), self._noise(parameter, span)
        return noise.added_to(mean) if isinstance(noise, Factors) else noise.view(-1, *mean.shape).add_(mean)

    def alike(self, group: Sequence[int], member: int) -> list[Tensor]:
        space, like = self.space, self.space.tensors[group[0]]
        is_special = any(index in space.ties or index in space.padding_rows for index in group)
        is_usual = like.is_cpu and like.dtype == working_dtype(like.dtype)
        if len(group) == 1 or is_special or not is_usual or self.mean is None:
            return super().alike(group, member)
        a, b = self._unpacked(group, range(member, member + 1))
        noise = a if b is None else Factors(a[:, 0], b[:, 0]).product()
        means = torch.stack([self.mean[index] for index in group]).detach()
        return list(means.add_(noise.reshape(means.shape)).unbind())

    def _own_factors(self, parameter: int, span: range) -> Factors | None:
        return cast(Factors, self._noise(parameter, span)) if self._table.layout.slots[parameter].columns else None

    def _noise(self, parameter: int, span: range) -> Factors | Tensor:
        """What the members add to one parameter, in new memory: factors, or else a row for each member."""
        if (chunk := self._chunk_of(span)) is not None:
            dtype = working_dtype(self.space.tensors[parameter].dtype)
            return chunk.noise(parameter, self._table.layout.slots[parameter], dtype)
        if self._unread[0] != span:
            self._unread = span, {}
        unread = self._unread[1]
        if parameter not in unread:  # A deep model has so many that like ones are made together.
            group = self._table.layout.group_of[parameter]
            if not self._table.layout.slots[parameter].columns and self.space.tensors[parameter].ndim > 1:
                group = [parameter]  # Dense noise is too large to wait for its turn.
            with torch.inference_mode(False):  # The others may be written to outside that mode.
                a, b = self._unpacked(group, span)
                each = a.contiguous().unbind() if b is None else map(Factors, a.unbind(), b.unbind())
                unread.update(zip(group, each, strict=True))
        return unread.pop(parameter)

    def _unpacked(self, group: Sequence[int], span: range) -> tuple[Tensor, Tensor | None]:
        """Like parameters' a, times sigma, and b: [parameters, members, terms, signs]. Dense noise has no b."""
        mean, slot = self.space.tensors[group[0]], self._table.layout.slots[group[0]]
        dtype = working_dtype(mean.dtype)
        left, right = slot.split(self._table.of(group, self._directions_of(span)).swapaxes(0, 1))
        if self.pairs:  # An odd member has its pair's a, flipped.
            wanted = slice(span.start % 2, span.start % 2 + len(span))
            left = (left[:, :, None] ^ _FLIPS).reshape(len(group), -1, *left.shape[2:])[:, wanted]
            right = right.repeat(2, axis=1)[:, wanted]
        sizes = [self.sigma * (self.scales[index] if self.scales else 1) / math.sqrt(slot.terms) for index in group]
        if len(set(sizes)) == 1:
            a = signs.unpack(left, slot.rows, dtype, mean.device, sizes[0])
        else:
            a = signs.unpack(left, slot.rows, dtype, mean.device)
            a.mul_(signs.upload(np.reshape(sizes, (-1, 1, 1, 1)), mean.device).to(dtype))
        return a, signs.unpack(right, slot.columns, dtype, mean.device) if slot.columns else None

    def combine(self, parameter: int, weights: np.ndarray, scale: float) -> Tensor:
        """`scale * sum of weights[k] * direction k`, for one parameter."""
        return self.combiner(weights, scale)([parameter], ...)[0]

    def combiner(self, weights: np.ndarray, scale: float) -> Callable[[Sequence[int], Rows], Tensor]:
        """The same as a function of a group, and of some rows that start at a multiple of 8: [parameters, *shape].

        If the weights are integers whose magnitudes times the rank sum to less than EXACT_LIMIT, every partial sum is
        an integer that float32 holds. The order of summation cannot matter then, and any hardware gives the same bits.
        """
        if self.team is None:
            self._table.focus(self._table.directions)

        @cache
        def weights_on(device: torch.device) -> Tensor:
            exact = torch.float64 if rounds_products(device) else torch.float32
            return signs.upload(weights, device).to(exact)

        def add_up(terms: sums.Terms, device: torch.device, place: int = 0, count: int = 1) -> Tensor:
            directions = range(len(weights) * place // count, len(weights) * (place + 1) // count)
            on_device = weights_on(device)
            is_quick = on_device.is_cpu and on_device.dtype == torch.float32 and weights.dtype.kind == "i"
            return (sums.of_integers if is_quick else sums.by_product)(terms, directions, on_device)

        return partial(self._combine, add_up, scale)

    def _combine(self, add_up: Callable[..., Tensor], scale: float, group: Sequence[int], part: Rows) -> Tensor:
        mean = self.space.tensors[group[0]].detach()
        slot = self._table.layout.slots[group[0]]
        own = range(len(mean) if mean.ndim else 1)  # the tensor's rows, and then the wanted ones
        signs_per_row = slot.rows // len(own)
        own = own[part] if isinstance(part, slice) else own
        first, rows = own.start * signs_per_row, len(own) * signs_per_row  # among the signs of a
        is_uploaded = not mean.is_cpu and self.space.is_on_one_device
        rows_of = (lambda window: self._upload(window)[-1]) if is_uploaded else None

        def packed(directions: range) -> tuple[Any, Any]:
            left, right = slot.split(self._table.of(group, directions, rows_of))
            return left[..., first // 8 : packed_size(first + rows)], right

        some = partial(add_up, sums.Terms(len(group), slot.terms, rows, slot.columns, packed), mean.device)
        total = some() if self.team is None else self.team.add_up(some)
        total = total.to(working_dtype(mean.dtype)).mul_(scale / math.sqrt(slot.terms)).view(-1, *mean[part].shape)
        for place, index in enumerate(group):
            if index in self.space.ties:
                total[place].zero_()
            elif (row := self.space.padding_rows.get(index, -1)) in own:
                total[place, row - own.start].zero_()
        return total


class _ChunkBuffers:
    """The noise of one chunk, in a few tensors that a traced graph can take as its inputs.

    Args:
        signs: [members or pairs, 8 * layout.width], those of each one's direction, in any type.
        dense, low_rank: float64 [members], each member's plus or minus sigma, and that over the root of the rank.
            They are [members, parameters] if each tensor has a sigma of its own.
        thresholds: int32 [members], for rounding to half precision.
    """

    def __init__(self, layout: SignLayout, signs: Tensor, dense: Tensor, low_rank: Tensor, thresholds: Tensor) -> None:
        self.thresholds = thresholds
        # Cut here, outside any trace, so that the graphs of two like blocks do not differ by their offsets.
        self._dense, self._low_rank = (
            sigmas.unbind(1) if sigmas.ndim == 2 else [sigmas] * len(layout.slots) for sigmas in (dense, low_rank)
        )
        parts = signs.split([8 * slot.stride for slot in layout.slots.values()], 1)
        self._signs = dict(zip(layout.slots, parts, strict=True))

    def noise(self, parameter: int, slot: Slot, dtype: torch.dtype) -> Factors | Tensor:
        signs = self._signs[parameter]
        if not slot.columns:
            return self._of_members(signs[:, : slot.rows], dtype) * self._dense[parameter].to(dtype)[:, None]
        terms = signs[:, : 8 * slot.size].unflatten(1, (slot.terms, -1))
        left = terms[..., : slot.rows]
        right = terms[..., 8 * packed_size(slot.rows) :][..., : slot.columns]
        sizes = self._low_rank[parameter].to(dtype)[:, None, None]
        return Factors(self._of_members(left, dtype) * sizes, self._of_members(right, dtype))

    def _of_members(self, signs: Tensor, dtype: torch.dtype) -> Tensor:
        """A row for each member, in new memory."""
        repeated = signs.unsqueeze(1).expand(-1, len(self.thresholds) // len(signs), *signs.shape[1:])
        return repeated.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)
