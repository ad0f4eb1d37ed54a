"""The record of the clean pass: which call made which tensor from which.

Tensors are told apart by their memory, so a write in place reaches all views, and a view needs no rule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.node import map_aggregate

from es.activity.layers import LAYERS, NORMS, Layer, Node, Operand, ParameterView, without_running_statistics
from es.core.batches import tensors_in
from es.core.members import KernelMode, written_by
from es.core.space.parameters import Space, extent_of, working_dtype
from es.evaluation.compile.recorder import HIDDEN_READS
from es.evaluation.precision import HALVES
from es.evaluation.vmap.batched import CallMode, memory_of, name_of
from es.evaluation.vmap.chunk import eagerly

aten = torch.ops.aten
_unseen = torch._C._DisableTorchDispatch  # A tape records no kernel in this context.
_CHECKS_OF_SHAPES = {"is_same_size", "_fused_sdp_choice", "_nested_tensor_from_mask_left_aligned"}


class Tape(KernelMode):
    """Calls `loss`, and records all its `layers`, and as `nodes` the calls that follow from searched parameters.

    If it `decomposes`, some kernels that have no local rule run as their parts, which have one.
    """

    def __init__(self, space: Space, loss: Callable[[], Any], decomposes: bool = False) -> None:
        super().__init__()
        self.space = space
        self.nodes: list[Node] = []
        self.layers: list[Layer] = []  # frozen ones too
        self.readers: dict[Node, list[Node]] = defaultdict(list)  # of each node's outputs
        self.parameters: dict[int, list[int]] = {}  # the numbers of the searched ones, by their memory
        self.other_uses: dict[int, str] = {}  # those that a call read, but not as a layer's own, and the call's name
        self.written: set[int] = set()  # the memories that nodes have overwritten
        self.length = 0  # how many calls of torch the pass made
        self.has_halves = False  # whether any gave half precision
        self.has_decomposed = False
        for index, parameter in enumerate(space.tensors):
            self.parameters.setdefault(memory_of(parameter), []).append(index)
        self._decomposes = decomposes
        self._call: Any = None  # the function of torch's that is under way
        self._writers: dict[int, Node | None] = dict.fromkeys(self.parameters)  # of all memory that needs a gradient
        self._makers: dict[int, Node] = {}  # of each tensor, by its id
        self._uncopied: dict[int, list[Operand]] = defaultdict(list)  # by their memory
        with eagerly(), self, CallMode(self._on_call):
            self.value = loss()
        self.result = Operand(self.value) if isinstance(self.value, Tensor) else None
        if self.result is not None:
            self._note_use(self.value, "the loss")

    def as_layer(self, func: Any, args: Any, kwargs: Any) -> Layer | None:
        if func not in LAYERS or _is_transformed():
            return None
        layer = LAYERS[func](*args, **kwargs)
        return None if layer is None or memory_of(layer.input) in self.parameters else layer

    def _on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._call = func
        node: Node | None = self.as_layer(func, args, kwargs)
        if func in HIDDEN_READS:  # Whoever gets the tensor's memory may write to it.
            with _unseen():
                self._copy_operands(args[0])
        if func in HIDDEN_READS or (func is F.scaled_dot_product_attention and not _is_transformed()):
            node = Node()
        result = func(*args, **kwargs) if node is None else self._as_one_node(node, func, args, kwargs)
        self._call = None
        self.length += 1
        self.has_halves |= isinstance(result, Tensor) and result.dtype in HALVES
        return result

    def _as_one_node(self, node: Node, func: Any, args: Any, kwargs: Any) -> Any:
        """Make the call, whose kernels do not go on the tape."""
        with _unseen():
            if func is F.scaled_dot_product_attention:
                node.random_state = torch.get_rng_state()
            result = func(*args, **kwargs)
            self._begin(node, func, *(without_running_statistics(args, kwargs) if func in NORMS else (args, kwargs)))
            is_followed = bool(node.sources)
            if isinstance(node, Layer):
                self._add_layer(node)
            self._end(node, None if func in HIDDEN_READS else result, is_followed)
        return result

    def _add_layer(self, layer: Layer) -> None:
        """Its own parameters are not among its sources, as `Layer.estimates` gives their gradients."""
        layer.index = len(self.layers)
        self.layers.append(layer)
        layer.weight_view = None if layer.weight is None else self._view(layer.weight, layer.matrix)
        layer.bias_view = None if layer.bias is None else self._view(layer.bias, layer.bias)
        own = {id(layer.weight_view and layer.weight), id(layer.bias_view and layer.bias)}
        layer.sources = [source for source in layer.sources if id(source.tensor) not in own]
        layer.operand = next(operand for operand in layer.operands if operand.tensor is layer.input)
        layer.after = self._writers[layer.sources[0].memory] if layer.sources else None

    def _view(self, given: Tensor, arranged: Tensor) -> ParameterView | None:
        """Where `arranged`, which is `given` or its transpose, lies in a searched parameter."""
        for index in self.parameters.get(memory_of(given), ()):
            parameter = self.space.tensors[index]
            part, whole = extent_of(given), extent_of(parameter)
            is_inside = parameter.is_contiguous() and whole.start <= part.start and part.stop <= whole.stop
            if given is parameter or (is_inside and 0 not in given.stride()):
                return ParameterView(index, tuple(arranged.shape), arranged.stride(), part.start - whole.start)
        return None

    def _note_use(self, tensor: Tensor, name: str) -> None:
        for index in self.parameters.get(memory_of(tensor), ()):
            part, whole = extent_of(tensor), extent_of(self.space.tensors[index])
            if part.start < whole.stop and whole.start < part.stop:
                self.other_uses.setdefault(index, name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            memories = map(memory_of, tensors_in((*args, *kwargs.values())))
            is_followed = not _reads_only_shapes(func) and not self._writers.keys().isdisjoint(memories)
            if is_followed and self._decomposes and func in _DECOMPOSITIONS:
                with self:
                    if (result := _DECOMPOSITIONS[func](*args, **kwargs)) is not NotImplemented:
                        self.has_decomposed = True
                        return result
            node = self._begin(Node(), func, args, kwargs) if is_followed else None
            targets = written_by(func, args, kwargs)
            for target in targets:
                self._copy_operands(target)
            result = func(*args, **kwargs)
            if node is not None:
                node.writes = bool(targets)
                self.written.update(map(memory_of, targets))
                if func is aten.native_dropout.default:
                    _as_a_product(node, result[1], args[1])
                self._end(node, targets or result)
            return result

    def _begin(self, node: Node, func: Any, args: Any, kwargs: Any) -> Node:
        def argument(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            node.operands.append(self._held(item))
            return node.operands[-1]

        node.function, node.operands = func, []
        node.args, node.kwargs = map_aggregate((args, kwargs), argument)
        node.sources = [operand for operand in node.operands if operand.memory in self._writers]
        return node

    def _end(self, node: Node, result: Any, is_followed: bool = True) -> None:
        node.outputs = [self._held(tensor) for tensor in tensors_in(result)]
        if not is_followed:
            return
        node.place = len(self.nodes)
        self.nodes.append(node)
        for operand in node.operands:
            if id(operand.tensor) in self._makers:
                self.readers[self._makers[id(operand.tensor)]].append(node)
        self._makers.update((id(output.tensor), node) for output in node.outputs)
        made, read = ({operand.memory for operand in each} for each in (node.outputs, node.operands))
        node.is_view = bool(made) and made <= read and not node.writes
        if node.is_view:
            for operand in node.operands + node.outputs:  # No value of a view's is needed, so none is copied.
                self._uncopied[operand.memory].remove(operand)
            return
        self._writers.update(dict.fromkeys(made, node))
        for source in node.sources:
            if source.memory in self.parameters:
                self._note_use(source.tensor, name_of(self._call or node.function))

    def _held(self, tensor: Tensor) -> Operand:
        operand = Operand(tensor)
        self._uncopied[operand.memory].append(operand)
        return operand

    def _copy_operands(self, target: Tensor) -> None:
        """Save the values that a write to `target` may destroy."""
        copy = cache(Tensor.clone)  # A tensor may be the operand of many calls.
        for operand in self._uncopied.pop(memory_of(target), ()):
            operand.value = copy(operand.tensor)


def _is_transformed() -> bool:
    """Whether the loss is inside autograd or a transform of its own. Only kernels are recorded there."""
    return torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()


@cache
def _reads_only_shapes(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_") or name in _CHECKS_OF_SHAPES


def _as_a_product(dropout: Node, kept: Tensor, chance: float) -> None:
    """A GPU's dropout is one kernel, which would draw another mask if it ran again."""
    factors = Operand(kept.to(dropout.operands[0].tensor.dtype) / (1 - chance) if chance < 1 else kept)
    dropout.function = aten.mul.Tensor
    dropout.args = (dropout.args[0], factors)
    dropout.operands.append(factors)


