"""LSTM, GRU and RNN layers and cells, which vmap has no rule for.

All work is on physical tensors [members, rows, width], where a sequence's rows are those of one step after another.

A step's gates are too large for a CPU's cache, so passes over them are dear. The low-rank terms and the biases of both
the input and the state are therefore added in one pass, as a product with few columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.batches import tensors_in
from es.evaluation import onednn
from es.evaluation.precision import autocast_dtype
from es.evaluation.vmap.chunk import Chunk, outside_vmap

State = tuple[Tensor, ...]  # h, and for an LSTM c
TimeStep = Callable[[Tensor, State], State]  # from one time step's input, and the state before it


class _Weight:
    """One matrix of all members, as `(mean + left^T right)`, with scales on its inputs and outputs if it is normalised.

    If it is frozen or has dense noise, the factors have rank 0.
    """

    def __init__(self, chunk: Chunk, weight: Tensor) -> None:
        dtype = autocast_dtype(weight)  # Autocast leaves products in place alone, and would convert it in each step.
        self.input_scale = self.output_scale = None
        if (scaled := chunk.scaled(weight)) is not None:
            weight = scaled.direction
            self.input_scale, self.output_scale = (None, scaled.scale.mT) if scaled.axis == 0 else (scaled.scale, None)
        if (factors := chunk.factors(weight)) is not None:
            left, right = factors
        else:
            left, right = (torch.zeros(chunk.size, 0, size, device=weight.device) for size in weight.shape)
            weight, _ = chunk.physical(weight)
        self.mean = weight.to(dtype)  # [members?, out, in]
        self.left, self.right = _times(left, self.output_scale).to(dtype), right.to(dtype)

    def product(self, x: Tensor) -> Tensor:
        product = onednn.linear(x, self.mean) if onednn.pays(x, self.mean) else x @ self.mean.mT
        return _times(product, self.output_scale)


def _times(values: Tensor, scale: Tensor | None) -> Tensor:
    return values if scale is None else (values * scale).to(values.dtype)


class _Gates:
    """For every member, the sum of `F.linear` over some inputs, which are [members or 1, rows, in]."""

    def __init__(self, chunk: Chunk, matrices: Sequence[Tensor], biases: Sequence[Tensor | None] = ()) -> None:
        self._chunk = chunk
        self._weights = [_Weight(chunk, matrix) for matrix in matrices]
        rows = [weight.left for weight in self._weights]
        offsets = [chunk.with_members(bias) for bias in biases if bias is not None]
        if offsets:
            rows.append(reduce(torch.add, offsets).to(rows[0].dtype).expand(chunk.size, -1).unsqueeze(1))
        self._has_bias = bool(offsets)
        self._spread = torch.cat(rows, 1)  # [members, terms, out]

    def __call__(self, *inputs: Tensor) -> Tensor:
        pairs = [
            (weight, _times(x.to(weight.mean.dtype).contiguous(), weight.input_scale))
            for weight, x in zip(self._weights, inputs, strict=True)
        ]
        along = torch.cat([(weight.right @ x.mT).mT for weight, x in pairs], 2)  # [members, rows, terms]
        along = F.pad(along, (0, 1), value=1.0) if self._has_bias else along
        if self._chunk.is_traced:  # A compiler fuses these passes.
            out = reduce(torch.add, [weight.product(x) for weight, x in pairs])
            for term in range(along.shape[2]):
                out = torch.addcmul(out, along[:, :, term, None], self._spread[:, None, term])
            return out
        out = along @ self._spread
        for weight, x in pairs:
            if weight.mean.ndim == 2:
                self._chunk.count_product(weight.mean, x.shape[1])
            is_plain = weight.mean.ndim == 2 and weight.output_scale is None and len(x) == len(out)
            if is_plain and not onednn.pays(x, weight.mean):
                out.flatten(0, 1).addmm_(x.flatten(0, 1), weight.mean.T)  # with no pass of its own
            else:
                out.add_(weight.product(x))
        return out


# A cell takes the chunk, its two matrices, their two biases and an LSTM's projection if it has one. It gives its step.
Cell = Callable[..., TimeStep]


def _lstm(chunk: Chunk, matrices: Sequence[Tensor], biases: Sequence[Tensor | None], *projection: Tensor) -> TimeStep:
    gates = _Gates(chunk, matrices, biases)
    project = _Gates(chunk, projection) if projection else None

    def step(x: Tensor, state: State) -> State:
        admit, keep, new, show = gates(x, state[0]).chunk(4, 2)
        c = (state[1] * keep.sigmoid()).addcmul_(admit.sigmoid(), new.tanh())
        h = c.tanh().mul_(show.sigmoid())
        return (h if project is None else project(h)), c

    return step


def _gru(chunk: Chunk, matrices: Sequence[Tensor], biases: Sequence[Tensor | None]) -> TimeStep:
    of_input, of_state = _Gates(chunk, matrices[:1], biases[:1]), _Gates(chunk, matrices[1:], biases[1:])

    def step(x: Tensor, state: State) -> State:
        (h,) = state
        sizes = [2 * h.shape[2], h.shape[2]]
        input_gates, input_new = of_input(x).split(sizes, 2)
        state_gates, state_new = of_state(h).split(sizes, 2)
        reset, keep = (input_gates + state_gates).sigmoid_().chunk(2, 2)
        new = torch.addcmul(input_new, reset, state_new).tanh_()
        return (torch.addcmul(new, keep, h - new),)

    return step


def _rnn(activation: Any, chunk: Chunk, matrices: Sequence[Tensor], biases: Sequence[Tensor | None]) -> TimeStep:
    gates = _Gates(chunk, matrices, biases)
    return lambda x, state: (activation(gates(x, *state)),)


def _run(step: TimeStep, inputs: Sequence[Tensor], state: State, order: int) -> tuple[Tensor, State]:
    """One direction of one layer. A time step has the first so many sequences, and the others keep their state."""
    outputs = []
    for x in inputs[::order]:
        count = x.shape[1]
        moved = step(x, tuple(part[:, :count] for part in state))
        outputs.append(moved[0])
        if count < state[0].shape[1]:
            moved = tuple(torch.cat([new, old[:, count:]], 1) for new, old in zip(moved, state, strict=True))
        state = moved
    return torch.cat(outputs[::order], 1), state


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
    edge = 4 if has_biases else 2  # Torch's order is two matrices, their biases if any, and the projection if any.
    weights = [params[start : start + each] for start in range(0, len(params), each)]
    steps = [cell(chunk, own[:2], own[2:edge], *own[edge:]) for own in weights]
    starts = [chunk.with_members(part) for part in tensors_in(hx)]
    ends = []
    with outside_vmap():
        for layer in range(num_layers):
            if layer and train and dropout:
                x = x * F.dropout(x.new_ones(x.shape[1:]), dropout)  # one mask for all members
            outputs = []
            for side in range(sides):
                place = layer * sides + side
                start = tuple(part[:, place].expand(chunk.size, -1, -1) for part in starts)
                output, end = _run(steps[place], x.split(sizes, 1), start, -1 if side else 1)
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
    step = cell(chunk, [w_ih, w_hh], [b_ih, b_hh])
    x = chunk.with_members(input)
    state = tuple(chunk.with_members(part).expand(chunk.size, -1, -1) for part in tensors_in(hx))
    with outside_vmap():
        state = step(x, state)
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
    torch.rnn_tanh: partial(sequence, partial(_rnn, Tensor.tanh_)),
    torch.rnn_relu: partial(sequence, partial(_rnn, Tensor.relu_)),
    torch.lstm_cell: partial(one_step, _lstm),
    torch.gru_cell: partial(one_step, _gru),
    torch.rnn_tanh_cell: partial(one_step, partial(_rnn, Tensor.tanh_)),
    torch.rnn_relu_cell: partial(one_step, partial(_rnn, Tensor.relu_)),
    torch._pack_padded_sequence: partial(repack, torch._pack_padded_sequence, 2, 1),
    torch._pad_packed_sequence: partial(repack, torch._pad_packed_sequence, 1, 2),
}
