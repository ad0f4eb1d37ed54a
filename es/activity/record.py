"""The clean pass, which records each layer's input and output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from es.activity.layers import GATES, LAYERS, NORMS, POOLS, Gate, Layer, sum_to, without_running_statistics
from es.activity.probes import Estimate, Part
from es.activity.tape import Operand, Tape, unseen
from es.core.batches import tensors_in
from es.core.members import from_members, per_member
from es.core.space.parameters import Space
from es.evaluation.compile.recorder import HIDDEN_READS
from es.evaluation.precision import HALVES, widened
from es.evaluation.vmap.batched import OPENED, name_of
from es.evaluation.vmap.chunk import eagerly
from es.evaluation.vmap.rules import views

_DESCRIPTIONS, _CONVERSIONS = set(views.DESCRIPTIONS), set(views.CONVERSIONS)
_VIEWS = set(views.RULES) - _DESCRIPTIONS - {per_member, from_members}


@dataclass
class Step:
    """One recorded call: a layer, or a gate on the output of a step. Frozen layers count only if there is a tape."""

    call: Layer | Gate
    output: Tensor  # as it was before any later write
    weight: Part | None = None
    bias: Part | None = None
    readers: list[int | None] = field(default_factory=list)  # of the output: steps, or None for any other call

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.weight, self.bias) if part is not None]

    @property
    def in_place(self) -> bool:
        return isinstance(self.call, Gate) and self.call.in_place

    @property
    def only_reader(self) -> int | None:
        return self.readers[0] if len(self.readers) == 1 else None

    def estimates(self, credit: Tensor, finite: bool) -> Iterator[Estimate]:
        """The gradients of a layer's parameters, from that of its output."""
        layer = self.call
        assert isinstance(layer, Layer)
        x = layer.input
        if not finite:  # An example that failed gets no credit, and must not spoil the others'.
            credit, x = credit.nan_to_num(0, 0, 0), x.nan_to_num(0, 0, 0)
        if self.weight is not None:
            if layer.fan_in > 1:  # This product is as dear as the layer's own, so it has the same precision.
                gradient = layer.gradient(x.to(self.output.dtype), credit.to(self.output.dtype))
            else:
                gradient = layer.gradient(widened(x), credit)
            yield Estimate(self.weight, widened(gradient), layer.rows and partial(layer.rows, x))
        if self.bias is not None and layer.bias is not None:
            yield Estimate(self.bias, sum_to(credit, layer.channel, layer.bias))


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    stray: dict[int, str] = field(default_factory=dict)  # parameters that a call with no rule read, and its name
    value: Any = None  # what the loss returned
    tape: Tape | None = None
    length: int = 0  # how many calls of torch the pass made
    has_halves: bool = False  # whether any call gave half precision


class Walk(TorchFunctionMode):
    """Tells steps from other calls. The clean pass and its replays share this, so they count the same steps."""

    def __init__(self, space: Space, tape: Tape | None) -> None:
        super().__init__()
        self._space = space
        self._tape = tape
        # By id. The tensors are held so that no other can take their ids.
        self._searched = {id(tensor): (index, tensor) for index, tensor in enumerate(space.tensors)}
        self._outputs: dict[int, tuple[int, Tensor]] = {}
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in OPENED:
            with self:
                return OPENED[func](*args, **(kwargs or {}))
        return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _DESCRIPTIONS:
            return func(*args, **kwargs)
        searched, plain = self._searched, not torch.is_grad_enabled()
        layer = LAYERS[func](*args, **kwargs) if plain and func in LAYERS else None
        if layer and not self._is_step(layer):
            layer = None
        if layer or (plain and func in GATES and self._is_gate(func, args, kwargs)):
            result = self._step(func, args, kwargs, layer)
            self._outputs[id(result)] = (self._count, result)
            self._count += 1
            return result
        result = self._run(func, args, kwargs)
        if func in _CONVERSIONS and result is args[0]:
            return result
        if self._tape is not None and args and id(args[0]) in self._outputs and _is_alias(func, args[0], result):
            self._outputs[id(result)] = (self._outputs[id(args[0])][0], result)
            return result
        if func in _VIEWS and args and id(args[0]) in searched and self._note_views(args[0], result):
            return result
        self._other(func, (args, kwargs))
        return result

    def _is_step(self, layer: Layer) -> bool:
        if id(layer.input) in self._searched:
            return False
        return self._tape is not None or not self._searched.keys().isdisjoint((id(layer.weight), id(layer.bias)))

    def _is_gate(self, func: Any, args: Any, kwargs: Any) -> bool:
        if not args or id(args[0]) not in self._outputs or any(True for _ in tensors_in((args[1:], kwargs))):
            return False
        return func not in POOLS or not kwargs.get("return_indices")

    def _note_views(self, source: Tensor, result: Any) -> bool:
        index = self._searched[id(source)][0]
        parameter, found = self._space.tensors[index], list(tensors_in(result))
        place = parameter.untyped_storage()._cdata
        if not parameter.is_contiguous() or any(view.untyped_storage()._cdata != place for view in found):
            return False
        self._searched.update((id(view), (index, view)) for view in found)
        return True

    def _step(self, func: Any, args: Any, kwargs: Any, layer: Layer | None) -> Tensor:
        raise NotImplementedError

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _other(self, func: Any, arguments: Any) -> None:
        pass


def _is_alias(func: Any, source: Tensor, result: Any) -> bool:
    """Whether a view is all of its source, as `x[:, 0:]` is."""
    if func not in _VIEWS or not isinstance(result, Tensor) or result.dtype != source.dtype:
        return False
    with unseen():
        return result.is_set_to(source)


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
