"""Writing one member into the module and taking it out again, to the bit, without a second copy of a large model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from es.core.interrupts import Uninterrupted
from es.core.population import Factors, Population, spans
from es.core.space.parameters import working_dtype

_BLOCK_ELEMENTS = 2**18  # on a CPU. Larger temporaries scatter over the heap, and raise the peak by a third.


@contextmanager
def holding(population: Population, member: int, stretch: float = 1.0) -> Iterator[None]:
    """Within it the module has the member's weights, which the loss must not write to.

    `stretch` multiplies the member's distance from the mean.
    """
    undo = ExitStack()
    try:
        with Uninterrupted():
            _write(population, range(member, member + 1), stretch, undo)
        torch.clear_autocast_cache()
        yield
    finally:
        with Uninterrupted():
            undo.close()
        torch.clear_autocast_cache()


def _write(population: Population, span: range, stretch: float, undo: ExitStack) -> None:
    block = _BLOCK_ELEMENTS * (1 if population.space.device.type == "cpu" else 16)  # A GPU waits once for each.
    for index, parameter in enumerate(population.space.tensors):
        if index in population.space.ties:
            continue
        weight = parameter.detach()
        factors = population.factors(index, span)
        if factors is None:
            undo.callback(weight.copy_, weight.clone())
            values = population.members(index, span)[0]
            weight.copy_(values if stretch == 1 else weight.lerp(values, stretch))
            continue
        round_member = partial(population.rounded, span=span, dtype=weight.dtype)
        matrix = _Matrix(weight, Factors(factors.left * stretch, factors.right), round_member)
        for rows in spans(range(len(weight)), max(1, block // weight[0].numel())):
            matrix.add_noise(slice(rows.start, rows.stop), undo)


class _Matrix:
    """To subtract the noise again restores most weights. Only those that it does not are kept, with a bit for each."""

    def __init__(self, weight: Tensor, noise: Factors, round_member: Callable[[Tensor], Tensor]) -> None:
        self._weight, self._noise, self._round = weight, noise, round_member

    def add_noise(self, rows: slice, undo: ExitStack) -> None:
        weight = self._weight[rows]
        perturbed = self._with_noise(weight, rows)
        back = self._without_noise(perturbed, rows)
        is_lost = (back != weight) | (back.signbit() != weight.signbit())
        # As bytes: a tensor kept for each block would pin the holes that its temporaries leave in the heap.
        marks = np.packbits(is_lost.cpu().numpy()).tobytes()
        lost = weight[is_lost].view(torch.uint8).cpu().numpy().tobytes()
        undo.callback(self._restore, rows, marks, lost)
        weight.copy_(perturbed)

    def _restore(self, rows: slice, marks: bytes, lost: bytes) -> None:
        weight = self._weight[rows]
        values = self._without_noise(weight, rows)
        if lost:
            is_lost = torch.from_numpy(np.unpackbits(np.frombuffer(marks, np.uint8), count=weight.numel()).view(bool))
            kept = torch.frombuffer(bytearray(lost), dtype=weight.dtype)
            values[is_lost.view(weight.shape).to(weight.device)] = kept.to(weight.device)
        weight.copy_(values)

    def _with_noise(self, values: Tensor, rows: slice) -> Tensor:
        return self._round(Factors(self._noise.left[..., rows], self._noise.right).added_to(values))[0]

    def _without_noise(self, values: Tensor, rows: slice) -> Tensor:
        opposite = Factors(-self._noise.left[..., rows], self._noise.right)
        guess = opposite.added_to(values.to(working_dtype(values.dtype)))[0].to(values.dtype)
        if working_dtype(values.dtype) == values.dtype:
            return guess
        return guess.sub_(self._with_noise(guess, rows) - values)  # Random rounding often leaves it one off.
