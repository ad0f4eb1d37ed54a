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

from es.space.parameters import Space

_LARGE_ITEMS, _LARGE_BYTES = 10_000, 2**22  # Past either, a value is probably data, and dear to copy in each step.
_ATOMS = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_CONTAINERS = {dict, OrderedDict, list, set}
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
HANDLES = (io.IOBase, socket.socket, threading.Thread, logging.Logger, *_LOCKS)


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
        self._live, self._saved = live, live.detach().clone()

    def differs(self) -> bool:
        return not (self._live.is_meta or torch.equal(self._live, self._saved))

    def restore(self) -> None:
        live, saved = self._live, self._saved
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

    def __init__(self, space: Space, notify: Callable[[str], None]) -> None:
        self.space, self.notify = space, notify
        self.constant: dict[int, Any] = {}  # by id
        self.written: dict[int, Tensor] = {}  # large tensors that were taken for constant, and were not
        self.has_generators = False

    def save(self) -> ModuleState:
        return ModuleState(self)


class ModuleState:
    """All that a module holds besides the searched weights: buffers, and attributes with whatever is in them.

    A large attribute is copied in the first stretch only, unless the loss changes it there. A large frozen parameter
    is not copied until the loss has been seen to write to it.
    """

    def __init__(self, keeper: StateKeeper) -> None:
        self._keeper = keeper
        self._saved: list[_Saved] = []
        self._empty: list[Any] = []  # most containers, such as a module's hooks
        self._untouched: list[tuple[Any, list[_Saved]]] = []  # large values that no call has changed so far
        self._watched: list[tuple[Tensor, int]] = []  # large tensors with no copy, and their versions
        self._seen = set(map(id, keeper.space.tensors))
        self._searched_memory = {tensor.untyped_storage()._cdata for tensor in keeper.space.tensors}
        self._size = 0.0  # of all that was saved, where 1 is large
        if keeper.space.module is not None:
            self._visit(keeper.space.module, inside_object=False)

    def restore(self) -> None:
        self._untouched = [(value, parts) for value, parts in self._untouched if not any(p.differs() for p in parts)]
        for container in filter(None, self._empty):
            container.clear()
        for saved in self._saved:
            saved.restore()

    def close(self) -> None:
        """Restore for the last time."""
        self.restore()
        keeper = self._keeper
        keeper.constant = {id(value): value for value, _ in self._untouched}
        for tensor, version in self._watched:
            if tensor._version != version:
                keeper.written[id(tensor)] = tensor
                keeper.notify(
                    f"the loss wrote to a tensor of shape {list(tensor.shape)} that was taken for constant, so members "
                    "saw each other's writes. From now on they are undone: make it a buffer to have that from the start"
                )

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
        elif isinstance(value, HANDLES):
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
            elif name in ("_buffers", "_parameters", "_modules"):
                self._visit(value, inside_object=False)
            else:
                self._visit_attribute(value)
        self._size = size_before  # Its own large values are dealt with.

    def _visit_attribute(self, value: Any) -> None:
        keeper = self._keeper
        if id(value) in keeper.constant and id(value) not in keeper.written:
            self._untouched.append((value, []))
            if isinstance(value, Tensor):
                self._watched.append((value, value._version))
            return
        first, size_before = len(self._saved), self._size
        self._visit(value, inside_object=False)
        if self._size - size_before > 1:
            self._untouched.append((value, self._saved[first:]))

    def _visit_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_inference():
            return
        if not torch._C._has_storage(tensor) or tensor.untyped_storage()._cdata in self._searched_memory:
            return
        is_large_weight = isinstance(tensor, nn.Parameter) and tensor.nbytes > _LARGE_BYTES // 64
        if is_large_weight and id(tensor) not in self._keeper.written:
            self._watched.append((tensor, tensor._version))
        else:
            self._saved.append(_Tensor(tensor))
            self._size += tensor.nbytes / _LARGE_BYTES

    def _visit_object(self, value: object, inside_object: bool) -> None:
        first = len(self._saved)
        try:
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._visit(attributes, inside_object=True)
            if slots := slots_of(type(value)):
                self._saved.append(saved := _Slots(value, slots))
                self._visit_all(saved.values, inside_object=True)
        except (_HoldsHandle, RecursionError):
            del self._saved[first:]
            self._seen -= {id(value), id(attributes)}
            if inside_object:
                raise


def _same_objects(first: Any, second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def slots_of(kind: type) -> list[Any]:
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
