"""Checksums of the data that a user's task holds in memory, which only its functions can tell us of."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core.batches import fingerprint
from es.data.feeds import Feed
from es.data.held_out import MeanLoss
from es.data.task import Task

_MAX_DEPTH = 6
_MIN_ROWS = 16  # A shorter list of numbers or strings is more likely settings than data.
_MAX_ITEMS = 100_000  # of a list or dict
_MAX_ELEMENTS = 2**26  # of an array, which may be mapped from a file that is larger than memory
_STRETCHES = 64
_NOT_DATA = (nn.Module, nn.Parameter, ModuleType, type, FunctionType, Feed, MeanLoss)


def held_checksums(task: Task, sources: Collection[Path]) -> set[int]:
    """One for each variable with data that `batch` and `evaluate` can reach, through the functions in `sources`."""
    checksums = set()
    waiting: list[Any] = [task.batch, task.evaluate, task.data, task.validation, task.test]
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            waiting += [value.__func__, value.__self__]
        elif isinstance(value, FunctionType):
            if Path(value.__code__.co_filename) in sources:
                waiting += _variables(value)
        elif parts := list(_data_in(value, _MAX_DEPTH, set())):
            checksums.add(fingerprint(parts))
    return checksums


def _variables(function: FunctionType) -> list[Any]:
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # It names a variable that has no value yet.
        return []
    return [*outer.nonlocals.values(), *outer.globals.values(), *(function.__defaults__ or ())]


def _data_in(value: Any, depth: int, seen: set[int], in_rows: bool = False) -> Iterator[Any]:
    """Arrays, and the numbers and strings that are `in_rows`: somewhere in a long list."""
    if depth == 0 or isinstance(value, _NOT_DATA) or id(value) in seen:
        return
    if isinstance(value, str | bytes | numbers.Number):
        if in_rows:
            yield value
        return
    if isinstance(value, np.ndarray | torch.Tensor):
        yield _sample(value)
        return
    if isinstance(value, list | tuple):
        items = value[:: 1 + len(value) // _MAX_ITEMS]
        in_rows = in_rows or len(items) >= _MIN_ROWS
    elif isinstance(value, dict):
        items = list(value.values())[:_MAX_ITEMS]
    else:
        items = list(getattr(value, "__dict__", {}).values())
    seen.add(id(value))
    for item in items:
        yield from _data_in(item, depth - 1, seen, in_rows)


def _sample(array: Any) -> Any:
    """All of it, or of a very large one some evenly spaced stretches of rows."""
    elements = int(np.prod(array.shape))
    if isinstance(array, torch.Tensor) and (array.layout != torch.strided or array.is_meta or array.is_quantized):
        return tuple(array.shape)
    if elements <= _MAX_ELEMENTS:
        return array
    gap = max(1, len(array) // _STRETCHES)
    rows = max(1, gap * _MAX_ELEMENTS // elements)
    return [array[start : start + rows] for start in range(0, len(array), gap)]
