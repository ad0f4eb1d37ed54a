"""The clean pass, which records each layer's input and output."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from es.activity.layers import ACTIVATIONS, LAYERS, POOLS, Activation, Layer, ParameterView, Step
from es.activity.tape import Operand, Tape, memory_of, unseen
from es.core.batches import tensors_in
from es.core.members import from_members, per_member
from es.core.space.parameters import Space
from es.evaluation.compile.recorder import HIDDEN_READS
from es.evaluation.precision import HALVES
from es.evaluation.vmap.batched import OPENED, name_of
from es.evaluation.vmap.chunk import eagerly
from es.evaluation.vmap.rules.views import CONVERSIONS, DESCRIPTIONS, RULES

_VIEWS = RULES.keys() - DESCRIPTIONS - {per_member, from_members}


@dataclass
class Trace:
    """A recorded pass. Frozen layers count as steps only if there is a tape."""

    tape: Tape | None
    steps: list[Step] = field(default_factory=list)
    layers: dict[int, Layer] = field(default_factory=dict)  # those among the steps, by their index
    other_uses: dict[int, str] = field(default_factory=dict)  # parameters that any other call read, and its name
    value: Any = None  # what the loss returned
    length: int = 0  # how many calls of torch the pass made
    has_halves: bool = False  # whether any call gave half precision


def record(space: Space, loss: Callable[[], Any], taped: bool = False) -> Trace:
    trace = Trace(Tape(space.tensors) if taped else None)
    with eagerly(), trace.tape or nullcontext(), _Recording(space, trace) as mode:
        trace.value = loss()
    mode.other_call(record, trace.value)
    if trace.tape is not None and isinstance(trace.value, Tensor):
        trace.tape.result = Operand(trace.value)
        if not trace.value.is_floating_point():
            trace.tape.escape([trace.value], "the loss")
    return trace


class StepMode(TorchFunctionMode):
    """Tells steps from other calls. The clean pass and its replays share this, so they count the same steps."""

    def __init__(self, space: Space, trace: Trace) -> None:
        super().__init__()
        self._space = space
        self._trace = trace
        # By id: searched parameters and their views, and the outputs of steps. Each has its number.
        # The tensors are held so that no other can take their ids.
        self._searched = {id(tensor): (index, tensor) for index, tensor in enumerate(space.tensors)}
        self._outputs: dict[int, tuple[int, Tensor]] = {}
        self._count = 0  # of the steps so far

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in OPENED:
            with self:
                return OPENED[func](*args, **(kwargs or {}))
        return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in DESCRIPTIONS:
            return func(*args, **kwargs)
        if (step := self._as_step(func, args, kwargs)) is not None:
            result = self._step(step, func, args, kwargs)
            self._outputs[id(result)] = (self._count, result)
            self._count += 1
            return result
        result = self._run(func, args, kwargs)
        if not (func in _VIEWS and args and self._follow_view(func, args[0], result)):
            self.other_call(func, (args, kwargs))
        return result

    def _as_step(self, func: Any, args: Any, kwargs: Any) -> Step | None:
        if torch.is_grad_enabled():
            return None
        if func in LAYERS and (layer := LAYERS[func](*args, **kwargs)) and id(layer.input) not in self._searched:
            is_searched = id(layer.weight) in self._searched or id(layer.bias) in self._searched
            return layer if is_searched or self._trace.tape is not None else None
        if func in ACTIVATIONS and args and id(args[0]) in self._outputs:
            is_unusual = list(tensors_in((args[1:], kwargs))) or (func in POOLS and kwargs.get("return_indices"))
            return None if is_unusual else Activation(func, args[1:], kwargs)
        return None

    def _follow_view(self, func: Any, source: Tensor, result: Any) -> bool:
        """Whether the result can stand for its source: as all of a step's output, or as a part of a parameter."""
        if func in CONVERSIONS and result is source:
            return True
        if id(source) in self._outputs and isinstance(result, Tensor) and result.dtype == source.dtype:
            with unseen():
                is_whole = result.is_set_to(source)  # as `x[:, 0:]` is
            if is_whole:
                self._outputs[id(result)] = (self._outputs[id(source)][0], result)
            return is_whole
        if id(source) not in self._searched:
            return False
        index = self._searched[id(source)][0]
        parameter, views = self._space.tensors[index], list(tensors_in(result))
        if not parameter.is_contiguous() or any(memory_of(view) != memory_of(parameter) for view in views):
            return False
        self._searched.update((id(view), (index, view)) for view in views)
        return True

    def _step(self, step: Step, func: Any, args: Any, kwargs: Any) -> Tensor:
        raise NotImplementedError

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def other_call(self, func: Any, arguments: Any) -> None:
        """A call that is no step has read these arguments."""


class _Recording(StepMode):
    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super()._call(func, args, kwargs)
        self._trace.length += 1
        self._trace.has_halves |= isinstance(result, Tensor) and result.dtype in HALVES
        return result

    def _step(self, step: Step, func: Any, args: Any, kwargs: Any) -> Tensor:
        tape = self._trace.tape
        step.index = self._count
        if isinstance(step, Layer):
            with nullcontext() if tape is None else unseen():  # A layer is one node of a tape, whatever its kernels.
                result = step.output = func(*args, **kwargs)
                step.weight_view = self._view(step.weight, step.matrix) if id(step.weight) in self._searched else None
                step.bias_view = self._view(step.bias, step.bias) if id(step.bias) in self._searched else None
            self._read(step.input, step)
            self._read((step.weight, step.bias), None)
            if tape is not None:
                tape.add(func, args, kwargs, result, step)
            self._keep(step, "input")
            self._trace.layers[step.index] = step
        else:
            result = step.output = func(*args, **kwargs)
            step.in_place = result is args[0]
            self._read(args[0], step)
        self._keep(step, "output")
        self._trace.steps.append(step)
        if tape is not None:
            tape.step_ends.append((len(tape.nodes), result))
        return result

    def _keep(self, step: Step, name: str) -> None:
        """Guard a tensor against later writes. A tape sees them coming, so then most need no copy."""

        def copy() -> None:
            setattr(step, name, getattr(step, name).detach().clone())

        if self._trace.tape is None:
            copy()
        else:
            self._trace.tape.before_a_write(getattr(step, name), copy)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        tape = self._trace.tape
        if tape is not None and func in HIDDEN_READS:
            tape.escape(args[:1], name_of(func))
        if tape is None or func is not F.scaled_dot_product_attention or torch.is_grad_enabled():
            return func(*args, **kwargs)
        with unseen():
            result = func(*args, **kwargs)
        tape.add(func, args, kwargs, result)
        return result

    def other_call(self, func: Any, arguments: Any) -> None:
        self._read(arguments, None)
        for tensor in tensors_in(arguments):
            if id(tensor) in self._searched:
                self._trace.other_uses.setdefault(self._searched[id(tensor)][0], name_of(func))

    def _read(self, values: Any, reader: Step | None) -> None:
        for tensor in tensors_in(values):
            if id(tensor) in self._outputs:
                self._trace.steps[self._outputs[id(tensor)][0]].readers.append(reader)

    def _view(self, given: Any, view: Any) -> ParameterView:
        index = self._searched[id(given)][0]
        offset = view.storage_offset() - self._space.tensors[index].storage_offset()
        return ParameterView(index, tuple(view.shape), view.stride(), offset)
