"""Consecutive members as one batch: the link between a parameter, its noise and vmap's hidden dimension.

This is the only file that uses functorch's private calls. The public way to give an operation a vmap rule, a
custom operator, would send every layer through the dispatcher twice more.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from es.noise.population import Factors, Population

outside_vmap = temporarily_pop_interpreter_stack  # for work on physical tensors
_CACHE_BYTES = 2**26  # materialised members kept for a second use within one chunk


class Unbatchable(Exception):
    """The loss does something that only works on one member at a time."""


@dataclass
class _Searched:
    """A searched parameter, or a view of one that is still a low-rank change to `mean`."""

    parameter: int
    mean: torch.Tensor
    factors: Factors | None = None
    members: torch.Tensor | None = None


class Chunk:
    """Made inside `torch.vmap`. The module's parameters stay as they are, and stand for all members at once.

    "Physical" tensors show the member dimension, first. The tensors that the loss sees hide it.
    """

    def __init__(self, population: Population | None, span: range) -> None:
        """With no population, no parameter differs between members."""
        self.size = len(span)
        self.operation = ""  # the torch function under way
        self.slow: dict[int, str] = {}  # low-rank parameters that had to be materialised, and for what
        self.weights_read = self.multiplications = 0  # by matrix products, for one member
        self.largest_materialised = 0  # bytes
        self._population, self._span = population, span
        self._level = _functorch.current_level()
        tensors = [] if population is None else population.space.tensors
        self._searched = {id(tensor): _Searched(i, tensor) for i, tensor in enumerate(tensors)}
        self._cached = 0
        self._outdated: dict[int, torch.Tensor] = {}  # running statistics that a member would have moved, by id

    def is_innermost(self) -> bool:
        """False while the loss runs a torch.func transform of its own, whose tensors the rules cannot see into."""
        return _functorch.current_level() == self._level

    def is_searched(self, value: Any) -> bool:
        return id(value) in self._searched

    def varies(self, tensor: torch.Tensor) -> bool:
        """Whether it differs between members."""
        return id(tensor) in self._searched or _functorch.is_functorch_wrapped_tensor(tensor)

    def factors(self, value: Any) -> Factors | None:
        """The low-rank noise of `value`, if it is a searched matrix or a known view of one."""
        searched = self._searched.get(id(value))
        if searched is None:
            return None
        if searched.factors is None and self._population is not None:
            with outside_vmap():  # vmap would inspect each of these small operations
                searched.factors = self._population.factors(searched.parameter, self._span)
        return searched.factors

    def rounded(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Weights of all members, [members, ...], rounded as their parameter's are."""
        assert self._population is not None
        with outside_vmap():
            return self._population.rounded(values, self._span, dtype)

    def outdate(self, *statistics: torch.Tensor | None) -> None:
        """Each member would have written its own values to these tensors, so none may be read any more."""
        self._outdated.update((id(tensor), tensor) for tensor in statistics if tensor is not None)

    def _check_current(self, value: Any) -> None:
        if id(value) in self._outdated:
            raise Unbatchable("the loss reads a norm's running statistics after it has moved them")

    def add_view(self, view: torch.Tensor, of: torch.Tensor, factors: Factors) -> torch.Tensor:
        self._searched[id(view)] = _Searched(self._searched[id(of)].parameter, view, factors)
        return view

    def physical(self, tensor: torch.Tensor, wanted: bool = False) -> tuple[torch.Tensor, bool]:
        """The tensor's data, and whether it differs between members and so has a member dimension.

        `wanted`: the loss has asked for the members, so to materialise them is no fallback to tell the user of.
        """
        if id(tensor) in self._searched:
            return self._materialise(self._searched[id(tensor)], wanted), True
        self._check_current(tensor)
        data, dimension = _functorch._unwrap_batched(tensor, self._level)
        if dimension is None:
            return data, False
        return (data.movedim(dimension, 0) if dimension else data), True

    def hidden(self, physical: torch.Tensor) -> torch.Tensor:
        return _functorch._add_batch_dim(physical, 0, self._level)

    def substitute(self, value: Any) -> Any:
        """Put the members in the place of every searched tensor among a call's arguments."""
        if id(value) in self._searched:
            return self.hidden(self._materialise(self._searched[id(value)]))
        if type(value) in (tuple, list):
            return type(value)([self.substitute(item) for item in value])
        if type(value) is dict:
            return {key: self.substitute(item) for key, item in value.items()}
        if isinstance(value, tuple | list) and any(isinstance(item, torch.Tensor) for item in value):
            items = [self.substitute(item) for item in value]  # a namedtuple, say
            return tuple(items) if isinstance(value, tuple) else items
        if self._outdated:
            self._check_current(value)
        return value

    def bytes_per_member(self, value: Any) -> int:
        """The size of a result that differs between members, else 0."""
        if isinstance(value, tuple | list):
            return max(map(self.bytes_per_member, value), default=0)
        if isinstance(value, torch.Tensor) and _functorch.is_batchedtensor(value):
            return value.numel() * value.element_size()
        return 0

    def _materialise(self, searched: _Searched, wanted: bool = False) -> torch.Tensor:
        if searched.members is not None:
            return searched.members
        factors = self.factors(searched.mean)
        if factors is None:
            assert self._population is not None
            with outside_vmap():
                members = self._population.members(searched.parameter, self._span)
        else:
            members = self.rounded(factors.added_to(searched.mean), searched.mean.dtype)
            is_vector = min(factors.left.shape[-1], factors.right.shape[-1]) == 1  # in all but shape
            if not (wanted or is_vector):
                self.slow.setdefault(searched.parameter, self.operation)
        self.largest_materialised = max(self.largest_materialised, members.nbytes)
        if self._cached + members.nbytes <= _CACHE_BYTES:
            self._cached += members.nbytes
            searched.members = members
        return members
