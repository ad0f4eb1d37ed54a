"""Undoing what a call of the loss leaves in the module, so that no member can see what another did."""

from __future__ import annotations

import io
import itertools
import logging
import operator
import random
import socket
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from es.core.errors import TrainingError
from es.core.members import copies
from es.core.space.parameters import Space

_LARGE_ITEMS, _LARGE_BYTES = 10_000, 2**22  # Past either, a value is probably data, and dear to copy in each step.
_LARGE_FROZEN_BYTES, _MOST_FROZEN_BYTES = 2**16, 2**25  # one frozen parameter, and all those that are ever copied
_ATOMS = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_CONTAINERS = {dict, OrderedDict, list, set}
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_HANDLES = (io.IOBase, socket.socket, threading.Thread, logging.Logger, *_LOCKS)

Constants = dict[int, tuple[Any, list[Tensor]]]  # large values by their ids, each with the tensors in it


class _Saved(NamedTuple):
    """The contents of one mutable thing. What it refers to is saved separately."""

    differs: Callable[[], bool]
    put_back: Callable[[], object]
    tensor: Tensor | None = None
    contents: tuple[Collection[Any], ...] = ()  # live views of all that a container holds


class Contents:
    """What some live collections hold now. A deep model has thousands, so they are compared with no Python loop."""

    def __init__(self, collections: Iterable[Collection[Any]]) -> None:
        self._filled: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = []
        for collection in collections:
            (self._filled if collection else self._empty).append(collection)
        self._lengths = list(map(len, self._filled))
        self._items = list(itertools.chain.from_iterable(self._filled))

    def are_unchanged(self) -> bool:
        """Whether each holds the same objects, in the same order."""
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return False
        return all(map(operator.is_, itertools.chain.from_iterable(self._filled), self._items))


class _HoldsHandle(Exception):
    """The object owns a file, a lock or a thread. Its state goes with that of the world, and must not be wound back."""


class ModuleState:
    """A copy of all that a module holds besides the searched weights: buffers, and attributes with their contents.

    A large attribute or frozen parameter is copied until a series of calls has left it alone. From then on it is among
    the constants, as the frozen weights of a large model always are. A write to a tensor of theirs is an error.
    """

    def __init__(self, space: Space, constants: Constants) -> None:
        self.has_generators = False
        self._known_constants = constants
        self._constants: Constants = {}  # those that the module still holds
        self._saved: list[_Saved] = []
        self._leaves: list[Any] = []  # tensors, arrays and generators
        self._owners: list[object] = []  # of attributes
        self._empty: list[Any] = []  # most containers, such as a module's hooks
        self._untouched: list[tuple[Any, list[_Saved]]] = []  # large values that no call has changed so far
        self._seen = set(map(id, space.tensors))
        self._searched_memory = _memory_of(space)
        self._frozen_bytes = 0
        self._size = 0.0  # of all that was saved, where 1 is large
        self._has_slots = False
        self._roots = _roots_of(space)
        self._visit_all(self._roots, inside_object=False)

        self._containers = [saved for saved in self._saved if saved.contents]
        self._saved = [saved for saved in self._saved if not saved.contents]
        self._contents = Contents([*self._empty, *(view for saved in self._containers for view in saved.contents)])
        self._attributes = list(map(vars, self._owners))
        self._is_renewable = not (self._untouched or self._has_slots)
        self._note_versions()

    def renewed(self, space: Space) -> ModuleState:
        """After `close`: the module's state as it is now. If no container has changed, only the leaves are copied."""
        is_alike = _same_objects(_roots_of(space), self._roots) and self._contents.are_unchanged()
        if not (self._is_renewable and is_alike and all(map(operator.is_, map(vars, self._owners), self._attributes))):
            return ModuleState(space, self._constants)
        leaves, self._leaves = self._leaves, []
        self._searched_memory = _memory_of(space)
        for leaf in leaves:
            self._visit_leaf(leaf)
        self._note_versions()
        return self

    def _note_versions(self) -> None:
        self._versions = [(tensor, tensor._version) for _, tensors in self._constants.values() for tensor in tensors]

    def restore(self) -> None:
        self._untouched = [(value, parts) for value, parts in self._untouched if not any(p.differs() for p in parts)]
        changeable = self._saved
        if not self._contents.are_unchanged():
            for container in filter(None, self._empty):
                container.clear()
            changeable = self._containers + changeable
        for differs, put_back, tensor, _ in changeable:
            # A CPU tensor's memory may be read-only, so it is compared first. On a GPU, to compare would be to wait.
            if (tensor is not None and not tensor.is_cpu) or differs():
                put_back()

    def close(self) -> None:
        """Restore for the last time, and drop the copies. Large values that were left alone become constants."""
        self.restore()
        for value, parts in self._untouched:
            self._constants[id(value)] = value, [part.tensor for part in parts if part.tensor is not None]
        self._saved, self._untouched = [], []
        for tensor, version in self._versions:
            if tensor._version != version:
                raise TrainingError(
                    f"the loss wrote to a large tensor of shape {list(tensor.shape)}, of which no copy is kept, so "
                    "members would see each other's writes. No step was taken: register the tensor as a buffer"
                )

    def _visit(self, value: Any, inside_object: bool) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, np.ndarray) and isinstance(value.base, Tensor):  # It may be a view of the weights.
            self._visit(value.base, inside_object)
        elif isinstance(value, Tensor | np.ndarray) or _rewinder_of(value) is not None:
            self._visit_leaf(value)
        elif isinstance(value, dict):
            self._saved.append(_save_dict(value))
            self._visit_all(value.values(), inside_object)
        elif isinstance(value, list | deque | set):
            self._saved.append(_save_collection(value))
            self._visit_all(value, inside_object)
        elif isinstance(value, tuple):
            self._visit_all(value, inside_object)
        elif isinstance(value, _HANDLES):
            self._seen.remove(id(value))  # several objects may hold it
            if inside_object:
                raise _HoldsHandle
        elif not isinstance(value, _CODE):
            self._visit_object(value, inside_object)

    def _visit_all(self, values: Collection[Any], inside_object: bool) -> None:
        self._size += len(values) / _LARGE_ITEMS
        for value in values:
            self._visit(value, inside_object)

    def _visit_module(self, module: nn.Module) -> None:
        size_before = self._size
        self._owners.append(module)
        self._saved.append(_save_dict(vars(module)))
        for name, value in vars(module).items():
            if type(value) in _ATOMS:
                continue
            if type(value) in _CONTAINERS and not value:
                self._empty.append(value)
            elif name == "_parameters" and type(value) in _CONTAINERS:
                self._visit_parameters(value)
            elif name in ("_buffers", "_parameters", "_modules"):
                self._visit(value, inside_object=False)
            else:
                self._visit_attribute(value)
        self._size = size_before  # Its own large values are dealt with.

    def _visit_attribute(self, value: Any, is_large: bool = False) -> None:
        if id(value) in self._known_constants:
            self._add_constant(*self._known_constants[id(value)])
            return
        first, size_before = len(self._saved), self._size
        self._visit(value, inside_object=False)
        if len(self._saved) > first and (is_large or self._size - size_before > 1):
            self._untouched.append((value, self._saved[first:]))

    def _add_constant(self, value: Any, tensors: list[Tensor]) -> None:
        self._seen.add(id(value))
        self._constants[id(value)] = value, tensors

    def _visit_parameters(self, parameters: dict[str, Any]) -> None:
        self._saved.append(_save_dict(parameters))
        for parameter in parameters.values():
            if parameter is None or id(parameter) in self._seen:
                continue
            is_large = parameter.numel() * parameter.itemsize > _LARGE_FROZEN_BYTES
            self._frozen_bytes += parameter.numel() * parameter.itemsize
            if is_large and self._frozen_bytes > _MOST_FROZEN_BYTES:
                self._add_constant(parameter, [] if parameter.is_inference() else [parameter])
            else:
                self._visit_attribute(parameter, is_large)

    def _visit_leaf(self, value: Any) -> None:
        self._leaves.append(value)
        if isinstance(value, Tensor):
            self._visit_tensor(value)
        elif (rewind := _rewinder_of(value)) is not None:
            self._saved.append(_Saved(lambda: True, rewind))
            self.has_generators = True
        elif value.flags.writeable:
            copy = value.copy()
            self._saved.append(_Saved(lambda: value.tobytes() != copy.tobytes(), partial(np.copyto, value, copy)))
            self._size += value.nbytes / _LARGE_BYTES

    def _visit_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_inference():
            return
        if torch._C._has_storage(tensor) and tensor.untyped_storage()._cdata not in self._searched_memory:
            self._saved.append(_save_tensor(tensor))
            self._size += tensor.nbytes / _LARGE_BYTES

    def _visit_object(self, value: object, inside_object: bool) -> None:
        first, first_leaf = len(self._saved), len(self._leaves)
        try:
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._owners.append(value)
                self._visit(attributes, inside_object=True)
            for slot in _slots_of(type(value)):
                self._has_slots = True
                self._saved.append(_save_slot(value, slot))
                self._visit(getattr(value, slot.__name__, None), inside_object=True)
        except (_HoldsHandle, RecursionError):
            del self._saved[first:], self._leaves[first_leaf:]
            self._seen -= {id(value), id(attributes)}
            if inside_object:
                raise


