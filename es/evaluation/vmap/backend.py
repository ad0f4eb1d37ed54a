"""Planning, checking and running the batched path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from es.core.errors import TrainingError
from es.core.noise.rounding import rounds_products
from es.core.population import Population
from es.evaluation.calls import Backend, Caller, Calls, Reduce
from es.evaluation.vmap import verification
from es.evaluation.vmap.audit import audit
from es.evaluation.vmap.batched import Survey, Use, batched_losses
from es.evaluation.vmap.chunk import Unbatchable
from es.evaluation.vmap.chunking import default_chunk_size, keep_temporaries_in_heap
from es.evaluation.vmap.flattening import recurrent_layers, without_flattening
from es.evaluation.vmap.padding import padding_encoders, zeroing_padding


class VmapBackend(Backend):
    """It is checked on the first batch, in each new training mode, and whenever a parameter is used in a new way."""

    batches = True

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._encoders = padding_encoders(caller.space.module)
        self._recurrent = recurrent_layers(caller.space.module)
        self._checked_modes: set[tuple[bool, ...]] = set()  # each part's `training`
        self._checked_uses: set[Use] = set()
        self._last_uses: set[Use] | None = None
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
            self._batched(population, range(1), calls.fresh(batch), caller.mean, survey)
        if survey.slow:
            uses = ", ".join(f"{caller.space.names[index]} (in {use})" for index, use in survey.slow.items())
            caller.notify(f"these parameters are copied for each member, as their use has no low-rank rule: {uses}")
        self._checked_modes.clear()
        held = caller.objective.held_bytes(caller.space.module, batch)
        return wanted or default_chunk_size(
            len(population), survey.member_bytes, caller.space.device, survey.products, held, caller.options.compile
        )

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        uses: set[Use] = set()
        with calls.tally.counting():
            losses = self._batched(population, span, calls.fresh(batch), reduce, uses=uses)
        self._check_if_new(calls, population, batch, len(span), uses)
        return losses

    def _check_if_new(self, calls: Calls, population: Population, batch: Any, size: int, uses: set[Use]) -> None:
        if uses == self._last_uses:
            return
        if new := self._with_unread(uses) - self._checked_uses:
            calls.reset()
            if (fault := self._check(population, batch, size)) is not None:
                raise Unbatchable(fault)
            self._checked_uses |= new
        self._last_uses = uses

    def _batched(
        self,
        population: Population,
        span: range,
        call: Callable[[], Any],
        reduce: Reduce,
        survey: Survey | None = None,
        uses: set[Use] | None = None,
    ) -> torch.Tensor:
        with zeroing_padding(self._encoders), without_flattening(self._recurrent):
            return batched_losses(population, span, call, reduce, survey, uses)

    def _with_unread(self, uses: set[Use]) -> set[Use]:
        """A parameter that a pass no longer reads may be read out of its sight, as in another thread."""
        unread = set(range(len(self.caller.space.tensors))).difference(parameter for _, parameter in uses)
        return uses | {(None, parameter) for parameter in unread}

    def fault(self, population: Population, batch: Any, chunk_size: int) -> str | None:
        modes = tuple(part.training for part in self.caller.space.parts())
        if modes in self._checked_modes:
            return None
        fault = self._check(population, batch, chunk_size)
        self._checked_modes.add(modes)
        return fault

    def _check(self, population: Population, batch: Any, chunk_size: int) -> str | None:
        """Compare a few members with plain calls. Returns how they differ, if they do."""
        caller = self.caller
        with caller.isolated(population) as calls:
            audit(caller.space, calls.fresh(batch))  # The plain calls must not write to the weights.
        if caller.space.device.type == "meta":  # which has no values to compare
            return None
        try:
            return self._disagreement(population, batch, chunk_size, autocast=False)  # float32 shows far smaller faults
        except Exception as error:
            if isinstance(error, TrainingError) or not caller.autocasts:
                raise
            return self._disagreement(population, batch, chunk_size, autocast=True)  # The loss cannot run without.

    def _disagreement(self, population: Population, batch: Any, chunk_size: int, autocast: bool) -> str | None:
        caller = self.caller
        survey = Survey()
        fast: dict[int, torch.Tensor] = {}
        uses: set[Use] = set()
        with caller.isolated(population, autocast) as calls:
            for span in verification.spans_to_check(population, chunk_size):
                values = self._batched(population, span, calls.fresh(batch), caller.values, survey, uses)
                fast.update(zip(span, values, strict=True))
            if len(fast) == 4:
                del fast[len(population) - 2]  # A plain call is dear, and its mirror image shows as much.
            self._has_halves = survey.has_halves
            plain = partial(self._plain_call, calls, batch)
            fault = verification.disagreement(population, fast, plain, self._tolerance(survey.has_halves))
        if fault is None:
            self._checked_uses |= self._with_unread(uses)
        return fault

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
