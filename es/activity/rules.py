"""Hops over calls in which an output follows from one unit of each operand, so that all units can move at once."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.layers import NORMS, SCALINGS, SHIFTS
from es.activity.probes import Groups, Probes
from es.activity.scores import Team
from es.activity.tape import Node, Operand, aten, plain_name
from es.core.space.parameters import working_dtype
from es.evaluation.precision import in_a_fixed_order, widened

Carried = Iterator[tuple[Operand, Tensor]]
SMOOTH_STEP = 3e-3  # of a value: far above float32's rounding, and short beside the bends of a smooth function
_PROBES_FOR_ALL = 16  # With this many, every unit has a probe of its own.
_FIRST_SIGNS = 2**32 + 1  # Lower numbers are those of layers, and of the trials.


class Hop(ABC):
    """For the call `node`, which is at `place` on its tape.

    `shares` has the operands that it can reach. A share is how much of the variance of their credit is signal, roughly:
    1 if every unit has a probe of its own, and 1 / width if a probe moves a group.
    """

    shares: dict[Operand, float]

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        self.node = node
        self.probes = probes
        self.smooth_step = min(probes.sigma, SMOOTH_STEP)
        self._place = place

    def groups(self, units: int, least: int) -> Groups:
        """Wider layers get more probes, as noise that grew with the width would soon drown the credit."""
        return Groups.of(units, max(least, -(-units * self.probes.number // _PROBES_FOR_ALL)))

    def signs(self, like: Tensor, operand: int = 0, round: int = 0) -> Tensor:
        return self.probes.signs(_FIRST_SIGNS + 4 * self._place + operand, round, like)

    @abstractmethod
    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        """From the output's `credit`, which it must not change, that of each wanted operand. Every worker must call."""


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


_LEAST_MOVE = 1e-2  # A unit that the probe moved by less than this share of its step is not judged by it.
_SMALL_SET = 32


class Norm(Hop):
    """A norm ties a set of units together only by their mean and their spread. In a batch norm the set is a channel.

    One probe moves all units and keeps both of those, so each unit is scored by its own output. One shifts each set,
    and one stretches it: these two are scored by the whole set.
    """

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self.shares = {source: 1.0 for source in node.sources if source is node.input}

    @staticmethod
    def suits(node: Node) -> bool:
        return node.layer is not None and node.function in NORMS

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        (source,) = wanted
        shape, axes = self._sets(source.tensor.shape)
        x = widened(source.value).reshape(shape)
        credit = credit.reshape(shape)

        def mean(values: Tensor) -> Tensor:
            return values.mean(axes, keepdim=True)

        def output(x: Tensor) -> Tensor:
            return self.node.moved(source, x.reshape(source.tensor.shape)).reshape(shape)

        centred = x - mean(x)
        spread = mean(centred.square()).sqrt_()
        stretch = centred.div_(spread).nan_to_num_(0, 0, 0)
        step = torch.where(spread > 0, spread, 1).mul_(self.smooth_step)
        clean = output(x)

        def scores(direction: Tensor) -> Tensor:
            return output(torch.addcmul(x, direction, step)).sub_(clean).mul_(credit)

        def neither_shifting_nor_stretching(values: Tensor) -> Tensor:
            return torch.addcmul(values - mean(values), stretch, mean(values * stretch), value=-1)

        # In a small set, one pattern may be little but a stretch.
        periods = (1, 2) if x.numel() < _SMALL_SET * step.numel() else (1,)
        moves = [neither_shifting_nor_stretching(_chequered(x, axes, period)) for period in periods]
        team.probes += len(moves) + 2
        fits = reduce(torch.add, (scores(move).mul_(move) for move in moves))
        each = fits.div_(reduce(torch.add, map(torch.square, moves)).clamp_(min=_LEAST_MOVE**2))
        found = neither_shifting_nor_stretching(each)
        found.add_(mean(scores(torch.ones_like(step)))).addcmul_(stretch, mean(scores(stretch)))
        yield source, found.div_(step).reshape(source.tensor.shape)

    def _sets(self, shape: torch.Size) -> tuple[list[int], list[int]]:
        """A shape for the input, and the axes of it along which a set lies."""
        function, args = self.node.function, self.node.args
        if function is F.group_norm:
            return [shape[0], args[1], -1], [2]
        if function is F.batch_norm:
            return list(shape), [0, *range(2, len(shape))]
        first = 2 if function is F.instance_norm else len(shape) - len(args[1])
        return list(shape), list(range(first, len(shape)))


def _chequered(like: Tensor, axes: list[int], period: int) -> Tensor:
    """Signs that change after `period` units, along each of the axes."""
    signs = like.new_ones([1] * like.ndim)
    for axis in axes:
        alternating = 1 - 2 * (torch.arange(like.shape[axis], device=like.device) // period % 2)
        signs = signs * alternating.view(-1, *[1] * (like.ndim - 1 - axis))
    return signs


class Credits:
    """Credit is laid out as the tensors' own memory is. So a view's credit is the same view of its memory's."""

    def __init__(self) -> None:
        self._memories: dict[int, Tensor] = {}

    def add(self, operand: Operand, credit: Tensor, weight: float = 1.0) -> None:
        """`credit` has the operand's shape, and is left as it is."""
        tensor = operand.tensor
        repeated = [axis for axis, stride in enumerate(tensor.stride()) if stride == 0 and tensor.shape[axis] > 1]
        if repeated:
            credit = credit.sum(repeated, keepdim=True)
        is_new = operand.memory not in self._memories and credit.device == tensor.device
        is_all = is_new and credit.numel() == _size(tensor)
        if is_all:
            self._memories[operand.memory] = credit.new_empty(credit.numel(), dtype=working_dtype(tensor.dtype))
        place = self._memory(operand).as_strided(credit.shape, tensor.stride(), tensor.storage_offset())
        if is_all:
            torch.mul(credit, weight, out=place)
        else:
            place.add_(credit.to(place.device), alpha=weight)

    def of(self, operand: Operand) -> Tensor:
        tensor = operand.tensor
        return self._memory(operand).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def take(self, node: Node) -> Tensor:
        """The credit of a call's output. What the memory held before the call has no share in it."""
        output = node.outputs[0]
        credit = self.of(output)
        if not node.writes:
            del self._memories[output.memory]
            return credit
        taken = credit.clone()
        credit.zero_()
        return taken

    def _memory(self, operand: Operand) -> Tensor:
        if operand.memory not in self._memories:
            tensor = operand.tensor
            self._memories[operand.memory] = tensor.new_zeros(_size(tensor), dtype=working_dtype(tensor.dtype))
        return self._memories[operand.memory]


def _size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize
