"""Which call made which tensor from which, in the clean pass. Only what follows from searched parameters is kept.

Tensors are told apart by their memory, so a write in place reaches all views, and a view needs no rule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from es.activity.layers import NORMS, Layer, Step, without_running_statistics
from es.core.batches import tensors_in
from es.core.members import KernelMode, written_by
from es.core.space.parameters import working_dtype

aten = torch.ops.aten
unseen = torch._C._DisableTorchDispatch  # A tape records no kernel in this context.
_CHECKS_OF_SHAPES = {"is_same_size", "_fused_sdp_choice", "_nested_tensor_from_mask_left_aligned"}
_OVERLAPPING_VIEWS = {aten.unfold.default, aten.as_strided.default}
_UNREDUCED = 0  # as the `reduction` of a kernel


def memory_of(tensor: Tensor) -> int:
    """A sparse or nested tensor is a memory of its own."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def plain_name(function: Any) -> str:
    """The same for all forms of a kernel, such as the one that works in place."""
    return function.__name__.partition(".")[0].rstrip("_")


class Operand:
    """A tensor as one call met it. `value` becomes a copy before anything overwrites the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # It is held so that no other can take its memory or its id.
        self.value = tensor
        self.memory = memory_of(tensor)

    def copy(self) -> None:
        self.value = self.value.clone()


@dataclass(eq=False)
class Node:
    """One call: a kernel, or the whole of a layer or an attention."""

    function: Any
    args: tuple[Any, ...]  # with operands for tensors
    kwargs: dict[str, Any]
    operands: list[Operand]
    sources: list[Operand]  # the operands that need a gradient
    outputs: list[Operand] = field(default_factory=list)
    is_view: bool = False
    writes: bool = False  # whether its output is an operand, overwritten
    layer: Layer | None = None
    input: Operand | None = None  # what the layer was applied to
    after: Node | None = None  # the call that made the layer's first source

    def again(self, value_of: Callable[[Operand], Tensor]) -> Any:
        def argument(item: Any) -> Any:
            return value_of(item) if isinstance(item, Operand) else item

        args, kwargs = map_aggregate((self.args, self.kwargs), argument)
        return self.function(*args, **kwargs)

    def moved(self, source: Operand, value: Tensor) -> Any:
        """The call's result with `value` for one operand, in at least its precision. It may overwrite `value`."""

        def value_of(operand: Operand) -> Tensor:
            if operand is source:
                return value
            clean = operand.value
            if clean.is_floating_point():
                clean = clean.to(torch.promote_types(clean.dtype, value.dtype))
            return clean.clone() if self.writes and operand is self.args[0] else clean

        return self.again(value_of)