def _softmax(is_log: bool, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (x.ndim and x.numel()):
        return NotImplemented
    with _unseen():  # A softmax is the same under any shift, so this one is a constant to the tape.
        largest = x.amax(dim, keepdim=True).to(working_dtype(x.dtype))
    lowered = x - largest
    weights = lowered.exp()
    total = weights.sum(dim, keepdim=True)
    result = lowered - total.log() if is_log else weights / total
    return result if half_to_float else result.to(x.dtype)


def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """With one loss for each example. Torch's own decomposition imports SymPy, which would delay the first step."""
    if reduction or x.ndim < 2 or target.shape != (len(x), *x.shape[2:]):
        return NotImplemented
    with _unseen():
        is_ignored = target == ignored
        classes = target.long().masked_fill(is_ignored, 0).unsqueeze(1)
        unused_total = x.new_zeros(())
    losses = x.gather(1, classes).squeeze(1).neg()
    if weight is not None:
        losses = losses * weight[classes.squeeze(1)]
    return losses.masked_fill(is_ignored, 0), unused_total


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


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: partial(_softmax, False),
    aten._log_softmax.default: partial(_softmax, True),
    aten.avg_pool2d.default: _average_pool,
    aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
    aten.nll_loss_forward.default: nll_loss,
    aten.nll_loss2d_forward.default: nll_loss,
    **get_decompositions([aten.baddbmm.default]),
}
