"""Members' losses, from the fastest back end that is right."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from es.core.batches import element_count
from es.core.errors import TrainingError, first_line, is_out_of_memory
from es.core.objectives import PointFunction
from es.core.population import Population, as_losses, spans
from es.evaluation.calls import Backend, Caller, Calls, Reduce
from es.evaluation.compile.backend import GraphBackend
from es.evaluation.plain import ReferenceBackend
from es.evaluation.vmap.backend import VmapBackend, size_for_enough_chunks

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


class Evaluator:
    """A member's loss depends on nothing but itself, the plan and the batch."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.plan: Plan | None = None
        self.refusal: str | None = None  # why a chunk of the last share could not be batched after all
        suited = [kind for kind in BACKENDS if kind.suits(caller)]
        self._fast = next((kind(caller) for kind in suited if kind.batches), None)
        if caller.options.compile and self._fast is None:
            caller.notify("the loss runs uncompiled, as only a module's pass can be traced")
        self._plain = next(kind(caller) for kind in suited if not kind.batches)

    def prepare(self, population: Population, batch: Any) -> Plan:
        """Make the plan on the first batch, and again if batches grow to twice the size. Every worker must call."""
        self.caller.space.check_attached()
        if self.plan is None or (self.plan.batched and element_count(batch) > 2 * self.plan.batch_elements):
            self.plan = self._new_plan(population, batch)
        self._make_enough_chunks(self.plan, len(population))
        if self.plan.batched:
            self.plan = self._checked(self.plan, population, batch)
        self.plan.in_float32 = self.caller.in_float32
        self.caller.chunk_size = self.plan.chunk_size
        if self._fast is not None and self.plan.batched:
            begin = partial(self._fast.begin, population, batch, self.plan.chunk_size)
            _, refusal = _either(begin, partial(self._try_plainly, population, batch))
            if refusal is not None:
                self.caller.notify(f"the loss runs uncompiled, as it cannot be traced: {refusal}")
        return self.plan

    def _make_enough_chunks(self, plan: Plan, members: int) -> None:
        size = size_for_enough_chunks(members, plan.chunk_size, self.caller.min_chunks)
        if size < plan.chunk_size:
            self.caller.tell_of_smaller_chunks(f"the size {size} in place of {plan.chunk_size}")
            plan.chunk_size = size

    def adopt(self, plan: Plan | None) -> None:
        """Go on with a saved plan, unless the user has since asked for another chunk size."""
        self.plan = plan
        self.caller.in_float32 = plan is not None and plan.in_float32
        if plan is not None and plan.batched:
            plan.chunk_size = self.caller.options.chunk_size or plan.chunk_size

    @property
    def settled(self) -> list[str]:
        """The fast back end's state."""
        return [] if self._fast is None else self._fast.state()

    @settled.setter
    def settled(self, state: list[str]) -> None:
        if self._fast is not None:
            self._fast.restore(state)

    def stop_batching(self, reason: str) -> None:
        """From now on evaluate one member at a time. Every worker must call, in the same generation."""
        self._notify_unbatched(reason)
        self.plan = Plan(1, False, 0, self.caller.in_float32)

    @contextmanager
    def sharing(self, population: Population) -> Iterator[Calls]:
        """Around all calls of `losses` for one share. Call `prepare` first."""
        self.refusal = None
        with self._plain.isolated(population) as calls:
            yield calls

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        """`reduce` of each member's loss, on the host. `span` starts at a chunk's edge, and is not empty."""
        assert self.plan is not None
        if self._fast is None or not self.plan.batched:
            return self._plain.losses(calls, population, span, batch, reduce).cpu()
        found = []
        for chunk in spans(span, self.plan.chunk_size):
            fast = partial(self._fast.losses, calls, population, chunk, batch, reduce)
            plain = partial(self._plain.losses, calls, population, chunk, batch, reduce)
            # This batch may take the loss down a path that the plan has not seen.
            losses, refusal = _either(fast, plain)
            self.refusal = self.refusal or refusal
            found.append(losses)
        return torch.cat(found).cpu()

    def _new_plan(self, population: Population, batch: Any) -> Plan:
        wanted = self.caller.options.chunk_size
        if self._fast is not None:
            plan = partial(self._fast.plan, population, batch, wanted)
            size, refusal = _either(plan, partial(self._try_plainly, population, batch))
            if size is not None:
                return Plan(min(size, len(population)), True, element_count(batch))
            self._notify_unbatched(str(refusal))
        return Plan(self._plain.plan(population, batch, wanted), False, element_count(batch))

    def _checked(self, plan: Plan, population: Population, batch: Any) -> Plan:
        """The same plan, or a plain one if the fast back end gives some members wrong losses."""
        assert self._fast is not None
        check = partial(self._fast.fault, population, batch, plan.chunk_size)
        fault, refusal = _either(check, partial(self._try_plainly, population, batch))
        if reason := fault or refusal:
            self._notify_unbatched(reason)
            return Plan(1, False, plan.batch_elements)
        return plan

    def _try_plainly(self, population: Population, batch: Any) -> None:
        with self.caller.isolated(population) as calls:
            self._plain.losses(calls, population, range(1), batch, self.caller.mean)

    def _notify_unbatched(self, reason: str) -> None:
        reason = re.sub(r"\. .*?(\)?)$", r"\1", reason).rstrip(".")  # torch's first sentence is enough
        self.caller.notify(
            f"all parameters take the slow path, one member at a time, as the loss cannot be batched: {reason}"
        )


def _either(fast: Callable[[], T], plain: Callable[[], T]) -> tuple[T, str | None]:
    """The result of `fast`, or else that of `plain` and the reason. The loss's own errors are raised."""
    outcome = _outcome(fast)
    if not isinstance(outcome, Exception):
        return outcome, None
    result = plain()  # A fault of the loss's own shows up here.
    if not isinstance(_outcome(fast), Exception):
        raise outcome  # It does not repeat, so the back end was not the cause.
    return result, first_line(outcome)


def _outcome(attempt: Callable[[], T]) -> T | Exception:
    """The result, or the error. Our own verdicts are raised, and so is lack of memory: a plan must not depend on it."""
    try:
        return attempt()
    except Exception as error:
        if isinstance(error, TrainingError) or is_out_of_memory(error):
            raise
        return error


_CALLS_TO_SHARE = 8  # of a batched function, in a generation
_HELD_ELEMENTS = 2**20


class FunctionBackend(Backend):
    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        assert isinstance(caller.objective, PointFunction)
        self._function = caller.objective

    @classmethod
    def suits(cls, caller: Caller) -> bool:
        return isinstance(caller.objective, PointFunction)

    def plan(self, population: Population, batch: Any, wanted: int | None) -> int:
        return wanted or (math.ceil(len(population) / _CALLS_TO_SHARE) if self._function.batched else 1)

    def isolated(self, population: Population) -> AbstractContextManager[Calls]:
        return nullcontext(Calls(self.caller, reset=lambda: None, rewind=lambda: None))

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        space = population.space
        rows = self.caller.chunk_size if self._function.batched else max(1, _HELD_ELEMENTS // space.size)
        losses = np.full(len(span), np.nan)
        for part in spans(range(span.start, min(span.stop, self._function.allowed)), rows):
            values = self._function(space.export(population.members(0, part)))
            losses[part.start - span.start : part.stop - span.start] = as_losses(values, len(part))
        return torch.from_numpy(losses)


# Of those that suit a loss, the first that batches is tried, and the first that does not is the fallback.
BACKENDS: list[type[Backend]] = [GraphBackend, VmapBackend, FunctionBackend, ReferenceBackend]
