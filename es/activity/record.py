"""The clean pass, which records each layer's input and output."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.gates import Gate
from es.activity.layers import NORMS, Layer, without_running_statistics
from es.activity.probes import Part
from es.activity.tape import Operand, Tape
from es.activity.trace import Step, Trace, Walk
from es.activity.written_out import unseen
from es.core.batches import tensors_in
from es.core.space.parameters import Space
from es.evaluation.compile.recorder import HIDDEN_READS
from es.evaluation.precision import HALVES
from es.evaluation.vmap.batched import name_of
from es.evaluation.vmap.chunk import eagerly


class _Record(Walk):
    def __init__(self, space: Space, tape: Tape | None) -> None:
        super().__init__(space, tape)
        self.trace = Trace(tape=tape)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super()._call(func, args, kwargs)
        self.trace.length += 1
        if isinstance(result, Tensor) and result.dtype in HALVES:
            self.trace.has_halves = True
        return result

    def _step(self, func: Any, args: Any, kwargs: Any, layer: Layer | None) -> Tensor:
        if layer is None:
            result = func(*args, **kwargs)
            self._read(args[0], self._count)
            step = Step(Gate(func, args[1:], kwargs, result is args[0]), result)
        else:
            with nullcontext() if self._tape is None else unseen():
                result = func(*args, **kwargs)
                step = Step(layer, result, bias=self._part(layer.bias, layer.bias))
                step.weight = self._part(layer.weight, None if layer.weight is None else layer.matrix)
            self._read(layer.input, self._count)
            self._read((layer.weight, layer.bias), None)
            self._tape_layer(func, args, kwargs, step)
            self._keep(layer, "input")
        self._keep(step, "output")
        self.trace.steps.append(step)
        if self._tape is not None:
            self._tape.steps.append((len(self._tape.nodes), result))
        return result

    def _keep(self, owner: Step | Layer, name: str) -> None:
        """Guard a tensor against later writes. A tape sees them coming, so then most need no copy."""

        def copy() -> None:
            setattr(owner, name, getattr(owner, name).detach().clone())

        if self._tape is None:
            copy()
        else:
            self._tape.before_a_write(getattr(owner, name), copy)

    def _tape_layer(self, func: Any, args: Any, kwargs: Any, step: Step) -> None:
        layer = step.call
        assert isinstance(layer, Layer)
        if self._tape is None or not self._tape.follows((*args, *kwargs.values())):
            return
        if func in NORMS:
            rest, kwargs = without_running_statistics(args[1:], kwargs)
            args = (layer.input, *rest)
        own = [id(tensor) for tensor, part in ((layer.weight, step.weight), (layer.bias, step.bias)) if part]
        node = self._tape.add(func, args, kwargs, step.output, fixed=own)
        node.layer = layer
        node.input = next(operand for operand in node.operands if operand.tensor is layer.input)
        node.step = self._count

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        tape = self._tape
        if tape is not None and func in HIDDEN_READS:
            tape.escape(args[:1], name_of(func))
        if tape is None or func is not F.scaled_dot_product_attention or torch.is_grad_enabled():
            return func(*args, **kwargs)
        with unseen():
            result = func(*args, **kwargs)
        if tape.follows((*args, *kwargs.values())):
            tape.add(func, args, kwargs, result)
        return result

    def _other(self, func: Any, arguments: Any) -> None:
        self._read(arguments, None)
        for tensor in tensors_in(arguments):
            if id(tensor) in self._searched:
                self.trace.stray.setdefault(self._searched[id(tensor)][0], name_of(func))

    def _read(self, values: Any, reader: int | None) -> None:
        for tensor in tensors_in(values):
            if id(tensor) in self._outputs:
                self.trace.steps[self._outputs[id(tensor)][0]].readers.append(reader)

    def _part(self, given: Tensor | None, view: Tensor | None) -> Part | None:
        if view is None or id(given) not in self._searched:
            return None
        index = self._searched[id(given)][0]
        offset = int(view.storage_offset() - self._space.tensors[index].storage_offset())
        return Part(index, tuple(view.shape), view.stride(), offset)


def record(space: Space, loss: Callable[[], Any], taped: bool = False) -> Trace:
    tape = Tape(space.tensors) if taped else None
    mode = _Record(space, tape)
    with eagerly(), nullcontext() if tape is None else tape, mode:
        value = mode.trace.value = loss()
    mode._other(record, value)
    if tape is not None and isinstance(value, Tensor):
        tape.result = Operand(value)
        if not value.is_floating_point():
            tape.escape([value], "the loss")
    return mode.trace
