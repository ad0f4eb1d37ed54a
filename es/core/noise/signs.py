"""Random signs: drawn as packed bits on the host, unpacked on the device.

A direction takes a whole number of words, read as little-endian bytes. Bit k of byte j is sign 8j + k,
and a set bit is +1. A generation's signs lie in one table, which goes to a GPU in one copy.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from es.core.noise.philox import Key, Stream
from es.core.space.parameters import Space

_SIGNS = 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") - 1.0  # of each byte
_SIGN_WORDS = _SIGNS.astype(np.int8).view(np.int64).ravel()
_HELD_BYTES = 2**28  # Past this, as with dense noise on a large model, each parameter's signs are drawn when needed.
_SMALL_BYTES = 2**18  # Such a table is drawn about as soon as a part of it.
_ALIGNMENT = 16  # bytes: compiled GPU kernels would copy an input that is less aligned


def packed_size(count: int) -> int:
    """Bytes that hold `count` signs."""
    return -(-count // 8)


def draw(key: Key, directions: range, size: int) -> np.ndarray:
    """`size` random bytes for each of some consecutive directions: uint8 [directions, size]."""
    words = -(-size // 8)
    raw = key.words(directions.start * words, len(directions) * words)
    return raw.astype("<u8", copy=False).view(np.uint8).reshape(len(directions), 8 * words)[:, :size]


@lru_cache(maxsize=16)
def _host_table(dtype: torch.dtype, scale: float) -> np.ndarray:
    return (_SIGNS * scale).astype(np.float64 if dtype == torch.float64 else np.float32)


@lru_cache(maxsize=16)
def _device_table(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    bits = torch.arange(256, device=device).unsqueeze(1) >> torch.arange(8, device=device)
    return (2 * (bits & 1) - 1).to(dtype)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a host array to a device without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def unpack(
    packed: np.ndarray | torch.Tensor, count: int, dtype: torch.dtype, device: torch.device, scale: float = 1.0
) -> torch.Tensor:
    """Turn bytes [..., packed_size(count)] into `scale` times their signs [..., count], in float32 or float64."""
    if isinstance(packed, np.ndarray) and device.type == "cpu":
        # NumPy's gather is three times as fast as torch's. Torch allocates, because a matrix product's
        # bits can depend on the alignment of its operands and only torch's is always the same.
        signs = torch.empty((*packed.shape[:-1], 8 * packed.shape[-1]), dtype=dtype, device=device)
        _host_table(dtype, scale).take(packed, axis=0, out=signs.numpy().reshape(*packed.shape, 8), mode="wrap")
    else:
        packed = upload(packed, device) if isinstance(packed, np.ndarray) else packed
        signs = torch.embedding(_device_table(dtype, packed.device), packed.int()).flatten(-2)
        signs = signs if scale == 1 else signs.mul_(scale)
    return signs[..., :count] if count % 8 else signs


def unpack_to_bytes(packed: torch.Tensor | np.ndarray) -> torch.Tensor:
    """From uint8 [..., n] to int8 signs [..., 8 n]. A byte's eight signs are looked up as one word."""
    if isinstance(packed, np.ndarray) or packed.is_cpu:
        return torch.from_numpy(_SIGN_WORDS.take(np.asarray(packed), mode="clip")).view(torch.int8)
    words = _device_table(torch.int8, packed.device).view(torch.int64)
    return torch.embedding(words, packed.int()).view(torch.int8).flatten(-2)


