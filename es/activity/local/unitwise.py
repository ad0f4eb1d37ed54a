"""Hops over calls in which an output follows from one unit of each operand, so that all units can move at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor

from es.activity.layers import SCALINGS, SHIFTS
from es.activity.local.hop import SMOOTH_STEP, Carried, Hop
from es.activity.local.team import Team
from es.activity.probes import Probes
from es.activity.tape import Node, Operand, aten, plain_name
from es.evaluation.precision import in_a_fixed_order, widened

_DIFFERENCES = {aten.sub.Tensor, aten.sub_.Tensor, aten.neg.default}  # They negate their last operand.
_COPIES = {aten.clone.default, aten._to_copy.default, aten.copy_.default}
_PLAIN = {aten.add.Tensor, aten.add_.Tensor, *SHIFTS, *_DIFFERENCES, *_COPIES}
_TOTALS = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim}
_POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}  # and their dimensions
_MOVES = {aten.cat, aten.stack, aten.index, aten.index_select, aten.gather, aten.roll, aten.flip, aten.repeat}
_UNTAGGED = {"hardswish", "hardsigmoid", "mish", "softplus", "elu", "leaky_relu", "hardtanh", "fill", "zero"}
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


class Unitwise(Hop):
    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self.shares = {source: 1.0 for source in node.sources if source.tensor.is_floating_point()}


class Plain(Unitwise):
    """A sum or a copy hands its credit on as it is. A chain of such sums is a residual stream."""

    @staticmethod
    def suits(node: Node) -> bool:
        return node.function in _PLAIN and node.kwargs.get("alpha", 1) == 1 and "out" not in node.kwargs

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        for source in wanted:
            if source is self.node.args[0] and self.node.function is aten.copy_.default:  # It is overwritten.
                continue
            total = credit.sum_to_size(source.tensor.shape)
            yield source, -total if self.node.function in _DIFFERENCES and source is self.node.args[-1] else total


class Total(Unitwise):
    """So does a sum along dimensions. A mean divides it among its terms."""

    @staticmethod
    def suits(node: Node) -> bool:
        return node.function in _TOTALS

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        source, *options = self.node.args
        shape = source.tensor.shape
        axes = options[0] if options and options[0] else range(len(shape))
        summed = {axis % max(len(shape), 1) for axis in axes}
        credit = credit.reshape([1 if axis in summed else size for axis, size in enumerate(shape)])
        if self.node.function.overloadpacket is aten.mean:
            credit = credit * (credit.numel() / source.tensor.numel())
        yield source, credit.expand(shape)


class Move(Unitwise):
    """A call that only rearranges its operands. It is run on their units' numbers, to see where each one goes."""

    @staticmethod
    def suits(node: Node) -> bool:
        if node.function is aten.constant_pad_nd.default:
            return not any(node.args[2:])
        return getattr(node.function, "overloadpacket", None) in _MOVES and "out" not in node.kwargs

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        if self.node.function is aten.gather.default:  # Its index says so already.
            source, axis, index = self.node.args
            with in_a_fixed_order(credit.device):
                totals = credit.new_zeros(source.tensor.shape).scatter_add_(axis, index.value, credit)
            yield source, totals
            return
        moved = self.node.args[0] if isinstance(self.node.args[0], list | tuple) else self.node.args[:1]
        edges = list(itertools.accumulate((operand.tensor.numel() for operand in moved), initial=1))  # Padding has 0.
        spans = dict(zip(moved, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        numbers = torch.arange(edges[-1], device=credit.device)

        def numbered(operand: Operand) -> Tensor:
            return numbers[spans[operand]].view(operand.tensor.shape) if operand in spans else operand.value

        origins = self.node.again(numbered)
        with in_a_fixed_order(credit.device):
            totals = credit.new_zeros(edges[-1]).scatter_add_(0, origins.flatten(), credit.flatten())
        for source in wanted:
            yield source, totals[spans[source]].view(source.tensor.shape)


class Pool(Unitwise):
    """A max-pool is such a call too, and has said where its outputs came from."""

    @staticmethod
    def suits(node: Node) -> bool:
        return node.function in _POOLS

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        source, first = self.node.args[0], -_POOLS[self.node.function]
        origins = self.node.outputs[1].tensor.flatten(first)
        totals = torch.zeros_like(source.tensor, dtype=credit.dtype).flatten(first)
        with in_a_fixed_order(credit.device):
            totals.scatter_add_(-1, origins, credit.flatten(first))
        yield source, totals.view(source.tensor.shape)


class Pointwise(Unitwise):
    """Two probes move all units, up and down, and each unit is scored by its own output."""

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self._responses: dict[Operand, Tensor] = {}

    @staticmethod
    def suits(node: Node) -> bool:
        if node.function in _UNREDUCED_LOSSES:
            return node.args[2:3] == (0,)
        return "out" not in node.kwargs and len(node.outputs) == 1 and _is_pointwise(node.function)

    def response(self, source: Operand) -> Tensor:
        """The change in the output for each unit of change in `source`."""
        if source not in self._responses:
            x = widened(source.value)
            self._responses[source] = self._slopes(source, x).to(x.dtype).nan_to_num_(0, 0, 0)
        return self._responses[source]

    def _slopes(self, source: Operand, x: Tensor) -> Tensor:
        node, name = self.node, plain_name(self.node.function)
        is_low_power = node.function is aten.pow.Tensor_Scalar and abs(node.args[1]) <= _MOST_POWER
        if name in _STEPPED or node.kwargs.get("rounding_mode"):
            step = _step_of_at_least(self.probes.sigma, x)
        elif name in _BEND_ONLY_AT_ZERO or is_low_power:
            step = x.abs().mul_(self.smooth_step).clamp_(min=torch.finfo(x.dtype).tiny ** 0.8)
        elif name in _BEND_GENTLY:
            step = _step_of_at_least(self.smooth_step, x)
        elif name in _SIGMOIDS:
            return _slopes_of_sigmoid(x, _SIGMOIDS[name])
        else:
            return self._slopes_over_short_steps(source, x.double())
        return node.moved(source, x + step).sub_(node.moved(source, x - step)).div_(step.mul_(2))

    def _slopes_over_short_steps(self, source: Operand, x: Tensor) -> Tensor:
        """Each unit's step is shortened until the function is straight over it, so that it meets no pole or corner.

        `x` is float64, in which a step can be shorter than the way from a probability of float32 to 1.
        """
        step = _step_of_at_least(self.smooth_step, x)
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

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        for source in wanted:
            team.probes += 2
            scores = self.response(source).mul_(credit)
            del self._responses[source]
            yield source, scores.sum_to_size(source.tensor.shape)


def _slopes_of_sigmoid(x: Tensor, k: int) -> Tensor:
    """It is probed on its lower half, which mirrors the upper. Near 1, float32 would round its change away."""
    lower = x.abs().mul_(-k)
    change = (lower + SMOOTH_STEP).sigmoid_().sub_((lower - SMOOTH_STEP).sigmoid_())
    return change.mul_(k * k / (2 * SMOOTH_STEP))


def _step_of_at_least(least: float, x: Tensor) -> Tensor:
    return x.abs().mul_(_LEAST_STEP * torch.finfo(x.dtype).eps).clamp_(min=least)


@cache
def _is_pointwise(function: Any) -> bool:
    """Torch has not tagged every form of a kernel, such as the one that works in place."""
    if function in SCALINGS:
        return True
    if not isinstance(function, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in function.tags:
        return False
    plain = getattr(getattr(aten, plain_name(function), None), function._overloadname, function)
    return any(torch.Tag.pointwise in form.tags for form in (function, plain)) or plain_name(function) in _UNTAGGED