class Tape(KernelMode):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.step_ends: list[tuple[int, Tensor]] = []  # for each step: the nodes up to its end, and its output
        self.result: Operand | None = None
        self.parameters = {memory_of(parameter) for parameter in parameters}
        self.escaped: dict[int, str] = {}  # memory that was read where the tape cannot follow, and by what
        self.written: set[int] = set()
        self.has_decomposed = False
        self._makers: dict[int, Node | None] = dict.fromkeys(self.parameters)  # of all memory that needs a gradient
        self._copiers: dict[int, list[Callable[[], None]]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            is_followed = not _reads_only_shapes(func) and self._follows(args, kwargs)
            if is_followed and func in _DECOMPOSITIONS:
                with self:
                    if (result := _DECOMPOSITIONS[func](*args, **kwargs)) is not NotImplemented:
                        self.has_decomposed = True
                        return result
            node = self._begin(func, args, kwargs) if is_followed else None
            targets = written_by(func, args, kwargs)
            for target in targets:
                self._copy_all(memory_of(target))
            result = func(*args, **kwargs)
            if node is None:
                return result
            node.writes = bool(targets)
            self.written.update(map(memory_of, targets))
            if func is aten.native_dropout.default:
                _as_a_product(node, result[1], args[1])
            self._end(node, targets or result)
            if not node.outputs or (node.is_view and _confuses_elements(node)):
                self.escape([source.tensor for source in node.sources], func.overloadpacket.__name__)
            return result

    def add(self, func: Any, args: Any, kwargs: Any, result: Tensor, layer: Layer | None = None) -> None:
        """Record a call that has run unseen, and has written nothing."""
        if not self._follows(args, kwargs):
            return
        if func in NORMS:
            rest, kwargs = without_running_statistics(args[1:], kwargs)
            args = (args[0], *rest)
        node = self._begin(func, args, kwargs)
        if layer is not None:  # Its own parameters get their gradients from `Layer.estimates`.
            own = {id(layer.weight_view and layer.weight), id(layer.bias_view and layer.bias)}
            node.sources = [source for source in node.sources if id(source.tensor) not in own]
            node.layer = layer
            node.input = next(operand for operand in node.operands if operand.tensor is layer.input)
            node.after = self._makers[node.sources[0].memory] if node.sources else None
        self._end(node, result)

    def before_a_write(self, tensor: Tensor, copy: Callable[[], None]) -> None:
        self._copiers[memory_of(tensor)].append(copy)

    def escape(self, tensors: Iterable[Tensor], reader: str) -> None:
        """The tensors are read where the tape cannot follow. Whoever reads them may write to them too."""
        for memory in map(memory_of, tensors):
            self._copy_all(memory)
            if memory in self._makers:
                self.escaped.setdefault(memory, reader)

    def rerun(self, step: Step, output: Tensor) -> Tensor:
        """What the loss returns if a step gives `output`. Only the calls that follow from it are made."""
        assert self.result is not None
        start, clean = self.step_ends[step.index]
        moved = {id(clean): output}
        last_reads = {id(operand.tensor): node for node in self.nodes[start:] for operand in node.operands}
        last_reads.pop(id(self.result.tensor), None)
        for node in self.nodes[start:]:
            keys = [id(operand.tensor) for operand in node.operands]
            if moved.keys().isdisjoint(keys):
                continue
            result = node.again(lambda operand: moved.get(id(operand.tensor), operand.value))
            moved.update(zip((id(output.tensor) for output in node.outputs), tensors_in(result), strict=False))
            for key in keys:
                if last_reads.get(key) is node:
                    moved.pop(key, None)
        return moved.get(id(self.result.tensor), self.result.value)

    def _follows(self, args: Any, kwargs: Any) -> bool:
        """Whether any argument follows from a searched parameter."""
        return any(memory_of(tensor) in self._makers for tensor in tensors_in((*args, *kwargs.values())))

    def _copy_all(self, memory: int) -> None:
        with unseen():
            for copy in self._copiers.pop(memory, ()):
                copy()

    def _begin(self, func: Any, args: Any, kwargs: Any) -> Node:
        operands: list[Operand] = []

        def argument(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            operands.append(operand := Operand(item))
            self._copiers[operand.memory].append(operand.copy)
            return operand

        args, kwargs = map_aggregate((args, kwargs), argument)
        return Node(func, args, kwargs, operands, [operand for operand in operands if operand.memory in self._makers])

    def _end(self, node: Node, result: Any) -> None:
        node.outputs = [Operand(tensor) for tensor in tensors_in(result)]
        read = {operand.memory for operand in node.operands}
        node.is_view = not node.writes and all(output.memory in read for output in node.outputs)
        if node.is_view:
            for operand in node.operands:  # No value of a view's is needed, so none is copied.
                self._copiers[operand.memory].remove(operand.copy)
        else:
            self._makers.update((output.memory, node) for output in node.outputs)
        self.nodes.append(node)


@cache
def _reads_only_shapes(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_") or name in _CHECKS_OF_SHAPES


def _confuses_elements(view: Node) -> bool:
    """Whether a view's elements overlap, or are of another type than its memory's."""
    dtype = view.operands[0].tensor.dtype
    return view.function in _OVERLAPPING_VIEWS or any(output.tensor.dtype != dtype for output in view.outputs)


def _as_a_product(dropout: Node, kept: Tensor, chance: float) -> None:
    """A GPU's dropout is one kernel, which would draw another mask if it ran again."""
    factors = Operand(kept.to(dropout.operands[0].tensor.dtype) / (1 - chance) if chance < 1 else kept)
    dropout.function = aten.mul.Tensor
    dropout.args = (dropout.args[0], factors)
    dropout.operands.append(factors)


def _softmax(is_log: bool, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (x.ndim and x.numel()):
        return NotImplemented
    with unseen():  # A softmax is the same under any shift, so this one is a constant to the tape.
        largest = x.amax(dim, keepdim=True).to(working_dtype(x.dtype))
    lowered = x - largest
    weights = lowered.exp()
    total = weights.sum(dim, keepdim=True)
    result = lowered - total.log() if is_log else weights / total
    return result if half_to_float else result.to(x.dtype)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if reduction != _UNREDUCED or x.ndim < 2 or target.shape != (len(x), *x.shape[2:]):
        return NotImplemented
    is_ignored = target == ignored
    classes = target.long().masked_fill(is_ignored, 0)
    losses = x.gather(1, classes.unsqueeze(1)).squeeze(1).neg()
    if weight is not None:
        losses = losses * weight[classes]
    return losses.masked_fill(is_ignored, 0), x.new_zeros(())  # The second is the total weight, which nothing reads.


def _added_product(added: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left.bmm(right) if alpha == 1 else left.bmm(right) * alpha
    if beta == 0:  # Torch then ignores even a NaN.
        return product
    return product + (added if beta == 1 else added * beta)


def _average_pool(x: Tensor, kernel: list[int], stride: list[int] | None = None, *unusual: Any) -> Any:
    """Only where the windows do not overlap, and the layout is plain: a later view may need any other."""
    if unusual or not x.is_contiguous() or (stride and list(stride) != list(kernel)):
        return NotImplemented
    height, width = kernel[0], kernel[-1]
    tiled = x[..., : x.shape[-2] // height * height, : x.shape[-1] // width * width]
    return tiled.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).mean((-3, -1)).contiguous()


def _adaptive_average_pool(x: Tensor, size: list[int]) -> Any:
    if 0 in size or x.shape[-2] % size[0] or x.shape[-1] % size[1]:
        return NotImplemented
    return _average_pool(x, [x.shape[-2] // size[0], x.shape[-1] // size[1]])


# Kernels that a tape runs as their definitions, because there is a rule for each part of those.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: partial(_softmax, False),
    aten._log_softmax.default: partial(_softmax, True),
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.baddbmm.default: _added_product,
    aten.avg_pool2d.default: _average_pool,
    aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
}
