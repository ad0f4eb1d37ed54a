"""The slow, obvious path: write each member into the module, and call the loss. It works for any loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.core.interrupts import Uninterrupted
from es.core.members import running
from es.core.population import Factors, Population, spans
from es.core.space.parameters import working_dtype
from es.evaluation.calls import Backend, Caller, Calls, Reduce
from es.evaluation.precision import float32_losses


class ReferenceBackend(Backend):
    @classmethod
    def suits(cls, caller: Caller) -> bool:
        return True

    def plan(self, population: Population, batch: Any, wanted: int | None) -> int:
        return 1

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        """The mean comes back from a copy, also after an error, since the loss may write to the weights."""

        def loss(subject: Any = None) -> torch.Tensor:
            call = calls.fresh(batch, subject)
            with calls.tally.counting(), float32_losses():
                return reduce(call())

        space = population.space
        if space.module is None:
            return torch.stack([loss(population[member]).cpu() for member in span])
        mean = space.snapshot()
        losses = []
        for member in span:
            alone = range(member, member + 1)
            try:
                for parameter, tensor in enumerate(space.tensors):
                    if parameter not in space.ties:
                        tensor.detach().copy_(population.members(parameter, alone)[0])
                torch.clear_autocast_cache()  # it would serve the last member's weights
                with running(alone):
                    losses.append(loss().to(space.device, copy=True))
            finally:
                with Uninterrupted():
                    space.assign(mean)
        torch.clear_autocast_cache()
        return torch.stack(losses)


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


_WOBBLES = 4  # how many times its own unsteadiness a loss may be off by


class Tolerance(NamedTuple):
    relative: float  # a difference up to this share of a loss's size is rounding
    stretch: float  # by this share of their noise members are moved, to see how steady the loss is
    by_all: bool = False  # whether every member must differ


FLOAT64 = Tolerance(1e-9, 2**-16)
FLOAT32 = Tolerance(1e-5, 2**-8)
HALF = Tolerance(2e-2, 2**-1, by_all=True)  # rounding is then about as large as the noise


def spans_to_check(population: Population, chunk_size: int) -> list[range]:
    """The first members and the last, so that one call follows another, as a later chunk does."""
    size = min(2, chunk_size, len(population) // 2)
    return [range(size), range(len(population) - size, len(population))]


def disagreement(
    population: Population, fast: Mapping[int, Tensor], fresh: Callable[[], Callable[[], Tensor]], tolerance: Tolerance
) -> str | None:
    """How the fast path's values, by member, differ from the true ones. None if rounding or chance can explain it.

    `fresh()` gives one plain call of the loss, from a clean slate. A loss can be chaotic, or jump at a threshold, or
    draw its dropout masks in another order under vmap. So a difference counts only if it is well above what the plain
    loss does when its members are moved a little and torch's generators are moved on.
    """

    def plain(member: int, stretch: float = 1.0, draws: int = 0) -> Tensor:
        call = fresh()
        for _ in range(draws):
            for device in {torch.device("cpu"), population.space.device}:
                torch.rand(1, device=device)
        with holding(population, member, stretch), running(range(member, member + 1)):
            return call().cpu().clone()

    true = {member: plain(member) for member in fast}
    excess = {}
    for member, values in true.items():
        size = float(values.nan_to_num(0, 0, 0).abs().mean())
        excess[member] = _distance(fast[member].cpu(), values) - tolerance.relative * size
    judged = (min if tolerance.by_all else max)(excess, key=excess.__getitem__)
    if excess[judged] <= 0:
        return None

    trials = [(member, 1 + side * tolerance.stretch) for member in fast for side in (-1, 1)]
    for draws, (member, stretch) in enumerate(trials, 1):
        if excess[judged] <= _WOBBLES * _distance(plain(member, stretch, draws), true[member]):
            return None
    return f"batched, member {judged} has the loss {fast[judged].mean():.6g}, but on its own {true[judged].mean():.6g}"


def _distance(first: Tensor, second: Tensor) -> float:
    """The mean difference between two members' values. All failures are alike, as they all rank worst."""
    if first.shape != second.shape:
        first, second = first.mean(), second.mean()
    failed = ~first.isfinite()
    if (failed != ~second.isfinite()).any():
        return float("inf")
    return float((first - second).masked_fill(failed, 0).abs().mean())
