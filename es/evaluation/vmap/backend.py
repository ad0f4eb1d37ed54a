"""The batched path: choosing the size of its chunks, running it, and checking it against the plain path.

A matrix product's bits depend on its shape. So the size comes from the configuration and the kind of device alone,
never from free memory or from the workers that there are now.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from es.core.errors import TrainingError
from es.core.members import repeating_with
from es.core.population import Population
from es.evaluation.calls import Caller, Calls, Reduce
from es.evaluation.plain import disagreement, tolerance_for
from es.evaluation.vmap.batched import WriteGuard, batched_losses
from es.evaluation.vmap.chunk import Survey, Unbatchable

_CHUNKS_TO_SHARE = 8
_FEW_MEMBERS = 8  # Work before the first perturbed layer is done once a chunk, and fewer would not pay for it.
_LARGE_WEIGHTS = 2**25  # elements read in a call: past this they come from main memory, for each chunk anew
_COMPILED_BYTES = 2**27  # A compiled pass has few temporaries, so large weights may be given more rows.
_ROWS_TO_PAY = {128: 2, 1024: 4}  # a product with so many rows is worth leaving only so many chunks


class VmapBackend:
    """Any method may raise, and the evaluator then falls back on the plain path.

    The losses are checked on the first batch, in each new training mode, and whenever a parameter is used in a new way.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._checked_modes: set[tuple[bool, ...]] = set()  # each part's `training`
        self._checked_uses: set[Hashable] = set()
        self._has_halves = False  # whether the loss uses half precision of its own accord

    def default_chunk_size(self, population: Population, batch: Any) -> int:
        """Try the path on one member, and see what that takes."""
        caller, space = self.caller, self.caller.space
        survey = Survey(measures=True)
        with caller.isolated(population) as calls:
            batched_losses(population, range(1), calls.fresh(batch), caller.mean, survey)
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
            losses = batched_losses(population, span, calls.fresh(batch), reduce, survey)
        self._check_uses(calls, population, batch, len(span), survey)
        return losses

    def check_mode(self, population: Population, batch: Any, chunk_size: int) -> None:
        """Check the losses, unless that has been done with the module in its present training mode."""
        mode = tuple(part.training for part in self.caller.space.parts())
        if mode not in self._checked_modes:
            self._check(population, batch, chunk_size)
            self._checked_modes.add(mode)

    def _check_uses(self, calls: Calls, population: Population, batch: Any, chunk_size: int, survey: Survey) -> None:
        if not (uses := self._uses_in(survey)) <= self._checked_uses:
            calls.reset()
            self._check(population, batch, chunk_size)
            self._checked_uses |= uses

    def _uses_in(self, survey: Survey) -> set[Hashable]:
        """It counts as a use if a pass does not read a parameter, which may be read unseen, as in another thread."""
        unread = set(range(len(self.caller.space.tensors))).difference(parameter for _, parameter in survey.uses)
        return {*survey.uses, *unread}

    def _check(self, population: Population, batch: Any, chunk_size: int) -> None:
        """Compare a few members with plain calls, and raise `Unbatchable` if they differ."""
        caller = self.caller
        with repeating_with(None):  # A plain call has no members to compile a step for.
            with caller.isolated(population) as calls:
                WriteGuard(caller.space).audit(calls.fresh(batch))  # The plain calls must not write to the weights.
            if caller.space.device.type == "meta":  # which has no values to compare
                return
            try:
                fault = self._compare(population, batch, chunk_size, autocast=False)  # float32 shows far smaller faults
            except Exception as error:
                if isinstance(error, TrainingError) or not caller.autocasts:
                    raise
                fault = self._compare(population, batch, chunk_size, autocast=True)  # The loss cannot run without.
        if fault is not None:
            raise Unbatchable(fault)

    def _compare(self, population: Population, batch: Any, chunk_size: int, autocast: bool) -> str | None:
        """It takes the first members and the last, so that one call follows another, as a later chunk does."""
        caller, count = self.caller, len(population)
        size = min(2, chunk_size, count // 2)
        survey = Survey(measures=True)
        fast: dict[int, torch.Tensor] = {}
        with caller.isolated(population, autocast) as calls:
            for span in (range(size), range(count - size, count)):
                values = batched_losses(population, span, calls.fresh(batch), caller.values, survey)
                fast.update(zip(span, values, strict=True))
            if len(fast) == 4:
                del fast[count - 2]  # A plain call is dear, and its mirror image shows as much.
            self._has_halves = survey.has_halves
            fault = disagreement(calls, population, batch, fast, tolerance_for(caller.space, survey.has_halves))
        if fault is None:
            self._checked_uses |= self._uses_in(survey)
        return fault


class _Budget(NamedTuple):
    """Bytes are those of a chunk's largest activation."""

    usual_bytes: int
    most_bytes: int  # allowed if that is what a few members need
    least_bytes: int  # below this, fixed costs rule: Python's on a CPU, and kernel launches on a GPU
    least_chunks: int  # kept even if they are then too small
    held_bytes: int  # that all the members of a chunk may keep


_CPU = _Budget(usual_bytes=2**23, most_bytes=2**24, least_bytes=2**22, least_chunks=4, held_bytes=2**30)
_ACCELERATOR = _Budget(usual_bytes=2**29, most_bytes=2**29, least_bytes=2**25, least_chunks=1, held_bytes=2**32)


def default_chunk_size(
    population: int,
    member_bytes: int,
    device: torch.device,
    survey: Survey | None = None,
    held_bytes: int = 0,
    is_compiled: bool = False,
) -> int:
    """A power of two, or the whole population. `held_bytes` is what a member keeps besides, such as a cache."""
    budget = _CPU if device.type == "cpu" else _ACCELERATOR
    member_bytes = max(member_bytes, 1)
    worthwhile = min(budget.least_bytes // member_bytes, math.ceil(population / budget.least_chunks))
    fitting = max(budget.usual_bytes // member_bytes, min(_FEW_MEMBERS, budget.most_bytes // member_bytes))
    if survey is not None and survey.weights_read > _LARGE_WEIGHTS:  # as when a language model decodes
        for rows, chunks in _ROWS_TO_PAY.items():
            wanted = math.ceil(rows * survey.weights_read / max(survey.multiplications, 1))
            worthwhile = max(worthwhile, min(wanted, population // chunks))
        if is_compiled:
            fitting = max(fitting, min(worthwhile, _COMPILED_BYTES // member_bytes))
    fitting = min(fitting, budget.held_bytes // max(held_bytes, 1))
    size = max(1, min(fitting, max(worthwhile, math.ceil(population / _CHUNKS_TO_SHARE))))
    return size if size == population else 1 << (size.bit_length() - 1)


def size_for_enough_chunks(population: int, size: int, chunks: int) -> int:
    """`size`, if that makes so many chunks. Else whole pairs, where it can, and one or two chunks for each worker."""
    sizes = [size, *(2 * math.ceil(population / (2 * each * chunks)) for each in (1, 2))]
    return next((size for size in sizes if math.ceil(population / size) >= chunks), 1)
