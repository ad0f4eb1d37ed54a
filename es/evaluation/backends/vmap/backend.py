"""Planning, checking and running the batched path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from es.errors import TrainingError
from es.evaluation.backends.vmap import verification
from es.evaluation.backends.vmap.audit import audit
from es.evaluation.backends.vmap.batched import Survey, batched_losses
from es.evaluation.backends.vmap.chunking import default_chunk_size, keep_temporaries_in_heap
from es.evaluation.backends.vmap.flattening import recurrent_layers, without_flattening
from es.evaluation.backends.vmap.padding import padding_encoders, zeroing_padding
from es.evaluation.calls import Caller, Calls
from es.noise.population import Population
from es.noise.rounding import rounds_products
from es.protocols import Backend, Plan, Reduce


class VmapBackend(Backend):
    batches = True

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._encoders = padding_encoders(caller.space.module)
        self._recurrent = recurrent_layers(caller.space.module)
        self._checked: set[tuple[bool, ...]] = set()  # the training modes in which the plan has been checked
        self._has_halves = False  # whether the loss uses half precision of its own accord
        keep_temporaries_in_heap()

    @classmethod
    def suits(cls, caller: Caller) -> bool:
        return caller.space.module is not None

    def plan(self, population: Population, batch: Any, wanted: int | None) -> int:
        """Try the path on one member, and see what that takes."""
        caller = self.caller
        survey = Survey()
        with caller.isolated(population) as calls:
            audit(caller.space, calls.fresh(batch))
            self._batched(population, range(1), calls.fresh(batch), caller.mean, survey)
        if survey.slow:
            uses = ", ".join(f"{caller.space.names[index]} (in {use})" for index, use in survey.slow.items())
            caller.notify(f"these parameters are copied for each member, as their use has no low-rank rule: {uses}")
        self._checked.clear()
        held = caller.objective.held_bytes(caller.space.module, batch)
        return wanted or default_chunk_size(
            len(population), survey.member_bytes, caller.space.device, survey.products, held, caller.options.compile
        )

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        with calls.tally.counting():
            return self._batched(population, span, calls.fresh(batch), reduce)

    def _batched(
        self, population: Population, span: range, call: Callable[[], Any], reduce: Reduce, survey: Survey | None = None
    ) -> torch.Tensor:
        with zeroing_padding(self._encoders), without_flattening(self._recurrent):
            return batched_losses(population, span, call, reduce, survey)

    def fault(self, population: Population, batch: Any, plan: Plan) -> str | None:
        modes = tuple(part.training for part in self.caller.space.parts())
        if modes in self._checked or self.caller.space.device.type == "meta":  # which has no values to compare
            return None
        try:
            fault = self._disagreement(population, batch, plan, autocast=False)  # float32 shows far smaller faults
        except Exception as error:
            if isinstance(error, TrainingError) or self.caller.options.precision == "float32":
                raise
            fault = self._disagreement(population, batch, plan, autocast=True)  # The loss cannot run without.
        self._checked.add(modes)
        return fault

    def _disagreement(self, population: Population, batch: Any, plan: Plan, autocast: bool) -> str | None:
        caller = self.caller
        survey = Survey()
        fast: dict[int, torch.Tensor] = {}
        with caller.isolated(population, autocast) as calls:
            for span in verification.spans_to_check(population, plan.chunk_size):
                values = self._batched(population, span, calls.fresh(batch), caller.values, survey)
                fast.update(zip(span, values, strict=True))
            if len(fast) == 4:
                del fast[len(population) - 2]  # A plain call is dear, and its mirror image shows as much.
            self._has_halves = survey.has_halves
            plain = partial(self._plain_call, calls, batch)
            return verification.disagreement(population, fast, plain, self._tolerance(survey.has_halves))

    def _plain_call(self, calls: Calls, batch: Any) -> Callable[[], torch.Tensor]:
        call = calls.fresh(batch)
        return lambda: self.caller.values(call())

    def _tolerance(self, has_halves: bool) -> verification.Tolerance:
        space = self.caller.space
        if has_halves or rounds_products(space.device):
            return verification.HALF
        if all(tensor.dtype == torch.float64 for tensor in space.tensors):
            return verification.FLOAT64
        return verification.FLOAT32
