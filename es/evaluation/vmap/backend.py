"""The batched path: trying it, running it, and checking it against the plain path."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from es.core.errors import TrainingError
from es.core.members import repeating_with
from es.core.population import Population, spans
from es.evaluation.calls import Caller, Calls, Reduce
from es.evaluation.plain import disagreement, tolerance_for
from es.evaluation.vmap.batched import WriteGuard, batched_losses
from es.evaluation.vmap.chunk import Survey, Unbatchable
from es.evaluation.vmap.sizes import default_chunk_size, is_plain_quicker

_CHECKED_TOGETHER = 4  # members: two pairs, whose directions a faulty rule could mix up


class VmapBackend:
    """Any method may raise, and the dispatcher then falls back on the plain path.

    The losses are checked on the first batch, in each new training mode, and whenever a parameter is used in a new way.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._checked_modes: set[tuple[bool, ...]] = set()  # each part's `training`
        self._checked_uses: set[Hashable] = set()
        self._has_halves = False  # whether the loss uses half precision of its own accord

    def default_chunk_size(self, population: Population, batch: Any) -> int | None:
        """Try the path on one member, and see what that takes. None if the plain path would be quicker."""
        caller, space = self.caller, self.caller.space
        survey, short = Survey(measures=True), caller.objective.shortened(space.module, batch)
        with caller.isolated(population) as calls:
            batched_losses(population, range(1), calls.fresh(short.for_sizing), caller.values, survey)
        is_free = caller.options.chunk_size is None and not caller.options.compile and space.device.type == "cpu"
        if is_free and is_plain_quicker(len(population), space.size, survey):
            return None
        # Each time step that was left out would read the weights again, for one row of each example.
        left_out = round(survey.weights_read * (short.times_longer - 1))
        survey.weights_read += left_out
        survey.multiplications += left_out * (caller.objective.count_examples(batch) or 1)
        # Outside torch, the time goes on each member's own work, which is worth sharing however many calls there are.
        survey.calls = 0 if caller.objective.runs_outside_torch else round(survey.calls * short.times_longer)
        if survey.copied:
            uses = ", ".join(f"{space.names[index]} (in {use})" for index, use in survey.copied.items())
            caller.notify(f"these parameters are copied for each member, as their use has no low-rank rule: {uses}")
        self._checked_modes.clear()
        held = caller.objective.held_bytes(space.module, batch)
        return default_chunk_size(
            len(population), survey.member_bytes, space.device, survey, held, caller.options.compile
        )

    def begin(self, population: Population, batch: Any, chunk_size: int) -> None:
        """Get ready for a generation. Every worker calls, whatever its share."""

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        """`reduce` of each member's loss: [len(span), ...], on the device."""
        survey = Survey()
        with calls.tally.counting():
            losses = reduce(batched_losses(population, span, calls.fresh(batch), self.caller.values, survey))
        self._check_uses(calls, population, batch, len(span), survey)
        return losses

    def check_mode(self, population: Population, batch: Any, chunk_size: int) -> None:
        """Check the losses, unless that has been done with the module in its present training mode."""
        mode = tuple(part.training for part in self.caller.space.parts())
        if mode not in self._checked_modes:
            self._check(population, batch, chunk_size, shorten=True)
            self._checked_modes.add(mode)

    def _check_uses(self, calls: Calls, population: Population, batch: Any, chunk_size: int, survey: Survey) -> None:
        if not (uses := self._uses_in(survey)) <= self._checked_uses:
            calls.reset()
            # Only the whole batch is known to read a parameter in the new way.
            self._check(population, batch, chunk_size, shorten=survey.uses <= self._checked_uses)
            self._checked_uses |= uses

    def _uses_in(self, survey: Survey) -> set[Hashable]:
        """It counts as a use if a pass does not read a parameter, which may be read unseen, as in another thread."""
        unread = set(range(len(self.caller.space.tensors))).difference(parameter for _, parameter in survey.uses)
        return {*survey.uses, *unread}

    def _check(self, population: Population, batch: Any, chunk_size: int, shorten: bool) -> None:
        """Compare a few members with plain calls, and raise `Unbatchable` if they differ."""
        caller = self.caller
        with repeating_with(None):  # A plain call has no members to compile a step for.
            if shorten:
                batch = caller.objective.shortened(caller.space.module, batch).for_checking
            try:
                fault = self._compare(population, batch, chunk_size, autocast=False)  # float32 shows far smaller faults
            except Exception as error:
                if isinstance(error, TrainingError) or not caller.autocasts:
                    raise
                fault = self._compare(population, batch, chunk_size, autocast=True)  # The loss cannot run without.
        if fault is not None:
            raise Unbatchable(fault)

    def _compare(self, population: Population, batch: Any, chunk_size: int, autocast: bool) -> str | None:
        """It takes the last members, since a path that ignored where a chunk starts would get the first ones right."""
        caller, audit = self.caller, WriteGuard(self.caller.space).audit
        members = range(len(population))[-min(_CHECKED_TOGETHER, 2 * chunk_size) :]
        survey = Survey(measures=True)
        fast: dict[int, torch.Tensor] = {}
        with caller.isolated(population, autocast) as calls:
            for span in spans(members, chunk_size):
                values = batched_losses(population, span, calls.fresh(batch), caller.values, survey)
                fast.update(zip(span, values, strict=True))
            if len(fast) == _CHECKED_TOGETHER:
                del fast[members[-2]]  # A plain call is dear, and its mirror image shows as much.
            self._has_halves = survey.has_halves
            fault = disagreement(calls, population, batch, fast, tolerance_for(caller.space, self._has_halves), audit)
        if fault is None:
            self._checked_uses |= self._uses_in(survey)
        return fault
