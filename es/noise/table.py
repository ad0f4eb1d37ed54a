"""A generation's signs in one buffer of packed bits, which goes to a GPU in one copy."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from es.noise import signs
from es.noise.philox import Key, Stream, blocks_at
from es.space.parameters import Space

_HELD_BYTES = 2**28  # Past this, as with dense noise on a large model, each parameter's signs are drawn when needed.
_SHORT_WORDS, _FEWEST_SHORT = 64, 48  # so many sequences of this length are sooner drawn together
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
    def words(self) -> int:
        return -(-self.size // 8)

    @property
    def stride(self) -> int:
        return -(-self.size // _ALIGNMENT) * _ALIGNMENT

    def split(self, packed: Any) -> tuple[Any, Any]:
        """From its bytes [..., stride] to those of a and of b, [..., terms, bytes] each."""
        terms = packed[..., : self.size].reshape(*packed.shape[:-1], self.terms, self.size // self.terms)
        edge = signs.packed_size(self.rows)
        return terms[..., :edge], terms[..., edge:]


class _Short(NamedTuple):
    """The parameters whose words are drawn all at once, a block of four at a time."""

    parameters: np.ndarray  # of each block
    blocks: np.ndarray  # its number within its parameter's sequence
    sources: np.ndarray  # the places of the words among those drawn
    targets: np.ndarray  # and in the table
    others: list[int]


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
        self._short: dict[int, _Short] = {}

    def short_sequences(self, directions: int) -> _Short:
        if directions in self._short:
            return self._short[directions]
        short = [index for index, slot in enumerate(self.slots) if directions * slot.words <= _SHORT_WORDS]
        if len(short) < _FEWEST_SHORT:
            short = []
        parameters: list[int] = []
        blocks: list[int] = []
        sources: list[int] = []
        targets: list[int] = []
        for index in short:
            slot = self.slots[index]
            count = directions * slot.words
            sources += range(4 * len(blocks), 4 * len(blocks) + count)
            for direction in range(directions):
                first = (direction * self.width + slot.start) // 8
                targets += range(first, first + slot.words)
            parameters += [index] * -(-count // 4)
            blocks += range(-(-count // 4))
        others = sorted(set(range(len(self.slots))) - set(short))
        addresses = np.array([parameters, blocks], np.uint64)
        self._short[directions] = _Short(addresses[0], addresses[1], np.array(sources), np.array(targets), others)
        return self._short[directions]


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
            words = np.zeros((self._directions, self.layout.width // 8), "<u8")
            short = self.layout.short_sequences(self._directions)
            if len(short.blocks):
                drawn = blocks_at(self._seed, Stream.SIGNS, self._generation, short.parameters, short.blocks)
                words.reshape(-1)[short.targets] = drawn.reshape(-1)[short.sources]
            for index in short.others:
                slot = self.layout.slots[index]
                drawn = Key(self._seed, Stream.SIGNS, self._generation, index).words(0, self._directions * slot.words)
                words[:, slot.start // 8 :][:, : slot.words] = drawn.reshape(self._directions, -1)
            self._host = words.view(np.uint8)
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
