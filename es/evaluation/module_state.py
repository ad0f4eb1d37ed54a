"""Undoing what a call of the loss leaves in the module, so that no member can see what another did."""

from __future__ import annotations

import io
import logging
import operator
import random
import socket
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from es.core.errors import TrainingError
from es.core.space import unperturbed
from es.core.space.parameters import Space

_LARGE_ITEMS, _LARGE_BYTES = 10_000, 2**22  # Past either, a value is probably data, and dear to copy in each step.
_LARGE_FROZEN_BYTES, _MOST_FROZEN_BYTES = 2**16, 2**25  # one frozen parameter, and all those that are ever copied
_ATOMS = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_CONTAINERS = {dict, OrderedDict, list, set}
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_HANDLES = (io.IOBase, socket.socket, threading.Thread, logging.Logger, *_LOCKS)


class _Saved(Protocol):
    def differs(self) -> bool: ...

    def restore(self) -> None: ...


class _Dict:
    def __init__(self, live: dict[Any, Any]) -> None:
        self._live, self._keys, self._values = live, list(live), list(live.values())

    def differs(self) -> bool:
        return not (_same_objects(self._live.values(), self._values) and _same_objects(self._live, self._keys))

    def restore(self) -> None:
        if self.differs():
            base = OrderedDict if isinstance(self._live, OrderedDict) else dict  # a subclass may forbid writes
            base.clear(self._live)
            for key, value in zip(self._keys, self._values, strict=True):
                base.__setitem__(self._live, key, value)


class _Collection:
    def __init__(self, live: list[Any] | deque[Any] | set[Any]) -> None:
        self._live, self._items = live, list(live)

    def differs(self) -> bool:
        return not _same_objects(self._live, self._items)

    def restore(self) -> None:
        if self.differs():
            self._live.clear()
            refill = self._live.update if isinstance(self._live, set) else self._live.extend
            refill(self._items)


class _Slots:
    def __init__(self, live: object, slots: list[Any]) -> None:
        self._live, self._slots = live, slots
        self.values = self._read()

    def _read(self) -> list[Any]:
        return [getattr(self._live, slot.__name__, None) for slot in self._slots]

    def differs(self) -> bool:
        return not _same_objects(self._read(), self.values)

    def restore(self) -> None:
        for slot, now, saved in zip(self._slots, self._read(), self.values, strict=True):
            if now is not saved:
                slot.__set__(self._live, saved)


class _Tensor:
    def __init__(self, live: Tensor) -> None:
        self.live, self._saved = live, live.detach().clone()

    def differs(self) -> bool:
        return not (self.live.is_meta or torch.equal(self.live, self._saved))

    def restore(self) -> None:
        live, saved = self.live, self._saved
        if live.is_cpu and live.dtype == saved.dtype and not self.differs():
            return  # Its memory may be read-only. On a GPU, to compare would be to wait.
        if live.shape != saved.shape or live.dtype != saved.dtype or 0 in live.stride():  # or an expanded view
            live.data = saved.clone()
        else:
            live.detach().copy_(saved)


class _Array:
    def __init__(self, live: np.ndarray) -> None:
        self._live, self._saved = live, live.copy()

    def differs(self) -> bool:
        return self._live.tobytes() != self._saved.tobytes()

    def restore(self) -> None:
        self._live[...] = self._saved


