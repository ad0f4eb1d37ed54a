"""The safety net: a few members' losses on the fast path, against plain calls of a module that has their weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from es.core.members import running
from es.core.population import Population
from es.evaluation.vmap.holding import holding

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