def _roots_of(space: Space) -> list[nn.Module]:
    return [] if space.module is None else [space.module, *copies()]


def _memory_of(space: Space) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in space.tensors}


def _same_objects(first: Collection[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _save_dict(live: dict[Any, Any]) -> _Saved:
    keys, values = list(live), list(live.values())

    def put_back() -> None:
        base = OrderedDict if isinstance(live, OrderedDict) else dict  # a subclass may forbid writes
        base.clear(live)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(live, key, value)

    def differs() -> bool:
        return not (_same_objects(live.values(), values) and _same_objects(live, keys))

    return _Saved(differs, put_back, contents=(live, dict.values(live)))


def _save_collection(live: list[Any] | deque[Any] | set[Any]) -> _Saved:
    items = list(live)

    def put_back() -> None:
        live.clear()
        refill = live.update if isinstance(live, set) else live.extend
        refill(items)

    return _Saved(lambda: not _same_objects(live, items), put_back, contents=(live,))


def _save_tensor(live: Tensor) -> _Saved:
    saved = live.detach().clone()

    def put_back() -> None:
        if live.shape != saved.shape or live.dtype != saved.dtype or 0 in live.stride():  # or an expanded view
            live.data = saved.clone()
        else:
            live.detach().copy_(saved)

    return _Saved(lambda: live.dtype != saved.dtype or not (live.is_meta or torch.equal(live, saved)), put_back, live)


def _save_slot(live: object, slot: types.MemberDescriptorType) -> _Saved:
    saved = getattr(live, slot.__name__, None)
    return _Saved(lambda: getattr(live, slot.__name__, None) is not saved, partial(slot.__set__, live, saved))


def _slots_of(kind: type) -> list[types.MemberDescriptorType]:
    homes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in homes for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def _rewinder_of(value: Any) -> Callable[[], object] | None:
    """If it is a random generator, a function that gives it its present state again."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        generator: Any = value  # The two have the same methods, for states of different types.
        return partial(generator.set_state, generator.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None
