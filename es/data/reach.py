"""The values that a user's code can reach."""

from __future__ import annotations

import inspect
import sys
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MOST_VALUES = 1000
_MOST_ITEMS = 64  # of a collection or an array. A longer one is data, and would take too long to compare.


def variables_of(function: FunctionType) -> list[Any]:
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # It names a variable that has no value yet.
        return []
    return [*outer.nonlocals.values(), *outer.globals.values(), *(function.__defaults__ or ())]


def state_of(root: Any) -> list[object]:
    """A list that differs once an attribute, a global or another value near `root` has been changed."""
    values, seen = [root], set()
    for value in islice(values, _MOST_VALUES):
        if id(value) not in seen and not isinstance(value, int | float | str | None):
            seen.add(id(value))
            values += _held_by(value)
    return [value if isinstance(value, int | float | str | np.number) else id(value) for value in values]


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [] if value.is_inference() else [value._version]
    if isinstance(value, np.ndarray):
        return [hash(value.tobytes())] if value.size <= _MOST_ITEMS else []
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return [*items] if len(value) <= _MOST_ITEMS else [len(value)]
    if isinstance(value, partial | MethodType):
        return [value.func, value.args, value.keywords] if isinstance(value, partial) else [value.__self__]
    if not isinstance(value, ModuleType | type | FunctionType):
        return [type(value), *getattr(value, "__dict__", {}).values()]
    if _is_library(value.__name__ if isinstance(value, ModuleType) else str(value.__module__)):
        return []
    if isinstance(value, FunctionType):
        return variables_of(value)
    return [*vars(value).values(), *getattr(value, "__bases__", ())]


@cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in (*sys.stdlib_module_names, "es") or "-packages" in file
