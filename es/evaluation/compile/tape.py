"""A traced pass: kernels in order, on values that stand for tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Source(IntEnum):
    """The most changeable thing that some memory's contents follow from."""

    CONSTANT = 0
    STATE = 1  # the batch, the weights, or any other tensor from outside
    MEMBER = 2  # noise, or a random generator


@dataclass(eq=False)
class Memory:
    """A storage. All views of it share this, so that a write through one is known to reach the others."""

    source: Source
    is_written: bool = False  # after it was made


class Value:
    """A tensor at one point of the pass. Only one that came from outside keeps the tensor itself."""

    def __init__(self, like: Tensor, memory: Memory, is_input: bool = False) -> None:
        self.form = form_of(like)
        self.memory = memory
        self.tensor = like if is_input else None


def form_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]:
    """All that compiled code assumes of a tensor."""
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


@dataclass(eq=False)
class Kernel:
    function: Any  # an aten operation
    args: tuple[Any, ...]  # with values for tensors
    kwargs: dict[str, Any]
    result: Any  # a value, a sequence of them, or None
    writes: list[Memory]
    block: int  # how many borders between repeated blocks came before it
    is_kept: bool = False  # even if nothing reads its result: it draws random numbers, or may raise

    def inputs(self) -> Iterator[Value]:
        return found_in((*self.args, *self.kwargs.values()), Value)

    def outputs(self) -> Iterator[Value]:
        return found_in([self.result], Value)


def found_in(items: Iterable[Any], kind: type[T]) -> Iterator[T]:
    """Every `kind` among some arguments of a kernel."""
    for item in items:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, list | tuple):
            yield from found_in(item, kind)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a kernel writes to."""
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_places(func)]


@cache
def _written_places(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(place, item.name) for place, item in arguments if item.alias_info and item.alias_info.is_write]


def replaced(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """An argument of a kernel, with `function` of every `kind` in it."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, list | tuple):
        parts = [replaced(part, kind, function) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return item


def needed_for(kernels: list[Kernel], wanted: Iterable[Value], with_effects: bool) -> list[Kernel]:
    """The kernels without which `wanted` would not end as they do, in order."""
    values = set(wanted)
    memories = {value.memory for value in values}
    needed = []
    for kernel in reversed(kernels):
        is_read = any(value in values for value in kernel.outputs()) or not memories.isdisjoint(kernel.writes)
        if is_read or (with_effects and kernel.is_kept):
            needed.append(kernel)
            values.update(kernel.inputs())
            memories.update(value.memory for value in kernel.inputs())
    return needed[::-1]
