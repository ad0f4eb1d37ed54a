"""Whether a loss still does what it did when it was traced, whatever it reads to decide that."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from es.core.batches import copy_of, raw_bytes, tensors_in
from es.core.members import KernelMode
from es.core.population import Population
from es.evaluation.calls import Caller
from es.evaluation.compile.tape import found_in, written_by
from es.evaluation.vmap.audit import storage_of
from es.evaluation.vmap.chunk import Unbatchable, eagerly
from es.evaluation.vmap.flattening import recurrent_layers, without_flattening


class DryRun(KernelMode):
    """One plain call of the loss on the mean weights, as the list of its `kernels` with all their Python arguments.

    Two calls with equal lists compute the same function of the weights, the batch and the tensors from outside.
    """

    def __init__(self, caller: Caller, population: Population, batch: Any) -> None:
        super().__init__()
        space = caller.space
        self.kernels: list[object] = []
        self._made: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id, each with the kernel that made it
        self._outside: list[Tensor] = []  # They stay alive, so that no others can take their ids.
        self._weights = {storage_of(tensor) for tensor in space.tensors}
        with caller.isolated(population) as calls, eagerly(), without_flattening(recurrent_layers(space.module)):
            calls.reset()
            batch = copy_of(batch)
            self._note(list(tensors_in(batch)))
            weights = [tensor.detach() for tensor in space.tensors]
            try:
                with self:
                    result = caller.objective(space.module, batch)
                self.kernels.append(self._describe(result))
            finally:
                for tensor, values in zip(space.tensors, weights, strict=True):
                    tensor.data = values  # An assignment to a parameter launches no kernel.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = found_in(written_by(func, args, kwargs), Tensor)
        if any(storage_of(tensor) in self._weights for tensor in written):
            raise Unbatchable("the loss writes to a parameter")
        if func is torch.ops.aten.lift_fresh.default:  # a tensor made from Python's numbers, or from an array
            fresh = args[0]
            self.kernels.append((fresh.shape, fresh.dtype, fresh.is_meta or raw_bytes(fresh).tobytes()))
        else:
            self.kernels.append((func, self._describe(args), kwargs and self._describe(list(kwargs.items()))))
        result = func(*args, **kwargs)
        self._note([result])
        return result

    def _note(self, results: list[Any]) -> None:
        for place, tensor in enumerate(found_in(results, Tensor)):
            self._made[id(tensor)] = weakref.ref(tensor), len(self.kernels) << 32 | place

    def _describe(self, item: Any) -> object:
        if isinstance(item, Tensor):
            made = self._made.get(id(item))
            if made is not None and made[0]() is item:
                return "made", made[1]
            self._outside.append(item)
            return "outside", id(item)
        if isinstance(item, list | tuple):
            return [self._describe(part) for part in item]
        return item.hex() if isinstance(item, float) else item  # so that NaN equals NaN
