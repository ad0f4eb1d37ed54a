"""Finding the uses of the weights that a fast path would get wrong without raising an error.

A fast path sees only calls made from Python on the parameter objects. TorchScript, an extension, or a view that
was taken earlier would read the mean weights for every member. A write to a parameter would be lost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from es.core.batches import tensors_in
from es.core.members import KernelMode
from es.core.space.parameters import Space
from es.evaluation.vmap.chunk import Unbatchable, eagerly
from es.evaluation.vmap.flattening import recurrent_layers, without_flattening

_FROM_NUMPY = torch.ops.aten.lift_fresh.default


def storage_of(tensor: torch.Tensor) -> int | None:
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


class Audit(KernelMode):
    """Sees every kernel, whoever launches it, and objects to one that touches weights which it was not `given`."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.names = {storage_of(tensor): name for name, tensor in zip(space.names, space.tensors, strict=True)}
        self.given: set[int | None] = set()  # the storages that the Python call under way may read
        self.is_paused = False
        self.objection: Unbatchable | None = None  # kept, since the loss may catch it

    def object(self, reason: str) -> NoReturn:
        self.objection = Unbatchable(reason)
        raise self.objection

    def check_is_no_weight(self, tensor: torch.Tensor) -> None:
        if (name := self.names.get(storage_of(tensor))) is not None:
            self.object(f"{name} is read by TorchScript, an extension or an older view of it")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _FROM_NUMPY and not torch._C._len_torch_dispatch_stack():
            return args[0]  # It reads nothing, no recorder waits for it, and an environment's loop is full of it.
        if self.is_paused:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            for place, argument in enumerate(func._schema.arguments):
                is_written = argument.alias_info is not None and argument.alias_info.is_write
                for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(argument.name)):
                    if is_written and storage_of(tensor) in self.names:
                        self.object(f"the loss writes to {self.names[storage_of(tensor)]}")
                    if storage_of(tensor) not in self.given:
                        self.check_is_no_weight(tensor)
            return func(*args, **kwargs)


class _PythonCalls(TorchFunctionMode):
    """Tells the audit which parameters the call under way was given, directly or as a view taken in this trial."""

    def __init__(self, space: Space, audit: Audit) -> None:
        super().__init__()
        self._audit = audit
        self._known = {id(tensor): tensor for tensor in space.tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {storage_of(tensor) for tensor in tensors_in((args, kwargs)) if id(tensor) in self._known}
        if given and getattr(func, "__name__", "") == "__set__":
            self._audit.object("the loss assigns to a parameter")
        self._audit.given = given
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self._audit.given = set()
        if given:
            self._known.update((id(view), view) for view in tensors_in(result) if storage_of(view) in given)
        return result


def audit(space: Space, loss: Callable[[], Any]) -> None:
    """Call `loss` on the mean weights. Raise if it uses them in such a way, before any write lands."""
    kernels = Audit(space)
    with eagerly(), without_flattening(recurrent_layers(space.module)), _PythonCalls(space, kernels), kernels:
        loss()
    if kernels.objection is not None:
        raise kernels.objection
