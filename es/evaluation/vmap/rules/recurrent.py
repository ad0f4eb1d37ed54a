"""LSTM, GRU and RNN layers and cells, which vmap has no rule for.

The input's part of the gates is one product for many steps. The state's part is one product a step, for all members.
All work is on physical tensors [members, rows, width], where a sequence's rows are those of one step after another.

A step's gates are too large for a CPU's cache, so passes over them are dear. The low-rank terms and the biases of both
the input and the state are therefore added in one pass, as a product with few columns.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.batches import tensors_in
from es.core.members import is_tracing
from es.core.population import spans
from es.evaluation.precision import autocast_dtype
from es.evaluation.vmap.chunk import Chunk, outside_vmap

State = tuple[Tensor, ...]  # h, and for an LSTM c
_BLOCKS = 2  # of steps whose inputs are projected together. An LSTM's gates are then twice as large as its output.


class LinearParts(NamedTuple):
    """A `MemberLinear`'s result is `shared + along @ spread`."""

    shared: Tensor  # [..., members or 1, rows, out]
    along: Tensor  # [..., members, rows, terms]


class MemberLinear:
    """`F.linear` for every member. The weight may be low-rank, normalised, frozen or each member's own."""

    def __init__(self, chunk: Chunk, weight: Tensor, biases: Sequence[Tensor] = ()) -> None:
        self._chunk = chunk
        self._has_bias = bool(biases)
        # Autocast leaves products in place alone, and would convert the weights again in each step.
        self._dtype = dtype = autocast_dtype(weight)
        self._input_scale: Tensor | None = None
        self._output_scale: Tensor | None = None
        if (scaled := chunk.scaled(weight)) is not None:
            weight = scaled.direction
            if scaled.axis == 0:
                self._output_scale = scaled.scale.mT
            else:
                self._input_scale = scaled.scale
        if (factors := chunk.factors(weight)) is not None:
            left, right = factors
        else:
            left, right = (torch.zeros(chunk.size, 0, size, device=weight.device) for size in weight.shape)
            weight, _ = chunk.physical(weight)
        self._weight = weight.to(dtype)  # [members?, out, in]
        self._right = right.to(dtype)
        self.spread = left.to(dtype)  # [members, terms, out]
        if self._output_scale is not None:
            self.spread = (left * self._output_scale).to(dtype)
        if biases:
            offset = reduce(torch.add, [chunk.with_members(bias) for bias in biases])
            offset = offset.to(dtype).expand(chunk.size, -1)
            self.spread = torch.cat([self.spread, offset.unsqueeze(1)], 1)

    def operand(self, x: Tensor) -> Tensor:
        """`x` [..., members or 1, rows, in], as `shared` and `along` take it."""
        x = x.to(self._dtype).contiguous()
        if self._weight.ndim == 2:
            self._chunk.count_product(self._weight, math.prod(x.shape[:-3]) * x.shape[-2])
        return x if self._input_scale is None else (x * self._input_scale).to(x.dtype)

    def shared(self, x: Tensor) -> Tensor:
        if self._weight.ndim == 2:
            out = F.linear(x, self._weight)
        else:  # Unlike matmul, einsum does not copy the weights for each step.
            out = torch.einsum("...mri,moi->...mro", x, self._weight)
        return out if self._output_scale is None else (out * self._output_scale).to(out.dtype)

    def add_shared(self, x: Tensor, target: Tensor) -> Tensor:
        """Onto a contiguous `target`, if possible with no pass of its own."""
        if self._weight.ndim == 3 or self._output_scale is not None:
            return target.add_(self.shared(x))
        target.flatten(0, 1).addmm_(x.flatten(0, 1), self._weight.T)
        return target

    def along(self, x: Tensor) -> Tensor:
        along = (self._right @ x.mT).mT
        return F.pad(along, (0, 1), value=1.0) if self._has_bias else along

    def parts(self, x: Tensor) -> LinearParts:
        x = self.operand(x)
        return LinearParts(self.shared(x), self.along(x))

    def total(self, parts: LinearParts) -> Tensor:
        return torch.baddbmm(parts.shared, parts.along, self.spread)

    def __call__(self, x: Tensor) -> Tensor:
        return self.total(self.parts(x))


