"""Members' losses, from the fastest path that is right: compiled, batched under vmap, or one member at a time."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from es.core.batches import element_count
from es.core.errors import first_line
from es.core.population import Population, spans
from es.evaluation.calls import Caller, Calls, Reduce, outcome
from es.evaluation.compile.backend import CompiledChunks, CompiledSteps
from es.evaluation.plain import plain_losses
from es.evaluation.vmap.backend import VmapBackend
from es.evaluation.vmap.chunk import Unbatchable
from es.evaluation.vmap.sizes import size_for_enough_chunks

T = TypeVar("T")


@dataclass
class Plan:
    """How members are evaluated. It decides the losses' last bits, so workers share it and checkpoints keep it.

    The journal stores the fields in this order.
    """

    chunk_size: int
    batched: bool
    batch_elements: int  # the size of the batch that it was made for
    in_float32: bool = False  # though bfloat16 was asked for, as its rounding drowned the members' differences


class Dispatcher:
    """A member's loss depends on nothing but itself, the plan and the batch."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.plan: Plan | None = None
        self.fallback_reason: str | None = None  # why a chunk of the last share could not be batched after all
        self.leaves_buffers = False  # The loss is known not to move them, so the mean need not be run for that.
        self.further = torch.empty(0, 0)  # [members, further names], from the last call of `losses`
        self._fast: VmapBackend | None = None
        if caller.space.module is not None:
            compiled = CompiledSteps if caller.objective.repeats_itself else CompiledChunks
            if caller.objective.compiled_by is not None:
                compiled = pkgutil.resolve_name(caller.objective.compiled_by)
            self._fast = compiled(caller) if caller.options.compile else VmapBackend(caller)
        elif caller.options.compile:
            caller.notify("the loss runs uncompiled, as only a module's pass can be traced")

    def prepare(self, population: Population, batch: Any) -> Plan:
        """Make the plan on the first batch, and again if batches grow to twice the size. Every worker must call."""
        caller, fast = self.caller, self._fast
        caller.space.check_attached()
        if self.plan is None or (self.plan.batched and element_count(batch) > 2 * self.plan.batch_elements):
            self.plan = self._new_plan(population, batch)
        size = size_for_enough_chunks(len(population), self.plan.chunk_size, caller.min_chunks)
        if size < self.plan.chunk_size:
            caller.tell_of_smaller_chunks(f"the size {size} in place of {self.plan.chunk_size}")
        self.plan.chunk_size = caller.chunk_size = size
        self.plan.in_float32 = caller.in_float32
        try_plainly = partial(self._try_plainly, population, batch)
        if fast is not None and self.plan.batched:
            if reason := _either(partial(fast.check_mode, population, batch, size), try_plainly)[1]:
                self.stop_batching(reason)
            elif reason := _either(partial(fast.begin, population, batch, size), try_plainly)[1]:
                caller.notify(f"the loss runs uncompiled, as it cannot be traced: {reason}")
        if caller.names is None:  # They decide the length of a member's row.
            self._try_plainly(population, caller.objective.shortened(caller.space.module, batch).for_sizing)
        self.leaves_buffers = self.plan.batched and getattr(fast, "writes_nothing", False)
        return self.plan

    def _new_plan(self, population: Population, batch: Any) -> Plan:
        wanted = self.caller.options.chunk_size
        if self._fast is not None:
            measure = partial(self._fast.default_chunk_size, population, batch)
            size, reason = _either(measure, partial(self._try_plainly, population, batch))
            if size is not None:
                return Plan(min(wanted or size, len(population)), True, element_count(batch))
            if reason is not None:
                self.stop_batching(reason)
        return Plan(1, False, 0)

    def _try_plainly(self, population: Population, batch: Any) -> None:
        with self.caller.isolated(population) as calls:
            plain_losses(calls, population, range(1), batch, self.caller.mean)

    def stop_batching(self, reason: str) -> None:
        """From now on evaluate one member at a time. Every worker must call, in the same generation."""
        reason = re.sub(r"\. .*?(\)?)$", r"\1", reason).rstrip(".")  # torch's first sentence is enough
        self.caller.notify(
            f"all parameters take the slow path, one member at a time, as the loss cannot be batched: {reason}"
        )
        self.plan = Plan(1, False, 0, self.caller.in_float32)
        self.caller.chunk_size = 1

    def adopt(self, plan: Plan | None) -> None:
        """Go on with a saved plan, unless the user has since asked for another chunk size."""
        self.plan = plan
        self.caller.in_float32 = plan is not None and plan.in_float32
        if plan is not None and plan.batched:
            plan.chunk_size = self.caller.options.chunk_size or plan.chunk_size

    @property
    def signatures(self) -> list[str]:
        """Those of the passes that have been compiled. Like the plan, they decide the losses' last bits."""
        return list(self._fast.signatures) if isinstance(self._fast, CompiledChunks) else []

    @signatures.setter
    def signatures(self, signatures: list[str]) -> None:
        if isinstance(self._fast, CompiledChunks):
            self._fast.adopt(signatures)

    def sharing(self, population: Population) -> AbstractContextManager[Calls]:
        """Around all calls of `losses` for one share. Call `prepare` first."""
        self.fallback_reason = None
        return self.caller.isolated(population)

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        """`reduce` of each member's loss, on the host. `span` starts at a chunk's edge, and is not empty."""
        shape: list[int] = []

        def with_further(values: torch.Tensor) -> torch.Tensor:
            if not (count := len(self.caller.further_names)):
                return reduce(values)
            reduced = reduce(values[..., :-count])
            shape[:] = reduced.shape[values.ndim - 1 :]
            return torch.cat([reduced.reshape(*values.shape[:-1], -1), values[..., -count:]], -1)

        found = self._reduced(calls, population, span, batch, with_further)
        if count := len(self.caller.further_names):
            found, self.further = found[:, :-count].reshape(len(span), *shape), found[:, -count:]
        return found

    def _reduced(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        assert self.plan is not None
        if self._fast is None or not self.plan.batched:
            return plain_losses(calls, population, span, batch, reduce).cpu()
        found = []
        for chunk in spans(span, self.plan.chunk_size):
            arguments = calls, population, chunk, batch, reduce
            # This batch may take the loss down a path that the plan has not seen.
            losses, reason = _either(partial(self._fast.losses, *arguments), partial(plain_losses, *arguments))
            self.fallback_reason = self.fallback_reason or reason
            found.append(losses)
        return torch.cat(found).cpu()


def _either(fast: Callable[[], T], plain: Callable[[], T]) -> tuple[T, str | None]:
    """The result of `fast`, or else that of `plain` and the fallback reason. The loss's own errors are raised."""
    found = outcome(fast)
    if not isinstance(found, Exception):
        return found, None
    result = plain()  # A fault of the loss's own shows up here.
    if not isinstance(found, Unbatchable) and not isinstance(outcome(fast), Exception):
        raise found  # It does not repeat, so the fast path was not the cause.
    return result, first_line(found)
