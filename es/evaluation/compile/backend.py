"""Choosing, in each generation, the trace that stands for a chunk, and making one if none does."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from es.core.members import repeating_with
from es.core.noise.rounding import rounds_products
from es.core.observations import Tally
from es.core.population import Population
from es.evaluation.arithmetic import is_autocasting
from es.evaluation.calls import Caller, Calls, Reduce
from es.evaluation.compile.chunk import TracedChunk, batch_key
from es.evaluation.compile.dry_run import DryRun
from es.evaluation.compile.loops import Loops
from es.evaluation.vmap import verification
from es.evaluation.vmap.backend import VmapBackend
from es.evaluation.vmap.batched import Use

MOST_COMPILED = 8  # different passes in a run. More would spend the run on compiling.
_KEPT = 8  # traces
_RESTLESS = 4  # generations in a row that each needed a new trace
_DRY_RUN_EVERY = 128  # generations, even if the watch has seen no change
_GIVEN_UP = "none"  # among the signatures: nothing more is compiled in this run


class GraphBackend(VmapBackend):
    """What cannot be compiled runs under vmap.

    Whether a chunk is compiled decides its last bits. So all workers decide it alike, at the start of a generation, and
    from nothing but the loss, the batch and the signatures of the passes so far, which checkpoints keep.
    """

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._loops = Loops(caller, self._values)
        self._signatures: list[str] = []
        self._traced: list[tuple[object, TracedChunk]] = []  # the last used first
        self._population: Population | None = None
        self._chosen: dict[int, TracedChunk] = {}  # by chunk size
        self._restless = 0

    @classmethod
    def suits(cls, caller: Caller) -> bool:
        return caller.options.compile and super().suits(caller)

    def state(self) -> list[str]:
        return list(self._signatures)

    def restore(self, state: list[str]) -> None:
        self._signatures = list(state)
        self._traced.clear()

    def begin(self, population: Population, batch: Any, chunk_size: int) -> None:
        self._population = None
        self._chosen = {}
        if _GIVEN_UP in self._signatures:
            return
        if (obstacle := self._obstacle(population)) is not None:
            self.caller.notify(f"the loss runs uncompiled, as {obstacle}")
            return
        self._population = population
        if self.caller.objective.repeats_itself:
            self._loops.begin_generation()
            return
        size = min(chunk_size, len(population))
        dry_run = cache(partial(DryRun, self.caller, population, batch))
        for chunk_size in dict.fromkeys([size, len(population) % size or size]):
            chunk = self._choose(population, range(chunk_size), batch, dry_run)
            if _GIVEN_UP in self._signatures:
                self._chosen = {}
                return
            if chunk.is_compiled:
                self._chosen[chunk_size] = chunk
        is_new = any(chunk.generations == 1 for chunk in self._chosen.values())
        self._restless = self._restless + 1 if is_new else 0
        if self._restless == _RESTLESS:
            self.caller.notify(
                "the loss is traced anew in every generation, which is slow, as a Python value that it reads keeps "
                "changing: keep that value in a tensor, and change it in place or pass it in the batch"
            )

    def _obstacle(self, population: Population) -> str | None:
        if self.caller.objective.runs_outside_torch:
            return "most of its work is done outside torch"
        if Tally(self.caller.space.parts()).norms:
            return "an ObservationNorm counts what it sees"
        if not population.has_buffers(self.caller.chunk_size):
            return "its members are too large to be the inputs of a graph, or are raced"
        return None

    def _choose(self, population: Population, span: range, batch: Any, dry_run: Callable[[], DryRun]) -> TracedChunk:
        device = self.caller.space.device
        settings = (
            torch.get_num_threads(),
            torch.get_default_dtype(),
            rounds_products(device),
            is_autocasting(),
            self.caller.autocasts,
        )
        key = len(span), batch_key(batch), settings
        trusts_watch = population.generation % _DRY_RUN_EVERY > 0
        for place, (known, chunk) in enumerate(self._traced):
            if known != key:
                continue
            chunk.load_batch(batch)
            is_vouched_for = trusts_watch and chunk.watch.holds()
            if chunk.trace.holds() and (is_vouched_for or dry_run().kernels == chunk.dry_run.kernels):
                self._traced.insert(0, self._traced.pop(place))
                chunk.generations += 1
                if chunk.trace.may_capture:  # only now, since a trace may serve a single generation
                    with self.caller.isolated(population):
                        chunk.trace.capture()
                return chunk
        chunk = self._trace(population, span, batch, dry_run())
        self._traced = [(key, chunk), *self._traced[: _KEPT - 1]]
        return chunk

    def _trace(self, population: Population, span: range, batch: Any, dry_run: DryRun) -> TracedChunk:
        uses: set[Use] = set()
        batched = partial(self._values, uses=uses)
        with torch.inference_mode(False):
            chunk = TracedChunk(self.caller, batched, population, population.buffers(span), batch, dry_run)
        chunk.generations = 1
        objection = chunk.trace.objection
        if objection is None:
            with self.caller.isolated(population) as calls:
                self._check_if_new(calls, population, batch, len(span), uses)
            objection = self._compile(chunk, population, batch)
        if objection is not None:
            self.caller.notify(f"the loss runs uncompiled, as {objection}")
            self._signatures.append(_GIVEN_UP)
        return chunk

    def _compile(self, chunk: TracedChunk, population: Population, batch: Any) -> str | None:
        """Returns why this loss should never be compiled, if that is so."""
        trace = chunk.trace
        is_known = trace.signature in self._signatures
        if not is_known and len(self._signatures) >= MOST_COMPILED:
            self.caller.notify(
                f"the loss runs uncompiled, as it has taken over {MOST_COMPILED} forms, and each would be compiled "
                "anew: pad batches to one shape"
            )
            return None
        with self.caller.isolated(population) as calls:
            if not is_known and not chunk.record(calls).is_like(trace):
                return "two calls of it differ, so it reads something that changes by itself"
            (values,) = trace.compile(before_each_run=calls.rewind)
            if (fault := self._miscompiled(calls, population, batch, values, trace.result)) is not None:
                return f"its compiled form is wrong ({fault})"
        if not is_known:
            self._signatures.append(trace.signature)
        chunk.is_compiled = True
        return None

    def _check(self, population: Population, batch: Any, chunk_size: int) -> str | None:
        with repeating_with(None):  # A plain call has no members to compile a step for.
            return super()._check(population, batch, chunk_size)

    def _miscompiled(
        self, calls: Calls, population: Population, batch: Any, values: Tensor, traced: Tensor | None
    ) -> str | None:
        assert traced is not None
        tolerance = self._tolerance(self.caller.autocasts or self._has_halves)
        if values.is_meta or (values - traced).abs().mean() <= tolerance.relative * traced.abs().mean():
            return None
        fast = {member: values[member].clone() for member in {0, len(values) // 2, len(values) - 1}}
        return verification.disagreement(population, fast, partial(self._plain_call, calls, batch), tolerance)

    def _values(
        self, members: Population, span: range, loss: Callable[[], Any], uses: set[Use] | None = None
    ) -> Tensor:
        return self._batched(members, span, loss, self.caller.values, uses=uses)

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> Tensor:
        if population is not self._population:
            return super().losses(calls, population, span, batch, reduce)
        if self.caller.objective.repeats_itself:
            with repeating_with(partial(self._loops.repeat, population, span)):
                losses = super().losses(calls, population, span, batch, reduce)
            if not self._loops.was_used:
                self.caller.notify("the loss runs uncompiled, as this model or these rows allow no static cache")
            return losses
        if (chunk := self._chosen.get(len(span))) is None:
            return super().losses(calls, population, span, batch, reduce)
        values = chunk.values(calls, population, span)
        if reduce == self.caller.mean:  # the usual case, in which vmap would cost more than a small chunk does
            return values.mean(1)
        return torch.vmap(reduce)(values).clone()
