"""Rules that take the gradient from a call's output to its operands, for calls that are no matrix product."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.layers import NORMS, SCALINGS, SHIFTS, Layer, Node, Operand
from es.activity.probes import Probes
from es.activity.scores import Scorer
from es.activity.tape import aten
from es.evaluation.precision import in_a_fixed_order, widened

Gradients = Iterator[tuple[Operand, Tensor]]
SMOOTH_STEP = 3e-3  # of a value: far above float32's rounding, and short beside the bends of a smooth function

_DIFFERENCES = {aten.sub.Tensor, aten.sub_.Tensor, aten.neg.default}  # They negate their last operand.
_COPIES = {aten.clone.default, aten._to_copy.default, aten.copy_.default}
_SUMS_AND_COPIES = {aten.add.Tensor, aten.add_.Tensor, *SHIFTS, *_DIFFERENCES, *_COPIES}
_REDUCTIONS = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim}
POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}  # and their dimensions
_INDEXING = {aten.cat, aten.stack, aten.index, aten.index_select, aten.gather, aten.roll, aten.flip, aten.repeat}
_UNTAGGED = {"hardswish", "hardsigmoid", "mish", "softplus", "elu", "leaky_relu", "hardtanh", "fill", "zero", "where"}
_UNREDUCED_LOSSES = {aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default}

_STEPPED = {  # Only a move as long as sigma crosses their steps.
    *("sign", "sgn", "copysign", "heaviside", "hardshrink", "threshold"),
    *("round", "floor", "ceil", "trunc", "frac", "floor_divide", "fmod", "remainder"),
}
# These three kinds run on the largest tensors, and a fixed move suits them. For any other, the move is searched for.
_BEND_ONLY_AT_ZERO = {"relu", "leaky_relu", "div"}  # moved by a share of each value
_BEND_GENTLY = {"mul", "masked_fill", "where", "exp", "gelu", "silu"}
_SIGMOIDS = {"sigmoid": 1, "tanh": 2}  # Each is k sigmoid(k x), but for a constant.
_MOST_POWER = 8  # of a power that counts as bending only at zero
_LEAST_STEP = 2**10  # in a value's last places, so that a large one is moved at all
_MOST_BEND = 0.01  # of the change over a move, for that move to be short enough
_SHORTENINGS, _SHORTER = 6, 1 / 64
_NORM_STEP = 1e-8  # of the largest input: about the root of float64's resolution


class LocalRule(ABC):
    """For the call `node`. A rule runs the call forward, and uses no autograd."""

    signal = 1.0  # the share of its result's variance that is not noise: about 1 / n if n units share a probe

    def __init__(self, node: Node, probes: Probes) -> None:
        self.node = node
        self.probes = probes

    def reaches(self, source: Operand) -> bool:
        return source.tensor.is_floating_point()

    @abstractmethod
    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        """From the output's `gradient`, which it must not change, that of each wanted operand. All workers call."""


def rule_for(node: Node) -> type[LocalRule] | None:
    function = node.function
    if "out" in node.kwargs:
        return None
    if function in _SUMS_AND_COPIES and node.kwargs.get("alpha", 1) == 1:
        return CopyRule
    if function in _REDUCTIONS:
        return ReductionRule
    is_zero_padding = function is aten.constant_pad_nd.default and not any(node.args[2:])
    if is_zero_padding or function in POOLS or getattr(function, "overloadpacket", None) in _INDEXING:
        return IndexRule
    if function in NORMS:
        return NormRule
    return ElementwiseRule if is_elementwise(node) else None


def is_elementwise(node: Node) -> bool:
    if node.function in _UNREDUCED_LOSSES:
        return node.args[2:3] == (0,)
    return "out" not in node.kwargs and len(node.outputs) == 1 and _is_pointwise(node.function, node.name)


class CopyRule(LocalRule):
    """A copy, or a sum of two tensors, hands its gradient on as it is. So a residual connection needs no probe."""

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        for source in wanted:
            if source is self.node.args[0] and self.node.function is aten.copy_.default:  # It is overwritten.
                continue
            total = gradient.sum_to_size(source.tensor.shape)
            yield source, -total if self.node.function in _DIFFERENCES and source is self.node.args[-1] else total


class ReductionRule(LocalRule):
    """So does a sum along dimensions. A mean divides it among its terms."""

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        source, *options = self.node.args
        shape = source.tensor.shape
        axes = options[0] if options and options[0] else range(len(shape))
        summed = {axis % max(len(shape), 1) for axis in axes}
        gradient = gradient.reshape([1 if axis in summed else size for axis, size in enumerate(shape)])
        if self.node.function.overloadpacket is aten.mean:
            gradient = gradient * (gradient.numel() / source.tensor.numel())
        yield source, gradient.expand(shape)


