"""The products of a recurrent layer, prepared once for all its steps. They work outside vmap, on physical tensors.

A step's gates are too large for a CPU's cache, so passes over them are dear. The low-rank terms and the biases of both
the input and the state are therefore added in one pass, as a product with few columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.members import is_tracing
from es.evaluation.vmap.chunk import Chunk


def with_members(chunk: Chunk, tensor: Tensor) -> Tensor:
    """Physical, as [members or 1, *shape]."""
    data, batched = chunk.physical(tensor)
    return data if batched else data.unsqueeze(0)


def _product_dtype(weight: Tensor) -> torch.dtype:
    """Autocast leaves products in place alone, and would convert the weights again in each step."""
    kind = weight.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return weight.dtype


class Parts(NamedTuple):
    """An `Affine`'s result is `shared + along @ spread`."""

    shared: Tensor  # [..., members or 1, rows, out]
    along: Tensor  # [..., members, rows, terms]


class Affine:
    """`F.linear` for every member. The weight may be low-rank, normalised, frozen or each member's own."""

    def __init__(self, chunk: Chunk, weight: Tensor, biases: Sequence[Tensor] = ()) -> None:
        self._chunk = chunk
        self._has_bias = bool(biases)
        self._dtype = dtype = _product_dtype(weight)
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
            offset = reduce(torch.add, [with_members(chunk, bias) for bias in biases])
            offset = offset.to(dtype).expand(chunk.size, -1)
            self.spread = torch.cat([self.spread, offset.unsqueeze(1)], 1)

    def operand(self, x: Tensor) -> Tensor:
        """`x` [..., members or 1, rows, in], as `shared` and `along` take it."""
        x = x.to(self._dtype).contiguous()
        if self._weight.ndim == 2:
            self._chunk.weights_read += self._weight.numel()
            self._chunk.multiplications += self._weight.shape[0] * x.numel() // x.shape[-3]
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

    def parts(self, x: Tensor) -> Parts:
        x = self.operand(x)
        return Parts(self.shared(x), self.along(x))

    def total(self, parts: Parts) -> Tensor:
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
        self.input = Affine(chunk, matrices[0], [bias for bias in biases[:edge] if bias is not None])
        self.state = Affine(chunk, matrices[1], [bias for bias in biases[edge:] if bias is not None])
        self.projection = Affine(chunk, matrices[2]) if len(matrices) == 3 else None

    @cached_property
    def _spread(self) -> Tensor:
        return torch.cat([self.input.spread, self.state.spread], 1)

    def summed(self, fed: Parts, h: Tensor) -> Tensor:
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
