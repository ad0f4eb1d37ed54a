"""Parameters that must not get noise of their own: views of another's memory, and an embedding's padding row."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from es.core.errors import InputError


class Tie(NamedTuple):
    """A parameter that is a view of the parameter numbered `owner`. Strides and the offset count elements."""

    owner: int
    owner_strides: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @property
    def is_transpose(self) -> bool:
        """Whether it swaps the strides of a matrix. It may be only a corner of that transpose."""
        return len(self.shape) == 2 and self.offset == 0 and list(self.strides) == list(self.owner_strides)[::-1]

    def of(self, owners: Tensor) -> Tensor:
        """From members of the owner [members, *its shape] to those of the view, in new memory."""
        size = owners[0].numel()
        memory = owners.new_empty_strided(owners.shape, (size, *self.owner_strides)).copy_(owners)
        view = memory.as_strided((len(owners), *self.shape), (size, *self.strides), self.offset)
        return view.clone(memory_format=torch.contiguous_format)


def find_ties(named: Mapping[str, Tensor]) -> dict[int, Tie]:
    """By the view's number. Parameters that merely lie side by side in one block of memory are no ties."""
    names, tensors = list(named), list(named.values())
    by_storage: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(index)
    ties: dict[int, Tie] = {}
    for indices in by_storage.values():
        largest_first = sorted(indices, key=lambda index: -tensors[index].numel())
        for first, second in itertools.combinations(largest_first, 2):
            owner, view = tensors[first], tensors[second]
            if first in ties or second in ties or not _overlap(owner, view):
                continue
            if not _contains(owner, view):
                raise InputError(
                    f"parameters {names[first]} and {names[second]} share some memory, but neither holds all of the "
                    "other: make one parameter, and slice it in forward()"
                )
            offset = int(view.storage_offset() - owner.storage_offset())
            ties[second] = Tie(first, owner.stride(), tuple(view.shape), view.stride(), offset)
    return ties


def _extent(tensor: Tensor) -> range:
    """From its first element's place in its storage to its last one's."""
    start = int(tensor.storage_offset())
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + reach + 1)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = _extent(first), _extent(second)
    if a.stop <= b.start or b.stop <= a.start:
        return False
    taken = torch.zeros(max(a.stop, b.stop), dtype=torch.bool)  # Columns of one matrix interleave without touching.
    taken.as_strided(first.shape, first.stride(), a.start).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), b.start).any())


def _contains(owner: Tensor, view: Tensor) -> bool:
    whole, part = _extent(owner), _extent(view)
    has_no_gaps = len(whole) == owner.numel()
    return has_no_gaps and owner.dtype == view.dtype and whole.start <= part.start and part.stop <= whole.stop


def find_padding_rows(module: nn.Module, tensors: Sequence[Tensor]) -> dict[int, int]:
    """By parameter number, the row that backprop would give no gradient. An output layer tied to it would give one."""
    rows: dict[int, set[int | None]] = {}
    for part in module.modules():
        row = part.padding_idx if isinstance(part, nn.Embedding | nn.EmbeddingBag) else None
        for name, parameter in part.named_parameters(recurse=False):
            rows.setdefault(parameter.data_ptr() or id(parameter), set()).add(row if name == "weight" else None)
    found = {}
    for index, tensor in enumerate(tensors):
        first, *others = rows[tensor.data_ptr() or id(tensor)]
        if first is not None and not others:
            found[index] = first
    return found