class IndexRule(LocalRule):
    """A call that only picks among its operands' units sends the gradient back to where each came from."""

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        node, first = self.node, self.node.args[0]
        if node.function is aten.gather.default:
            yield first, _scattered(gradient, node.args[2].value, node.args[1], first.tensor.shape)
        elif node.function in POOLS:
            axis, shape = -POOLS[node.function], first.tensor.shape
            origins, planes = node.outputs[1].tensor.flatten(axis), (*shape[:axis], shape[axis:].numel())
            yield first, _scattered(gradient.flatten(axis), origins, -1, planes).view(shape)
        else:  # The call is run on its units' numbers. Padding has the number 0.
            moved = first if isinstance(first, list | tuple) else [first]
            edges = list(itertools.accumulate((operand.tensor.numel() for operand in moved), initial=1))
            spans = dict(zip(moved, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
            numbers = torch.arange(edges[-1], device=gradient.device)
            numbered = {operand: numbers[span].view(operand.tensor.shape) for operand, span in spans.items()}
            origins = node.again(lambda operand: numbered.get(operand, operand.value))
            totals = _scattered(gradient.flatten(), origins.flatten(), 0, numbers.shape)
            yield from ((source, totals[spans[source]].view(source.tensor.shape)) for source in wanted)


def _scattered(gradient: Tensor, origins: Tensor, axis: int, shape: tuple[int, ...]) -> Tensor:
    with in_a_fixed_order(gradient.device):
        return gradient.new_zeros(shape).scatter_add_(axis, origins, gradient)


class ElementwiseRule(LocalRule):
    """Two probes move all units, up and down, and each unit is scored by its own output."""

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        for source in wanted:
            scorer.probes += 2
            yield source, self.slopes(source).mul_(gradient).sum_to_size(source.tensor.shape)

    def slopes(self, source: Operand) -> Tensor:
        """The change in the output for each unit of change in `source`."""
        x = widened(source.value)
        return self._differences(source, x).to(x.dtype).nan_to_num_(0, 0, 0)

    def _differences(self, source: Operand, x: Tensor) -> Tensor:
        node, name, short = self.node, self.node.name, min(self.probes.sigma, SMOOTH_STEP)
        is_low_power = node.function is aten.pow.Tensor_Scalar and abs(node.args[1]) <= _MOST_POWER
        if name in _STEPPED or node.kwargs.get("rounding_mode"):
            step = _step_of_at_least(self.probes.sigma, x)
        elif name in _BEND_ONLY_AT_ZERO or is_low_power:
            step = x.abs().mul_(short).clamp_(min=torch.finfo(x.dtype).tiny ** 0.8)
        elif name in _BEND_GENTLY:
            step = _step_of_at_least(short, x)
        elif name in _SIGMOIDS:  # The lower half mirrors the upper. Near 1, float32 would round the change away.
            lower = x.abs().mul_(-_SIGMOIDS[name])
            change = (lower + SMOOTH_STEP).sigmoid_().sub_((lower - SMOOTH_STEP).sigmoid_())
            return change.mul_(_SIGMOIDS[name] ** 2 / (2 * SMOOTH_STEP))
        else:
            return self._over_short_steps(source, x.double(), short)
        return node.moved(source, x + step).sub_(node.moved(source, x - step)).div_(step.mul_(2))

    def _over_short_steps(self, source: Operand, x: Tensor, first: float) -> Tensor:
        """Each unit's step is shortened until the function is straight over it, so that it meets no pole or corner.

        `x` is float64, in which a step can be shorter than the way from a probability of float32 to 1.
        """
        step = _step_of_at_least(first, x)
        clean = self.node.moved(source, x.clone())
        rounding = clean.abs().mul_(8 * torch.finfo(x.dtype).eps)
        for _ in range(_SHORTENINGS):
            up, down = (self.node.moved(source, moved).sub_(clean) for moved in (x + step, x - step))
            slopes = (up - down).div_(2 * step)
            bend = (up + down).abs_().nan_to_num_(math.inf, math.inf)
            is_bent = bend.sub_(rounding) > (up - down).abs_().nan_to_num_(0, 0, 0).mul_(_MOST_BEND)
            if not is_bent.any():
                break
            shorter = torch.where(x == 0, step, step.minimum(x.abs())).mul_(_SHORTER)
            step = torch.where(is_bent.sum_to_size(x.shape) > 0, shorter, step)
        return slopes


def _step_of_at_least(least: float, x: Tensor) -> Tensor:
    return x.abs().mul_(_LEAST_STEP * torch.finfo(x.dtype).eps).clamp_(min=least)


@cache
def _is_pointwise(function: Any, name: str) -> bool:
    """Torch has not tagged every form of a kernel, such as the one that works in place."""
    if function in SCALINGS:
        return True
    if not isinstance(function, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in function.tags:
        return False
    plain = getattr(getattr(aten, name, None), function._overloadname, function)
    return any(torch.Tag.pointwise in form.tags for form in (function, plain)) or name in _UNTAGGED


class NormRule(LocalRule):
    """Without its gain and bias, a norm has a symmetric Jacobian. So two probes, along the gradient itself, give all.

    They run in float64, where one step can be short for every set of units that is normalised, whatever its spread.
    """

    node: Layer

    def reaches(self, source: Operand) -> bool:
        return source is self.node.operand

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        (source,), layer = wanted, self.node
        x, direction = source.value.double(), gradient.double()
        if (gain := layer.weight) is not None:
            direction = direction * (gain.view(-1, *[1] * (x.ndim - 2)) if layer.channel == 1 else gain)
        step = _NORM_STEP * _largest(x).clamp(min=_NORM_STEP) / _largest(direction).clamp(min=1e-100)
        options: dict[str, Any] = dict.fromkeys({"weight", "bias"} & layer.kwargs.keys())
        if layer.function is F.rms_norm and layer.kwargs["eps"] is None:  # It would follow the type.
            options["eps"] = torch.finfo(gradient.dtype).eps

        def normalise(*args: Any, **kwargs: Any) -> Tensor:
            return layer.function(*args, **kwargs | options)

        up, down = (layer.moved(source, torch.addcmul(x, direction, move), normalise) for move in (step, -step))
        scorer.probes += 2
        yield source, up.sub_(down).div_(2 * step).to(gradient.dtype)


def _largest(values: Tensor) -> Tensor:
    return values.abs().nan_to_num_(0, 0, 0).max()
