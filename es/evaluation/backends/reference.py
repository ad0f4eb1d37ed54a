"""The slow, obvious path: write each member into the module, and call the loss. It works for any loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from es.members import running
from es.noise.population import Population


def reference_losses(population: Population, span: range, loss: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """`loss` of each member of `span`, stacked. It gets a vector, or the module with the member's weights.

    The mean comes back from a copy, also after an error. Subtracting the noise again would not restore it.
    """
    space = population.space
    if space.module is None:
        return torch.stack([loss(population[member]).cpu() for member in span])
    mean = space.snapshot()
    losses = []
    for member in span:
        try:
            for parameter, tensor in enumerate(space.tensors):
                if parameter not in space.ties:
                    tensor.detach().copy_(population.members(parameter, range(member, member + 1))[0])
            torch.clear_autocast_cache()  # it would serve the last member's weights
            with running(range(member, member + 1)):
                losses.append(loss(space.module).to(space.device))
        finally:
            space.assign(mean)
    torch.clear_autocast_cache()
    return torch.stack(losses)
