"""A guard on Python's state. A trace freezes every value that it saw, so it holds only while those stay the same."""

from __future__ import annotations

import array
import functools
import itertools
import operator
import os
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import nn

from es.evaluation.backends.graph.observer import Observer, is_library
from es.evaluation.module_state import HANDLES, slots_of

_MOST_VALUES = 200_000  # More would take as long to compare as a small generation does.
_ATOMS = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size, range}
_MISSING = object()


class TooMuchToWatch(Exception):
    pass


class Watch:
    """All that can be reached from `roots`, and from the globals that the user's code has named.

    Of the user's own objects, only attributes that the code which ran mentions are followed. Tensors are inputs of the
    trace, so it is enough that they are the same objects.
    """

    def __init__(self, roots: Iterable[Any], observer: Observer) -> None:
        self._names = observer.attribute_names()
        self._collections: list[Collection[Any]] = []  # live views, all compared in one pass
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._waiting = list(roots)
        for scope, names in observer.user_globals():
            self._follow_keys(scope, names)
            if {"environ", "getenv"} & set(names):
                self._readers.append(lambda: tuple(os.environ.items()))
        while self._waiting:
            value = self._waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
            if len(self._seen) + len(self._waiting) > _MOST_VALUES:
                raise TooMuchToWatch
        self._lengths = list(map(len, self._collections))
        self._collections.sort(key=lambda collection: not collection)  # Most are empty, and have only a length.
        self._lengths.sort(key=operator.not_)
        self._filled = self._collections[: sum(map(bool, self._lengths))]
        self._values = self._read()

    def holds(self) -> bool:
        if list(map(len, self._collections)) != self._lengths:
            return False
        now = self._read()
        if all(map(operator.is_, now, self._values)):
            return True
        changed = itertools.compress(zip(now, self._values, strict=True), map(operator.is_not, now, self._values))
        return all(_is_equal(new, old) for new, old in changed)

    def _read(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._filled), *map(operator.call, self._readers)]

    def _follow_all(self, collection: Collection[Any]) -> None:
        self._collections.append(collection)
        self._waiting.extend(collection)

    def _follow(self, reader: Callable[[], Any]) -> None:
        self._readers.append(reader)
        self._waiting.append(reader())

    def _follow_keys(self, mapping: Mapping[str, Any], names: Iterable[str] | None) -> None:
        for name in mapping if names is None else mapping.keys() & names:
            self._follow(functools.partial(mapping.get, name, _MISSING))

    def _visit(self, value: Any) -> None:
        if isinstance(value, (torch.Tensor, *HANDLES)):
            return
        if isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._follow_keys(vars(value), self._names)
        elif isinstance(value, type):
            for base in value.__mro__:
                if not is_library(base.__module__):
                    self._follow_keys(vars(base), self._names)
        elif isinstance(value, np.ndarray | bytearray | array.array):
            self._readers.append(functools.partial(_contents, value))
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._readers.append(functools.partial(pickle.dumps, value))
        elif isinstance(value, ContextVar):
            self._follow(functools.partial(value.get, _MISSING))
        else:
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_contents(self, value: Any) -> None:
        if isinstance(value, dict):
            self._follow_all(value.values())
            if value:
                self._collections.append(value.keys())
        elif isinstance(value, list | set | deque):
            self._follow_all(value)
        elif isinstance(value, tuple | frozenset):
            self._waiting.extend(value)
        elif isinstance(value, types.FunctionType):
            self._waiting += [value.__defaults__, value.__kwdefaults__]
            for cell in value.__closure__ or ():
                self._follow(functools.partial(_in_cell, cell))
        elif isinstance(value, types.MethodType):
            self._waiting += [value.__self__, value.__func__]
        elif isinstance(value, types.BuiltinMethodType):
            self._waiting.append(value.__self__)
        elif isinstance(value, functools.partial):
            self._waiting += [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            self._waiting.append(value.fget)

    def _visit_attributes(self, value: Any) -> None:
        kind = type(value)
        self._waiting.append(kind)
        for slot in slots_of(kind):
            self._follow(functools.partial(getattr, value, slot.__name__, _MISSING))
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return
        # A library reads its own objects, such as a model's configuration, in ways that were not observed.
        is_ours = kind.__module__.startswith("es.")
        is_bag = isinstance(value, types.SimpleNamespace)
        if isinstance(value, nn.Module) or (is_library(kind.__module__) and not is_ours and not is_bag):
            self._follow_all(attributes.values())
        else:
            self._follow_keys(attributes, self._names)
            self._readers.append(attributes.__len__)  # A new attribute could hide one of the class.


def _contents(buffer: Any) -> Any:
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)


def _in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _is_equal(new: Any, old: Any) -> bool:
    """For two different objects."""
    if type(new) is not type(old):
        return False
    if type(new) is tuple:
        return len(new) == len(old) and all(a is b or _is_equal(a, b) for a, b in zip(new, old, strict=True))
    return (type(new) in _ATOMS or isinstance(new, np.generic)) and bool(new == old)