class Gates:
    """One layer's weights for one direction."""

    def __init__(
        self, chunk: Chunk, matrices: Sequence[Tensor], biases: Sequence[Tensor | None], is_summed: bool
    ) -> None:
        """`matrices` are the input's, the state's, and an LSTM's projection if it has one.

        `is_summed`: the two parts are only ever added, so the input's may take both biases.
        """
        edge = 2 if is_summed else 1
        self.input = MemberLinear(chunk, matrices[0], [bias for bias in biases[:edge] if bias is not None])
        self.state = MemberLinear(chunk, matrices[1], [bias for bias in biases[edge:] if bias is not None])
        self.projection = MemberLinear(chunk, matrices[2]) if len(matrices) == 3 else None

    @cached_property
    def _spread(self) -> Tensor:
        return torch.cat([self.input.spread, self.state.spread], 1)

    def summed(self, fed: LinearParts, h: Tensor) -> Tensor:
        """The input's part `fed`, which is used up, plus that of `h` [members, rows, width]."""
        h = self.state.operand(h)
        along = torch.cat([fed.along, self.state.along(h)], 2)
        if is_tracing():  # A compiler would copy the whole block for a write to one step, but it fuses these passes.
            gates = self.state.shared(h).add_(fed.shared)
            for term in range(along.shape[2]):
                gates.addcmul_(along[:, :, term, None], self._spread[:, None, term])
            return gates
        gates = fed.shared.expand(h.shape[0], -1, -1).contiguous()
        return self.state.add_shared(h, gates.baddbmm_(along, self._spread))


Cell = Callable[[Gates, LinearParts, State], State]  # one step, given the input's part of its gates


def _lstm(gates: Gates, fed: LinearParts, state: State) -> State:
    h, c = state
    admit, keep, new, show = gates.summed(fed, h).chunk(4, 2)
    c = (c * keep.sigmoid()).addcmul_(admit.sigmoid(), new.tanh())
    h = c.tanh().mul_(show.sigmoid())
    return (h if gates.projection is None else gates.projection(h)), c


def _gru(gates: Gates, fed: LinearParts, state: State) -> State:
    (h,) = state
    sizes = [2 * h.shape[2], h.shape[2]]
    input_gates, input_new = gates.input.total(fed).split(sizes, 2)
    state_gates, state_new = gates.state(h).split(sizes, 2)
    reset, keep = (input_gates + state_gates).sigmoid_().chunk(2, 2)
    new = torch.addcmul(input_new, reset, state_new).tanh_()
    return (torch.addcmul(new, keep, h - new),)


def _tanh(gates: Gates, fed: LinearParts, state: State) -> State:
    return (gates.summed(fed, state[0]).tanh_(),)


def _relu(gates: Gates, fed: LinearParts, state: State) -> State:
    return (gates.summed(fed, state[0]).relu_(),)


