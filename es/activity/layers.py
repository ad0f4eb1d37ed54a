"""The calls that a recorded pass is made of.

A layer is linear in its weight, so the weight's gradient is a product of its output's gradient G with its input X.
Each function in `LAYERS` takes the arguments of a function of torch's, and gives None for a call that is no layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate

from es.evaluation.precision import widened
from es.evaluation.vmap.batched import memory_of
from es.evaluation.vmap.rules.convolution import for_each_axis

_SAMPLED_IMAGES = 8  # whose patches stand for a convolution's input in whitening


class ParameterView(NamedTuple):
    """A searched parameter, or a transpose or slice of one, as arguments of `as_strided`."""

    parameter: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def whole(cls, parameter: int, tensor: Tensor) -> ParameterView:
        return cls(parameter, tuple(tensor.shape), tensor.stride(), 0)


class Estimate(NamedTuple):
    """One use's share of a parameter's gradient."""

    view: ParameterView
    gradient: Tensor  # of the view's shape, in new memory
    inputs: Callable[[], Tensor] | None = None  # some rows [n, fan-in] of what a matrix was applied to


class Windows(NamedTuple):
    """Which inputs of a convolution each output reads. Every field has a value for each spatial axis."""

    kernel: Sequence[int]
    strides: list[int]
    gaps: list[int]  # the dilation
    sides: list[tuple[int, int]]  # the padding, before and after

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, [side for pair in reversed(self.sides) for side in pair])

    def unpadded(self, x: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(self.sides, 2):
            x = x.narrow(axis, before, x.shape[axis] - before - after)
        return x

    def patches(self, padded: Tensor) -> Tensor:
        """A view: [examples, *places, channels, *kernel]."""
        for axis, (size, stride, gap) in enumerate(zip(self.kernel, self.strides, self.gaps, strict=True), 2):
            padded = padded.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
        return padded.movedim(1, 1 + len(self.kernel))


class Operand:
    """A tensor as one call met it. `value` becomes a copy before anything overwrites the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # It is held so that no other can take its memory or its id.
        self.value = tensor
        self.memory = memory_of(tensor)


class Node:
    """One call: a kernel, or the whole of a layer or an attention. The tape fills it in."""

    function: Any
    args: tuple[Any, ...]  # with operands for tensors
    kwargs: dict[str, Any]
    operands: list[Operand]
    sources: list[Operand]  # the operands that need a gradient
    outputs: list[Operand]  # none if it hands values to Python
    place: int  # among the tape's nodes
    is_view = False
    writes = False  # whether its output is an operand, overwritten
    random_state: Tensor | None = None  # of torch's generator before an attention, which may have dropout

    @property
    def output(self) -> Tensor:
        return self.outputs[0].value

    @property
    def name(self) -> str:
        """The same for all forms of a kernel, such as the one that works in place."""
        return self.function.__name__.partition(".")[0].strip("_")

    def again(self, value_of: Callable[[Operand], Tensor], function: Any = None) -> Any:
        """Make the call on other values, and with another function if one is given."""
        args, kwargs = map_aggregate((self.args, self.kwargs), lambda x: value_of(x) if isinstance(x, Operand) else x)
        return (function or self.function)(*args, **kwargs)

    def moved(self, source: Operand, value: Tensor, function: Any = None) -> Any:
        """The call's result with `value` for one operand, in at least its precision. It may overwrite `value`."""

        def value_of(operand: Operand) -> Tensor:
            if operand is source:
                return value
            clean = operand.value
            if clean.is_floating_point():
                clean = clean.to(torch.promote_types(clean.dtype, value.dtype))
            return clean.clone() if self.writes and operand is self.args[0] else clean

        return self.again(value_of, function)


@dataclass(eq=False)
class Layer(Node):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    channel: int  # the output's dimension that runs over units: 1 or -1
    gradient: Callable[[Tensor, Tensor], Tensor]  # (X, G) -> the gradient of `matrix`
    fan_in: int = 1  # multiplications for each output
    rows: Callable[[Tensor], Tensor] | None = None  # X -> rows [n, fan_in] of it
    dense: bool = False  # the output is `X matrix^T + bias`
    transposed: bool = False
    windows: Windows | None = None  # of a convolution that is a dense layer on patches
    weight_view: ParameterView | None = None  # of `matrix`, if that is searched
    bias_view: ParameterView | None = None
    index: int = field(init=False)  # among the tape's layers
    operand: Operand = field(init=False)  # that of `input`
    after: Node | None = None  # the call that made its first source

    @property
    def matrix(self) -> Tensor:
        """The weight with its outputs first."""
        assert self.weight is not None
        return self.weight.detach().T if self.transposed else self.weight.detach()

    @property
    def units(self) -> int:
        return self.output.shape[self.channel]

    @property
    def parameters(self) -> list[int]:
        """The numbers of those that are searched."""
        return [view.parameter for view in (self.weight_view, self.bias_view) if view is not None]

    def estimates(self, gradient: Tensor, is_finite: bool) -> Iterator[Estimate]:
        """For its searched parameters, from the gradient of its output."""
        x = self.operand.value
        if not is_finite:  # An example that failed counts for nothing, and must not spoil the others.
            gradient, x = gradient.nan_to_num(0, 0, 0), x.nan_to_num(0, 0, 0)
        if self.weight_view is not None:
            if self.fan_in > 1:  # This product is as dear as the layer's own, so it has the same precision.
                found = self.gradient(x.to(self.output.dtype), gradient.to(self.output.dtype))
            else:
                found = self.gradient(widened(x), gradient)
            yield Estimate(self.weight_view, widened(found), self.rows and partial(self.rows, x))
        if self.bias_view is not None and self.bias is not None:
            yield Estimate(self.bias_view, _sum_to(gradient, self.channel, self.bias))