class _Generator:
    def __init__(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._write, self._saved = write, read()

    def differs(self) -> bool:
        return True

    def restore(self) -> None:
        self._write(self._saved)


class _HoldsHandle(Exception):
    """The object owns a file, a lock or a thread. Its state goes with that of the world, and must not be wound back."""


class StateKeeper:
    """Makes a `ModuleState` for each stretch of calls, and remembers which large values the loss leaves alone."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.constant: dict[int, tuple[Any, list[Tensor]]] = {}  # by id, each with the tensors in it
        self.written: set[int] = set()  # the ids of large values that are therefore copied in every stretch
        self.has_generators = False

    def save(self) -> ModuleState:
        return ModuleState(self)


class ModuleState:
    """All that a module holds besides the searched weights: buffers, and attributes with whatever is in them.

    A large attribute or frozen parameter is copied in the first stretch only, unless the loss changes it there. The
    frozen weights of a large model are never copied. A write to a tensor that has no copy is an error.
    """

    def __init__(self, keeper: StateKeeper) -> None:
        self._keeper = keeper
        self._saved: list[_Saved] = []
        self._empty: list[Any] = []  # most containers, such as a module's hooks
        self._untouched: list[tuple[Any, list[_Saved]]] = []  # large values that no call has changed so far
        self._watched: list[tuple[Tensor, int]] = []  # large tensors with no copy, and their versions
        self._seen = set(map(id, keeper.space.tensors))
        self._searched_memory = {tensor.untyped_storage()._cdata for tensor in keeper.space.tensors}
        self._frozen_bytes = 0
        self._size = 0.0  # of all that was saved, where 1 is large
        if keeper.space.module is not None:
            self._visit_all([keeper.space.module, *unperturbed.copies()], inside_object=False)

    def restore(self) -> None:
        written = self._keeper.written
        written.update(id(value) for value, parts in self._untouched if any(part.differs() for part in parts))
        self._untouched = [(value, parts) for value, parts in self._untouched if id(value) not in written]
        for container in filter(None, self._empty):
            container.clear()
        for saved in self._saved:
            saved.restore()

    def close(self) -> None:
        """Restore for the last time."""
        self.restore()
        for tensor, version in self._watched:
            if tensor._version != version:
                raise TrainingError(
                    f"the loss wrote to a large tensor of shape {list(tensor.shape)}, of which no copy is kept, so "
                    "members would see each other's writes. No step was taken: register the tensor as a buffer"
                )

    def remember_constants(self) -> None:
        keeper = self._keeper
        for value, parts in self._untouched:
            keeper.constant[id(value)] = value, [part.live for part in parts if isinstance(part, _Tensor)]
        keeper.constant = {key: held for key, held in keeper.constant.items() if key in self._seen}

    def _visit(self, value: Any, inside_object: bool) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, dict):
            self._saved.append(_Dict(value))
            self._visit_all(value.values(), inside_object)
        elif isinstance(value, list | deque | set):
            self._saved.append(_Collection(value))
            self._visit_all(value, inside_object)
        elif isinstance(value, tuple):
            self._visit_all(value, inside_object)
        elif isinstance(value, np.ndarray):
            if isinstance(value.base, Tensor):  # It may be a view of the weights.
                self._visit(value.base, inside_object)
            elif value.flags.writeable:
                self._saved.append(_Array(value))
                self._size += value.nbytes / _LARGE_BYTES
        elif (generator := _as_generator(value)) is not None:
            self._saved.append(generator)
            self._keeper.has_generators = True
        elif isinstance(value, _HANDLES):
            self._seen.remove(id(value))  # several objects may hold it
            if inside_object:
                raise _HoldsHandle
        elif not isinstance(value, _CODE):
            self._visit_object(value, inside_object)

    def _visit_all(self, values: Any, inside_object: bool) -> None:
        self._size += len(values) / _LARGE_ITEMS
        for value in values:
            self._visit(value, inside_object)

    def _visit_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        size_before = self._size
        self._saved.append(_Dict(attributes))
        for name, value in attributes.items():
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
        if id(value) in self._keeper.constant:
            self._seen.add(id(value))
            self._watched += [(tensor, tensor._version) for tensor in self._keeper.constant[id(value)][1]]
            return
        first, size_before = len(self._saved), self._size
        self._visit(value, inside_object=False)
        if len(self._saved) > first and (is_large or self._size - size_before > 1):
            self._untouched.append((value, self._saved[first:]))

    def _visit_parameters(self, parameters: dict[str, Any]) -> None:
        self._saved.append(_Dict(parameters))
        for parameter in parameters.values():
            if parameter is None or id(parameter) in self._seen:
                continue
            is_large = parameter.numel() * parameter.itemsize > _LARGE_FROZEN_BYTES
            self._frozen_bytes += parameter.numel() * parameter.itemsize
            if is_large and self._frozen_bytes > _MOST_FROZEN_BYTES:
                self._keeper.constant[id(parameter)] = parameter, [] if parameter.is_inference() else [parameter]
            self._visit_attribute(parameter, is_large)

    def _visit_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_inference():
            return
        if torch._C._has_storage(tensor) and tensor.untyped_storage()._cdata not in self._searched_memory:
            self._saved.append(_Tensor(tensor))
            self._size += tensor.nbytes / _LARGE_BYTES

    def _visit_object(self, value: object, inside_object: bool) -> None:
        first = len(self._saved)
        try:
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._visit(attributes, inside_object=True)
            if slots := _slots_of(type(value)):
                self._saved.append(saved := _Slots(value, slots))
                self._visit_all(saved.values, inside_object=True)
        except (_HoldsHandle, RecursionError):
            del self._saved[first:]
            self._seen -= {id(value), id(attributes)}
            if inside_object:
                raise


def _same_objects(first: Any, second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _slots_of(kind: type) -> list[Any]:
    homes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in homes for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def _as_generator(value: Any) -> _Generator | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return _Generator(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Generator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if type(value) is random.Random:
        return _Generator(value.getstate, value.setstate)
    return None
