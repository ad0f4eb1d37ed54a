"""The slow, obvious path: write each member into the module, and call the loss. It works for any loss."""

from __future__ import annotations

from typing import Any

import torch

from es.core.interrupts import Uninterrupted
from es.core.members import running
from es.core.population import Population
from es.evaluation.arithmetic import float32_losses
from es.evaluation.calls import Backend, Caller, Calls, Reduce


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
