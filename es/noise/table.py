"""A generation's signs in one buffer of packed bits, which goes to a GPU in one copy."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from es.noise import signs
from es.noise.philox import Key, Stream
from es.space.parameters import Space

_HELD_BYTES = 2**28  # Past this, as with dense noise on a large model, each parameter's signs are drawn when needed.
_ALIGNMENT = 16  # bytes: compiled GPU kernels would copy an input that is less aligned


class Slot(NamedTuple):
    """Where a parameter's signs lie in a direction's row: for each term, the bytes of a and then those of b."""

    start: int
    terms: int
    rows: int  # signs in a
    columns: int  # signs in b. Dense noise is one term with no b.

    @property
    def size(self) -> int:
        return self.terms * (signs.packed_size(self.rows) + signs.packed_size(self.columns))

    @property
    def stride(self) -> int:
        return -(-self.size // _ALIGNMENT) * _ALIGNMENT

    def split(self, packed: Any) -> tuple[Any, Any]:
        """From its bytes [..., stride] to those of a and of b, [..., terms, bytes] each."""
        terms = packed[..., : self.size].reshape(*packed.shape[:-1], self.terms, self.size // self.terms)
        edge = signs.packed_size(self.rows)
        return terms[..., :edge], terms[..., edge:]


class Layout:
    """The slots of all parameters. Those of a group lie side by side."""

    def __init__(self, space: Space, rank: int | None) -> None:
        slots = {}
        self.width = 0
        for index in (index for group in space.groups for index in group):
            mean = space.tensors[index]
            if rank is None or mean.ndim < 2:
                slots[index] = Slot(self.width, 1, mean.numel(), 0)
            else:
                slots[index] = Slot(self.width, rank, len(mean), mean.numel() // len(mean))
            self.width += slots[index].stride
        self.slots = [slots[index] for index in range(len(slots))]


_layouts: weakref.WeakKeyDictionary[Space, dict[int | None, Layout]] = weakref.WeakKeyDictionary()


def layout_of(space: Space, rank: int | None) -> Layout:
    by_rank = _layouts.setdefault(space, {})
    if rank not in by_rank:
        by_rank[rank] = Layout(space, rank)
    return by_rank[rank]


class SignTable:
    """uint8 [directions, layout.width], drawn at its first use."""

    def __init__(self, layout: Layout, seed: int, generation: int, directions: int) -> None:
        self.layout = layout
        self.is_held = directions * layout.width <= _HELD_BYTES
        self._seed = seed
        self._generation = generation
        self._directions = directions
        self._host: np.ndarray | None = None

    def whole(self) -> np.ndarray:
        if self._host is None:
            self._host = np.zeros((self._directions, self.layout.width), np.uint8)
            for index, slot in enumerate(self.layout.slots):
                self._host[:, slot.start : slot.start + slot.size] = self._draw(index, range(self._directions))
        return self._host

    def of(self, group: Sequence[int], directions: range, whole: Any = None) -> Any:
        """The bytes of a group's parameters, or of one: [directions, parameters, bytes].

        They come from `whole`, which is the table on some device, or else from the host.
        """
        if whole is None and not self.is_held:
            return np.stack([self._draw(index, directions) for index in group], 1)
        whole = self.whole() if whole is None else whole
        slot = self.layout.slots[group[0]]
        rows = whole[directions.start : directions.stop, slot.start : slot.start + len(group) * slot.stride]
        return rows.reshape(len(directions), len(group), slot.stride)

    def _draw(self, parameter: int, directions: range) -> np.ndarray:
        key = Key(self._seed, Stream.SIGNS, self._generation, parameter)
        return signs.draw(key, directions, self.layout.slots[parameter].size)


def upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """In one copy. Give those with the widest elements first, so that each is aligned."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    joined = signs.upload(np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays]), device)
    parts = joined.split([array.nbytes for array in arrays])
    return [
        part.view(getattr(torch, array.dtype.name)).view(array.shape) for part, array in zip(parts, arrays, strict=True)
    ]