class Slot(NamedTuple):
    """Where a parameter's signs lie in a direction's row: for each term, the bytes of a and then those of b."""

    start: int
    terms: int
    rows: int  # signs in a
    columns: int  # signs in b. Dense noise is one term with no b.

    @property
    def size(self) -> int:
        return self.terms * (packed_size(self.rows) + packed_size(self.columns))

    @property
    def words(self) -> int:
        return -(-self.size // 8)

    @property
    def stride(self) -> int:
        return -(-self.size // _ALIGNMENT) * _ALIGNMENT

    def split(self, packed: Any) -> tuple[Any, Any]:
        """From its bytes [..., stride] to those of a and of b, [..., terms, bytes] each."""
        terms = packed[..., : self.size].reshape(*packed.shape[:-1], self.terms, self.size // self.terms)
        edge = packed_size(self.rows)
        return terms[..., :edge], terms[..., edge:]


class SignLayout:
    """The slots of all parameters. Those of a group lie side by side."""

    def __init__(self, space: Space, rank: int | None) -> None:
        self.groups = space.groups
        self.group_of = {index: group for group in space.groups for index in group}
        self.slots: dict[int, Slot] = {}  # by the parameter's number, from left to right
        self.width = 0
        for index in itertools.chain(*space.groups):
            mean = space.tensors[index]
            if rank is None or mean.ndim < 2:
                self.slots[index] = Slot(self.width, 1, mean.numel(), 0)
            else:
                self.slots[index] = Slot(self.width, rank, len(mean), mean.numel() // len(mean))
            self.width += self.slots[index].stride


_layouts: weakref.WeakKeyDictionary[Space, dict[int | None, SignLayout]] = weakref.WeakKeyDictionary()


def layout_of(space: Space, rank: int | None) -> SignLayout:
    by_rank = _layouts.setdefault(space, {})
    return by_rank.get(rank) or by_rank.setdefault(rank, SignLayout(space, rank))


class SignTable:
    """uint8 [directions, layout.width]. The rows of a window of directions are drawn together, at their first use.

    Directions from `first_ahead` on are those of the next generation.
    """

    def __init__(
        self, layout: SignLayout, seed: int, generation: int, directions: int, first_ahead: int | None = None
    ) -> None:
        self.layout = layout
        self.directions = self._window = range(directions)
        self._key = Key(seed, Stream.SIGNS, generation)
        self._first_ahead = directions if first_ahead is None else first_ahead
        self._held: tuple[range, np.ndarray] = range(0), np.empty(0, np.uint8)

    def focus(self, directions: range) -> None:
        """Only these will be read for now. If they are a good part of all, the update may as well find all drawn."""
        is_minor = 4 * len(directions) <= len(self.directions) and self._bytes(self.directions) > _SMALL_BYTES
        self._window = directions if is_minor or self._bytes(self.directions) > _HELD_BYTES else self.directions

    def _bytes(self, directions: range) -> int:
        return len(directions) * self.layout.width

    def window_for(self, directions: range) -> range | None:
        """The directions that are drawn with these, if any are."""
        window = self._window
        is_inside = window.start <= directions.start and directions.stop <= window.stop
        return window if is_inside and self._bytes(window) <= _HELD_BYTES else None

    def rows(self, directions: range) -> np.ndarray:
        if self._held[0] != directions:
            table = np.zeros((len(directions), self.layout.width), np.uint8)
            for group in self.layout.groups:
                self._draw_into(self._columns(table, group), group, directions)
            self._held = directions, table
        return self._held[1]

    def of(self, group: Sequence[int], directions: range, rows_of: Callable[[range], Any] | None = None) -> Any:
        """The bytes of a group's parameters, or of one: [directions, parameters, bytes].

        They are on the host, unless `rows_of` gives the window's rows on some device.
        """
        if (window := self.window_for(directions)) is None:
            packed = np.zeros((len(directions), len(group), self.layout.slots[group[0]].stride), np.uint8)
            self._draw_into(packed, group, directions)
            return packed
        rows = (rows_of or self.rows)(window)
        return self._columns(rows[directions.start - window.start : directions.stop - window.start], group)

    def _columns(self, rows: Any, group: Sequence[int]) -> Any:
        """A view of the bytes that some rows of the table have for a group: [rows, parameters, stride]."""
        slot = self.layout.slots[group[0]]
        return rows[:, slot.start : slot.start + len(group) * slot.stride].reshape(len(rows), len(group), slot.stride)

    def _draw_into(self, packed: np.ndarray, group: Sequence[int], directions: range) -> None:
        words, key, behind = self.layout.slots[group[0]].words, self._key, self._first_ahead - directions.start
        if 0 < behind < len(directions):
            self._draw_into(packed[behind:], group, directions[behind:])
            packed, directions = packed[:behind], directions[:behind]
        elif behind <= 0:
            key = key._replace(generation=key.generation + 1)
        drawn = key.words_of_each(group, directions.start * words, len(directions) * words)
        stacked = drawn[0] if len(group) == 1 else np.concatenate(drawn)
        packed.view("<u8")[..., :words] = stacked.reshape(len(group), len(directions), words).swapaxes(0, 1)


def upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """In one copy. Give those with the widest elements first, so that each is aligned."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    joined = upload(np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays]), device)
    parts = joined.split([array.nbytes for array in arrays])
    return [
        part.view(getattr(torch, array.dtype.name)).view(array.shape) for part, array in zip(parts, arrays, strict=True)
    ]