def _sum_to(values: Tensor, channel: int, like: Tensor) -> Tensor:
    """Sum over all but the units, into new memory."""
    return values.movedim(channel, -1).reshape(-1, like.numel()).sum(0).view(like.shape)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Layer | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != (weight.shape[transposed],)):
        return None
    return Layer(input, weight, bias, -1, lambda x, g: _flat(g).T @ _flat(x), input.shape[-1], _flat, True, transposed)


def matmul(input: Any = None, other: Any = None, **unusual: Any) -> Layer | None:
    plain = not unusual and isinstance(input, Tensor) and isinstance(other, Tensor)
    return linear(input, other, transposed=True) if plain else None


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **unusual: Any) -> Layer | None:
    return None if unusual else linear(mat1, mat2, input, transposed=True)


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None, **_: Any
) -> Layer | None:
    """The strategy holds a padding row still."""

    def gradient(tokens: Tensor, g: Tensor) -> Tensor:  # index_add_ would not repeat its bits on a GPU
        return g.new_zeros(weight.shape).index_put_((tokens.flatten().long(),), _flat(g), accumulate=True)

    return Layer(input, weight, None, -1, gradient) if max_norm is None else None


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = None,
) -> Layer | None:
    """With `output_padding`, a transposed one."""
    if input.ndim != weight.ndim:
        return None
    kernel, transposed = weight.shape[2:], output_padding is not None
    each = partial(for_each_axis, dimensions=len(kernel))
    if padding == "same":
        reaches = [gap * (size - 1) for gap, size in zip(each(dilation), kernel, strict=True)]
        sides = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        sides = [(side, side) for side in each(0 if padding == "valid" else padding)]
    windows = Windows(kernel, each(stride), each(dilation), sides)
    fan_in = math.prod(weight.shape[1:])

    def gradient(x: Tensor, g: Tensor) -> Tensor:
        x, pads = (windows.padded(x), 0) if isinstance(padding, str) else (x, padding)
        geometry = each(stride), each(pads), each(dilation), transposed, each(output_padding or 0), groups
        like = weight.detach().to(g.dtype)
        return torch.ops.aten.convolution_backward(g, x, like, None, *geometry, (False, True, False))[1]

    def rows(x: Tensor) -> Tensor:
        return windows.patches(windows.padded(x[:_SAMPLED_IMAGES])).reshape(-1, fan_in)

    if transposed:
        return Layer(input, weight, bias, 1, gradient, fan_in)
    return Layer(input, weight, bias, 1, gradient, fan_in, rows, windows=windows if groups == 1 else None)


def transposed_convolution(input: Tensor, weight: Tensor, *args: Any, **options: Any) -> Layer | None:
    named = dict(zip(("bias", "stride", "padding", "output_padding", "groups", "dilation"), args, strict=False))
    options = {"output_padding": 0} | named | options
    return convolution(input, weight, **options)


def norm(function: Callable[..., Tensor], channel: int, input: Tensor, *args: Any, **options: Any) -> Layer | None:
    """Torch passes a norm's weight and bias on by name."""
    if "weight" not in options:
        return None
    weight, bias = options["weight"], options.get("bias")
    (_, *rest), options = without_running_statistics((input, *args), options)
    plain = options | dict.fromkeys({"weight", "bias"} & set(options))
    return Layer(input, weight, bias, channel, lambda x, g: _sum_to(g * function(x, *rest, **plain), channel, weight))


def without_running_statistics(args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A norm's arguments for a second call. The statistics must not move again."""
    if options.get("training") or options.get("use_input_stats"):
        return args[:1], options | {"running_mean": None, "running_var": None}
    return args, options


def elementwise(scales: bool, *operands: Any, **unusual: Any) -> Layer | None:
    """A product or sum with a vector along the last dimension, as in a norm that is written out by hand."""
    if unusual or len(operands) != 2 or not all(isinstance(operand, Tensor) for operand in operands):
        return None
    vector, x = sorted(operands, key=lambda operand: operand.ndim)
    if x.ndim < 2 or vector.shape != x.shape[-1:] or not x.is_floating_point():
        return None
    weight, bias = (vector, None) if scales else (None, vector)
    return Layer(x, weight, bias, -1, lambda x, g: _sum_to(g * x, -1, vector))


NORMS: dict[Any, int] = {F.layer_norm: -1, F.rms_norm: -1, F.batch_norm: 1, F.group_norm: 1, F.instance_norm: 1}
SCALINGS: set[Any] = {torch.mul, Tensor.mul, Tensor.__mul__}
SHIFTS: set[Any] = {torch.add, Tensor.add, Tensor.__add__}
LAYERS: dict[Any, Callable[..., Layer | None]] = {
    F.linear: linear,
    F.embedding: embedding,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm), addmm),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), convolution),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), transposed_convolution),
    **{function: partial(norm, function, channel) for function, channel in NORMS.items()},
    **dict.fromkeys(SCALINGS, partial(elementwise, True)),
    **dict.fromkeys(SHIFTS, partial(elementwise, False)),
}