def _blocks(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Runs of steps that have equally many sequences: [steps, members or 1, sequences, width] each."""
    longest = math.ceil(len(sizes) / _BLOCKS)
    shapes = []
    for count, run in itertools.groupby(sizes):
        shapes += [(len(steps), count) for steps in spans(range(len(list(run))), longest)]
    pieces = x.split([steps * count for steps, count in shapes], 1)
    return [piece.unflatten(1, shape).transpose(0, 1) for piece, shape in zip(pieces, shapes, strict=True)]


def _sweep(cell: Cell, gates: Gates, blocks: list[Tensor], state: State, backwards: bool) -> tuple[Tensor, State]:
    """One direction of one layer. A step has the first so many sequences, and the others keep their state."""
    order = -1 if backwards else 1
    outputs = []
    for block in blocks[::order]:
        count = block.shape[2]
        moving = tuple(part[:, :count] for part in state)
        fed = gates.input.parts(block)
        steps = list(map(LinearParts, fed.shared.unbind(), fed.along.unbind()))
        for step in steps[::order]:
            moving = cell(gates, step, moving)
            outputs.append(moving[0])
        state = tuple(torch.cat([new, old[:, count:]], 1) for new, old in zip(moving, state, strict=True))
    return torch.cat(outputs[::order], 1), state


def _gates(cell: Cell, chunk: Chunk, weights: Sequence[Tensor], has_biases: bool) -> Gates:
    """Torch's order is two matrices, their biases if any, and the projection if any."""
    if has_biases:
        return Gates(chunk, [*weights[:2], *weights[4:]], weights[2:4], is_summed=cell is not _gru)
    return Gates(chunk, weights, [], is_summed=cell is not _gru)


def _layers(
    cell: Cell,
    chunk: Chunk,
    x: Tensor,
    sizes: list[int],
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, State]:
    """The physical output, and the last states as the loss sees them."""
    sides = 2 if bidirectional else 1
    each = len(params) // (num_layers * sides)
    gates = [_gates(cell, chunk, params[start : start + each], has_biases) for start in range(0, len(params), each)]
    starts = [chunk.with_members(part) for part in tensors_in(hx)]
    ends = []
    with outside_vmap():
        for layer in range(num_layers):
            if layer and train and dropout:
                x = x * F.dropout(x.new_ones(x.shape[1:]), dropout)  # one mask for all members
            blocks = _blocks(x, sizes)
            outputs = []
            for side in range(sides):
                place = layer * sides + side
                start = tuple(part[:, place].expand(chunk.size, -1, -1) for part in starts)
                output, end = _sweep(cell, gates[place], blocks, start, backwards=side == 1)
                outputs.append(output)
                ends.append(end)
            x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x, tuple(chunk.hidden(torch.stack(parts, 1)) for parts in zip(*ends, strict=True))


def sequence(cell: Cell, chunk: Chunk, *args: Any, **unusual: Any) -> Any:
    """Torch has two forms: `(input, hx, params, ..., batch_first)` and `(data, batch_sizes, hx, params, ...)`."""
    if unusual or not any(map(chunk.varies, tensors_in(args))):
        return NotImplemented
    x = chunk.with_members(args[0])
    if args[0].ndim == 2:
        # The lengths are on the host. Unlike `tolist`, `int` is seen by a tracer, which must not take them for fixed.
        sizes = [int(size) for size in args[1]]
        output, state = _layers(cell, chunk, x, sizes, *args[2:])
        return chunk.hidden(output), *state
    *options, batch_first = args[1:]
    x = x.transpose(1, 2) if batch_first else x
    steps, count = x.shape[1:3]
    if steps == 0:
        return NotImplemented
    output, state = _layers(cell, chunk, x.flatten(1, 2), [count] * steps, *options)
    output = output.unflatten(1, (steps, count))
    return chunk.hidden(output.transpose(1, 2) if batch_first else output), *state


def one_step(
    cell: Cell,
    chunk: Chunk,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    if not any(map(chunk.varies, tensors_in((input, hx, w_ih, w_hh, b_ih, b_hh)))):
        return NotImplemented
    if input.ndim != 2 or any(part.shape != (len(input), w_hh.shape[1]) for part in tensors_in(hx)):
        return NotImplemented  # for torch to name the fault, where these operations would broadcast
    gates = Gates(chunk, [w_ih, w_hh], [b_ih, b_hh], is_summed=cell is not _gru)
    x = chunk.with_members(input)
    state = tuple(chunk.with_members(part).expand(chunk.size, -1, -1) for part in tensors_in(hx))
    with outside_vmap():
        state = cell(gates, gates.input.parts(x), state)
    hidden = tuple(map(chunk.hidden, state))
    return hidden if len(hidden) > 1 else hidden[0]


def repack(
    function: Callable[..., Any], before: int, after: int, chunk: Chunk, data: Tensor, sizes: Tensor, *options: Any
) -> Any:
    """Packing or padding. Members travel as one more feature dimension, so the lengths stay an ordinary tensor.

    `before` and `after` count the dimensions in front of the features: 2 if padded, and 1 if packed.
    """
    if chunk.varies(sizes) or not chunk.varies(data):
        return NotImplemented
    values, _ = chunk.physical(data)
    with outside_vmap():
        values, sizes = function(values.movedim(0, before), sizes, *options)
    return chunk.hidden(values.movedim(after, 0)), sizes


RULES: dict[Any, Callable[..., Any]] = {
    torch.lstm: partial(sequence, _lstm),
    torch.gru: partial(sequence, _gru),
    torch.rnn_tanh: partial(sequence, _tanh),
    torch.rnn_relu: partial(sequence, _relu),
    torch.lstm_cell: partial(one_step, _lstm),
    torch.gru_cell: partial(one_step, _gru),
    torch.rnn_tanh_cell: partial(one_step, _tanh),
    torch.rnn_relu_cell: partial(one_step, _relu),
    torch._pack_padded_sequence: partial(repack, torch._pack_padded_sequence, 2, 1),
    torch._pad_packed_sequence: partial(repack, torch._pad_packed_sequence, 1, 2),
}
