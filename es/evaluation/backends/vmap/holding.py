"""Writing one member into the module and taking it out again, to the bit, without a second copy of a large model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from es.noise.population import Factors, Population, spans
from es.space.parameters import working_dtype

_BLOCK_ELEMENTS = 2**20


@contextmanager
def holding(population: Population, member: int, stretch: float = 1.0) -> Iterator[None]:
    """Within it the module has the member's weights, which the loss must not write to.

    `stretch` multiplies the member's distance from the mean.
    """
    span = range(member, member + 1)
    with ExitStack() as undo:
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
            for rows in spans(range(len(weight)), max(1, _BLOCK_ELEMENTS // weight[0].numel())):
                block = Factors(factors.left[..., rows.start : rows.stop] * stretch, factors.right)
                _add_reversibly(weight[rows.start : rows.stop], block, round_member, undo)
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        yield


def _add_reversibly(weight: Tensor, noise: Factors, round_member: Callable[[Tensor], Tensor], undo: ExitStack) -> None:
    """To subtract the noise again restores most weights. Only those that it does not are kept."""

    def without_noise(values: Tensor) -> Tensor:
        opposite = Factors(-noise.left, noise.right)
        return opposite.added_to(values.to(working_dtype(values.dtype)))[0].to(values.dtype)

    perturbed = round_member(noise.added_to(weight))[0]
    back = without_noise(perturbed)
    places = ((back != weight) | (back.signbit() != weight.signbit())).flatten().nonzero()[:, 0]
    lost = weight.flatten()[places]
    places = places.int()

    def restore() -> None:
        values = without_noise(weight)
        values.view(-1)[places] = lost
        weight.copy_(values)

    if places.nbytes + lost.nbytes < weight.nbytes:
        undo.callback(restore)
    else:
        undo.callback(weight.copy_, weight.clone())
    weight.copy_(perturbed)
