"""The plain path, which writes one member into the module and calls the loss. It is slow, but right for any loss.

It is also the reference that the fast paths are compared with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from es.core.hardware import rounds_products
from es.core.members import running
from es.core.noise.signs import upload
from es.core.population import Factors, Population, spans
from es.core.scopes import Uninterrupted
from es.core.space.parameters import Space, working_dtype
from es.evaluation.calls import Calls, Reduce
from es.evaluation.precision import LOSSES, is_autocasting, widened

_BLOCK_ELEMENTS = 2**18  # on a CPU. Larger temporaries scatter over the heap, and raise the peak by a third.
_WOBBLES = 4  # how many times its own unsteadiness a loss may be off by


def plain_losses(calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> Tensor:
    """`reduce` of each member's loss: [len(span), ...].

    The mean comes back from a copy, also after an error, since the loss may write to the weights.
    """

    def loss(vector: Any = None) -> Tensor:
        call = calls.fresh(batch, vector)
        with calls.tally.counting(), _Float32Losses() if torch.is_autocast_enabled("cuda") else nullcontext():
            return reduce(calls.caller.values(call()))

    space = population.space
    if space.module is None:
        found = [loss(population[member]) for member in span]
        return torch.stack([each.to(found[0].device) for each in found])
    mean = space.snapshot()
    groups = space.groups
    if space.ties:  # A view is written with its owner.
        groups = [[index] for index in range(len(space.tensors)) if index not in space.ties]
    losses = []
    for alone in spans(span, 1):
        try:
            for group in groups:
                values = population.alike(group, alone.start)
                with torch.inference_mode():  # as in `Space.assign`
                    torch._foreach_copy_([space.tensors[index] for index in group], values)
            torch.clear_autocast_cache()  # it would serve the last member's weights
            with running(alone):
                losses.append(loss().to(space.device, copy=True))
        finally:
            with Uninterrupted():
                space.assign(mean)
    torch.clear_autocast_cache()
    return torch.stack(losses)


class _Float32Losses(TorchFunctionMode):
    """A CPU's autocast needs no such help."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOSSES and is_autocasting():
            args = map(widened, args)
        return func(*args, **(kwargs or {}))


class Tolerance(NamedTuple):
    relative: float  # a difference up to this share of a loss's size is rounding
    stretch: float  # by this share of their noise members are moved, to see how steady the loss is
    by_all: bool = False  # whether every member must differ


def tolerance_for(space: Space, has_halves: bool) -> Tolerance:
    if has_halves or rounds_products(space.device):
        return Tolerance(2e-2, 2**-1, by_all=True)  # Rounding is then about as large as the noise.
    if all(tensor.dtype == torch.float64 for tensor in space.tensors):
        return Tolerance(1e-9, 2**-16)
    return Tolerance(1e-5, 2**-8)


def disagreement(
    calls: Calls,
    population: Population,
    batch: Any,
    fast: Mapping[int, Tensor],
    tolerance: Tolerance,
    audit: Callable[[Callable[[], Any]], Any] | None = None,
) -> str | None:
    """How a fast path's values, by member, differ from the true ones. None if rounding or chance can explain it.

    A loss can be chaotic, or jump at a threshold, or draw its dropout masks in another order under vmap. So a
    difference counts only if it is well above what the plain loss does when its members are moved a little and torch's
    generators are moved on. `audit` makes the first plain call, and raises if the loss would write to the weights.
    """

    def plain(member: int, stretch: float = 1.0, draws: int = 0, is_first: bool = False) -> Tensor:
        call = calls.fresh(batch)
        for _ in range(draws):
            for device in {torch.device("cpu"), population.space.device}:
                torch.rand(1, device=device)
        with holding(population, member, stretch), running(range(member, member + 1)):
            return calls.caller.values(audit(call) if audit and is_first else call()).cpu().clone()

    true = {member: plain(member, is_first=place == 0) for place, member in enumerate(fast)}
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


def mostly_agree(has_halves: bool, fast: Tensor, true: Tensor) -> bool:
    """Whether a compiled time step gives what the uncompiled one does. Rounding may flip a few members' choices."""
    fast, true, rounding = fast.double(), true.double(), 5e-2 if has_halves else 1e-3
    size = float(true.nan_to_num(0, 0, 0).abs().mean()) if true.numel() else 0.0
    return 10 * int(fast.isclose(true, rounding, rounding * size, equal_nan=True).sum()) >= 9 * true.numel()


def _distance(first: Tensor, second: Tensor) -> float:
    """The mean difference between two members' values. All failures are alike, as they all rank worst."""
    if first.shape != second.shape:
        first, second = first.mean(), second.mean()
    failed = ~first.isfinite()
    if (failed != ~second.isfinite()).any():
        return float("inf")
    return float((first - second).masked_fill(failed, 0).abs().mean())


@contextmanager
def holding(population: Population, member: int, stretch: float = 1.0) -> Iterator[None]:
    """Within it the module has the member's weights, which the loss must not write to.

    The mean comes back to the bit, without a second copy of a large model. `stretch` multiplies the member's distance
    from the mean.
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
        rounded = partial(population.rounded, span=span, dtype=weight.dtype)
        rows = max(1, block // weight[0].numel())
        for part, left in zip(weight.split(rows), (factors.left * stretch).split(rows, -1), strict=True):
            _add_noise(part, Factors(left, factors.right), rounded, undo)


def _add_noise(weight: Tensor, noise: Factors, rounded: Callable[[Tensor], Tensor], undo: ExitStack) -> None:
    """To subtract the noise again restores most weights. Only those that it does not are kept, with a bit for each."""

    def without_noise(values: Tensor) -> Tensor:
        dtype = working_dtype(values.dtype)
        guess = Factors(-noise.left, noise.right).added_to(values.to(dtype))[0].to(values.dtype)
        if dtype == values.dtype:
            return guess
        return guess.sub_(rounded(noise.added_to(guess))[0] - values)  # Random rounding often leaves it one off.

    def lost_places() -> Tensor:
        """torch indexes by places several times faster than by a mask."""
        return upload(np.flatnonzero(np.unpackbits(np.frombuffer(marks, np.uint8)).view(bool)), weight.device)

    def restore() -> None:
        values = without_noise(weight)
        if lost:
            values.view(-1)[lost_places()] = torch.frombuffer(bytearray(lost), dtype=weight.dtype).to(weight.device)
        weight.copy_(values)

    perturbed = rounded(noise.added_to(weight))[0]
    bits = getattr(torch, f"int{8 * weight.itemsize}")
    is_lost = (without_noise(perturbed).view(bits) ^ weight.view(bits)).bool()
    # As bytes: a tensor kept for each block would pin the holes that its temporaries leave in the heap.
    marks = np.packbits(is_lost.cpu().numpy()).tobytes()
    lost = weight.take(lost_places()).view(torch.uint8).cpu().numpy().tobytes()
    undo.callback(restore)
    weight.copy_(perturbed)
