"""A trial call that finds what the fast path would get wrong without raising an error.

The fast path sees only calls made from Python on the parameter objects. TorchScript, an extension, or a view that
was taken earlier would read the mean weights for every member. A write to a parameter would be lost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from es.batches import tensors_in
from es.evaluation.backends.vmap.batched import eagerly
from es.evaluation.backends.vmap.chunk import Unbatchable
from es.evaluation.backends.vmap.flattening import recurrent_layers, without_flattening
from es.space.parameters import Space


def _storage(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


class _PythonCalls(TorchFunctionMode):
    """Tracks which parameters the Python call under way was given, directly or as a view taken in this trial."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.names = {_storage(tensor): name for name, tensor in space.named().items()}
        self.given: set[int | None] = set()
        self.objection: Unbatchable | None = None  # kept, since the loss may catch it
        self._known = {id(tensor): tensor for tensor in space.tensors}

    def object(self, reason: str) -> NoReturn:
        self.objection = Unbatchable(reason)
        raise self.objection

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.given = {_storage(tensor) for tensor in tensors_in((args, kwargs)) if id(tensor) in self._known}
        try:
            if self.given and getattr(func, "__name__", "") == "__set__":
                self.object("the loss assigns to a parameter")
            result = func(*args, **(kwargs or {}))
            if self.given:
                self._known.update((id(view), view) for view in tensors_in(result) if _storage(view) in self.given)
            return result
        finally:
            self.given = set()


class _Kernels(TorchDispatchMode):
    """Sees every kernel, whoever launches it."""

    def __init__(self, calls: _PythonCalls) -> None:
        super().__init__()
        self._calls = calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            for place, argument in enumerate(func._schema.arguments):
                for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(argument.name)):
                    if (name := self._calls.names.get(_storage(tensor))) is None:
                        continue
                    if argument.alias_info is not None and argument.alias_info.is_write:
                        self._calls.object(f"the loss writes to {name}")
                    if _storage(tensor) not in self._calls.given:
                        self._calls.object(f"{name} is read by TorchScript, an extension or an older view of it")
            return func(*args, **kwargs)


def audit(space: Space, loss: Callable[[], Any]) -> None:
    """Call `loss` on the mean weights. Raise if its use of them cannot be batched, before any write lands."""
    calls = _PythonCalls(space)
    with eagerly(), without_flattening(recurrent_layers(space.module)), calls, _Kernels(calls):
        loss()
    if calls.objection is not None:
        raise calls.objection
