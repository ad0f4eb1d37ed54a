"""Which rows of an update each worker of a host computes, and where they lie in the memory that all share."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from es.core.space.parameters import Rows, working_dtype

_SIGN_COST = 28  # To draw and unpack a sign takes as long as to multiply for so many elements.
_ALIGNMENT = 64  # bytes


class Sharing:
    """For groups of like tensors. The memory has, for each group, `copies` tensors [parameters, *shape]."""

    def __init__(self, tensors: list[Tensor], groups: list[list[int]], copies: int) -> None:
        self._forms = [((len(group), *tensors[group[0]].shape), tensors[group[0]].dtype) for group in groups]
        self._copies = copies
        self._sizes = [math.prod(shape) * working_dtype(dtype).itemsize for shape, dtype in self._forms]
        self._starts = np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in self._sizes)]).tolist()
        self.size = copies * self._starts[-1]  # in bytes
        self._cost_edges = np.cumsum([0, *(_cost(shape) for shape, _ in self._forms)]).tolist()

    def views(self, memory: np.ndarray, number: int) -> list[Tensor]:
        """A group's copies. None has more than its own bytes as storage, which a pickle would take whole."""
        shape, dtype = self._forms[number]
        starts = (copy * self._starts[-1] + self._starts[number] for copy in range(self._copies))
        pieces = (torch.from_numpy(memory[start : start + self._sizes[number]]) for start in starts)
        return [piece.view(working_dtype(dtype)).view(shape) for piece in pieces]

    def rows_of(self, place: int, count: int) -> dict[int, range]:
        """One worker's rows, by group. They are consecutive, so that few groups' noise is drawn by two workers."""
        found = {}
        for number, (shape, _) in enumerate(self._forms):
            rows = shape[1] if len(shape) > 1 else 1
            if mine := range(*(self._cut(number, rows, edge, count) for edge in (place, place + 1))):
                found[number] = mine
        return found

    def _cut(self, number: int, rows: int, place: int, count: int) -> int:
        """How many of the group's rows are those of earlier workers. Cuts are at whole bytes of signs."""
        start, stop = self._cost_edges[number : number + 2]
        cost = self._cost_edges[-1] * place // count
        return rows if cost >= stop else min(rows, 8 * round(max(0, cost - start) * rows / (stop - start) / 8))


def _cost(shape: tuple[int, ...]) -> int:
    parameters, *rest = shape
    elements = math.prod(rest)
    signs = rest[0] + elements // rest[0] if len(rest) > 1 else elements
    return parameters * (elements + _SIGN_COST * signs)


def row_blocks(tensor: Tensor, limits: dict[str, int], rows: range | None = None) -> list[Rows]:
    """These rows, or all, in blocks of a limited size that start at multiples of 8."""
    most = limits["cpu" if tensor.is_cpu else "accelerator"]
    if not tensor.ndim or (tensor.numel() <= most and rows in (None, range(len(tensor)))):
        return [...]
    rows = range(len(tensor)) if rows is None else rows
    size = max(8, most * len(tensor) // tensor.numel() // 8 * 8)
    return [slice(start, min(start + size, rows.stop)) for start in rows[::size]]
