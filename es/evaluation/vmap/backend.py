"""Planning, checking and running the batched path."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from es.core.errors import TrainingError
from es.core.noise.rounding import rounds_products
from es.core.population import Population
from es.evaluation import plain as verification
from es.evaluation.calls import Backend, Caller, Calls, Reduce
from es.evaluation.vmap.batched import (
    Products,
    Survey,
    Use,
    audit,
    batched_losses,
    padding_encoders,
    recurrent_layers,
    without_flattening,
    zeroing_padding,
)
from es.evaluation.vmap.chunk import Unbatchable

_CHUNKS_TO_SHARE = 8
_FEW_MEMBERS = 8  # Work before the first perturbed layer is done once a chunk, and fewer would not pay for it.


_LARGE_WEIGHTS = 2**25  # elements read in a call: past this they come from main memory, for each chunk anew
_COMPILED_BYTES = 2**27  # A compiled pass has few temporaries, so large weights may be given more rows.
_ROWS_TO_PAY = {128: 2, 1024: 4}  # a product with so many rows is worth leaving only so many chunks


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
    products: Products | None = None,
    held_bytes: int = 0,
    is_compiled: bool = False,
) -> int:
    """A power of two, or the whole population. `held_bytes` is what a member keeps besides, such as a cache."""
    budget = _CPU if device.type == "cpu" else _ACCELERATOR
    member_bytes = max(member_bytes, 1)
    worthwhile = min(budget.least_bytes // member_bytes, math.ceil(population / budget.least_chunks))
    fitting = max(budget.usual_bytes // member_bytes, min(_FEW_MEMBERS, budget.most_bytes // member_bytes))
    if products is not None and products.weights > _LARGE_WEIGHTS:  # as when a language model decodes
        for rows, chunks in _ROWS_TO_PAY.items():
            wanted = math.ceil(rows * products.weights / max(products.multiplications, 1))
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


def keep_temporaries_in_heap() -> None:
    """Spare each chunk the page faults of fresh memory.

    glibc hands large blocks back to the system when they are freed, until it has seen a larger one freed; it learns
    up to 32 MiB. Freeing one untouched block of that size costs nothing, and does nothing with other allocators.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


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
