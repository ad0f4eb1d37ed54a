"""Whether a loss still does what it did when it was traced, whatever it reads to decide that.

A `DryRun` shows it for any loss, at the cost of a plain call. A `ValueWatch` only spares that call, where the loss
reaches nothing but plain Python values. So it need not understand every loss, and gives up at what it cannot see into.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import operator
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from es.core.batches import outline, raw_bytes, tensors_in
from es.core.population import Factors, Population
from es.evaluation.calls import Caller
from es.evaluation.module_state import Contents
from es.evaluation.vmap.batched import WriteGuard

_LIBRARIES = {"builtins", "collections", "math", "typing", "torch", "transformers", "peft", "es"}  # They keep no state.
_UNSEEN = {  # Names in users' code, by which Python or torch gives it values that nothing holds.
    *("open", "input", "eval", "exec", "globals", "id", "__import__"),
    *("load", "from_file", "grad", "initial_seed", "get_rng_state", "get_state"),
}
_ATOMS: tuple[type, ...] = (int, float, complex, str, bytes, range, type(None), types.CodeType, enum.Enum)
_ATOMS += (torch.dtype, torch.device, type(vars(Factors)["left"]))  # The last is a field of a namedtuple.
_DICTS = (dict, OrderedDict, defaultdict)
_MOST_VALUES = 100_000  # More would take as long to compare as a dry run does.


def batch_key(batch: Any) -> object:
    """All of a batch but the values in its tensors. An object that cannot be seen into counts by its identity."""

    def describe(leaf: Any) -> object:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return leaf.shape, leaf.dtype, leaf.tobytes()
        return type(leaf), leaf if isinstance(leaf, (*_ATOMS, np.generic)) else id(leaf)

    return outline(batch, describe)


class DryRun(WriteGuard):
    """One plain call of the loss on the mean weights, as the list of its `kernels` with all their Python arguments.

    Two calls with equal lists compute the same function of the weights, the batch and the tensors from outside.
    """

    def __init__(self, caller: Caller, population: Population, batch: Any) -> None:
        super().__init__(caller.space)
        self.kernels: list[object] = []
        self._made: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id, each with the kernel that made it
        self._outside: list[Tensor] = []  # They stay alive, so that no others can take their ids.
        with caller.isolated(population) as calls:
            loss = calls.fresh(batch)
            self._note(loss.args[1])
            self.kernels.append(self._describe(self.audit(loss)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # a tensor made from Python's numbers, or from an array
            fresh = args[0]
            self.kernels.append((fresh.shape, fresh.dtype, raw_bytes(fresh).tobytes()))
        else:
            self.kernels.append((func, self._describe(args), kwargs and self._describe(list(kwargs.items()))))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._note(result)
        return result

    def _note(self, results: Any) -> None:
        for place, tensor in enumerate(tensors_in(results)):
            self._made[id(tensor)] = weakref.ref(tensor), len(self.kernels) << 32 | place

    def _describe(self, item: Any) -> object:
        if isinstance(item, Tensor):
            made = self._made.get(id(item))
            if made is not None and made[0]() is item:
                return "made", made[1]
            self._outside.append(item)
            return "outside", id(item)
        if isinstance(item, list | tuple | Mapping):
            return [self._describe(part) for part in (item.items() if isinstance(item, Mapping) else item)]
        return item.hex() if isinstance(item, float) else item  # so that NaN equals NaN


class _Opaque(Exception):
    pass


class ValueWatch:
    """All that can be reached from `roots`. A trace reads tensors' values anew, but Python may have read a shape."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._collections: list[Collection[Any]] = []  # live views
        self._tensors: list[Tensor] = []
        self._readers: list[functools.partial[Any]] = []
        self._waiting = [*roots, nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        seen: dict[int, Any] = {}
        try:
            while self._waiting:
                value = self._waiting.pop()
                if not isinstance(value, _ATOMS) and id(value) not in seen:
                    seen[id(value)] = value
                    self._visit(value)
                if len(seen) + len(self._waiting) > _MOST_VALUES:
                    raise _Opaque
        except _Opaque:
            self.is_complete = False
            self._collections, self._readers, self._waiting = [], [], []
        else:
            self.is_complete = True
        self._contents = Contents(self._collections)
        self._shapes = list(map(Tensor.size, self._tensors))
        self._values = list(map(operator.call, self._readers))

    def holds(self) -> bool:
        if not self.is_complete or not self._contents.are_unchanged():
            return False
        if list(map(Tensor.size, self._tensors)) != self._shapes:
            return False
        return all(map(operator.is_, map(operator.call, self._readers), self._values))

    def _follow_all(self, collection: Collection[Any]) -> None:
        self._collections.append(collection)
        self._waiting.extend(collection)

    def _follow(self, read: Any, *arguments: Any) -> None:
        self._readers.append(functools.partial(read, *arguments))
        self._waiting.append(read(*arguments))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _DICTS:
            self._follow_all(value.values())
            if value:
                self._follow_all(value.keys())
        elif kind in (list, set):
            self._follow_all(value)
        elif kind in (tuple, frozenset, torch.Size):
            self._waiting.extend(value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._waiting += [getattr(value, "__self__", None), value.__func__]
        elif kind is functools.partial:
            self._waiting += [value.func, value.args, value.keywords]
        elif kind is weakref.ref:  # A recurrent layer has some.
            self._follow(value)
        elif kind is property:
            self._waiting.append(value.fget)
        elif isinstance(value, type):
            self._visit_class(value)
        elif kind is types.ModuleType:
            _require(_is_library(value.__name__))
        elif kind is types.BuiltinFunctionType:
            is_unbound = isinstance(value.__self__, types.ModuleType | type | None)
            _require(value is tuple.__new__ or (_is_library(value.__module__) and is_unbound))  # for namedtuples
        else:  # Any other maker may keep state out of sight.
            maker: object = kind.__new__
            _require(isinstance(value, Tensor | types.SimpleNamespace) or maker is object.__new__)
            _require(hasattr(value, "__dict__") and not any(vars(base).get("__slots__") for base in kind.__mro__))
            self._waiting.append(vars(value))
            self._follow(type, value)
            if isinstance(value, Tensor) and not (value.is_nested or nn.parameter.is_lazy(value)):
                self._tensors.append(value)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base.__module__ == "builtins":  # as an extension's class also says, if it names no module
                _require(vars(builtins).get(base.__name__) is base)
            elif not _is_library(base.__module__):
                self._collections.append(vars(base).values())
                self._waiting += [item for name, item in vars(base).items() if not _is_bookkeeping(name, item)]

    def _visit_function(self, function: types.FunctionType) -> None:
        is_library = _is_library(function.__globals__.get("__name__"))
        if is_library and _is_library(function.__module__) and "<locals>" not in function.__qualname__:
            return  # Else it may wrap something of the user's.
        for part in ("__code__", "__defaults__", "__kwdefaults__", "__dict__"):  # A notebook's reload replaces them.
            self._follow(getattr, function, part)
        for cell in function.__closure__ or ():
            self._follow(_contents_of, cell)
        if not is_library:
            steps = list(_instructions(function.__code__))
            names = {step.argval for step in steps if step.opcode in dis.hasname}
            _require(_UNSEEN.isdisjoint(names) and all(step.opname != "IMPORT_NAME" for step in steps))
            for name in _global_names(function):
                self._follow(function.__globals__.get, name)
                if isinstance(module := function.__globals__.get(name), types.ModuleType):
                    for attribute in names & vars(module).keys():
                        self._follow(vars(module).get, attribute)


class PartialWatch(ValueWatch):
    """It passes over what it cannot see into."""

    def _visit(self, value: Any) -> None:
        with suppress(_Opaque):
            super()._visit(value)


def _require(condition: bool) -> None:
    if not condition:
        raise _Opaque


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_bookkeeping(name: str, item: Any) -> bool:
    """What Python itself puts in a class."""
    return name == "_abc_impl" or (name.startswith("__") and not callable(item))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of its inner functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _global_names(function: types.FunctionType) -> set[str]:
    return {step.argval for step in _instructions(function.__code__) if step.opname == "LOAD_GLOBAL"}


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def held_by(function: Any) -> list[Any]:
    """The values that a callable holds directly: in its closure, globals, defaults, bound arguments or attributes."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *held_by(function.func)]
    if isinstance(function, types.MethodType):
        return held_by(function.__self__) + held_by(function.__func__)
    if not isinstance(function, types.FunctionType):
        return list(getattr(function, "__dict__", {}).values())
    return [
        *map(_contents_of, function.__closure__ or ()),
        *map(function.__globals__.get, _global_names(function)),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]
