"""The two ways to compile a loss: as a whole, or only the time step that it repeats. All else runs under vmap."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import _pop_mode_temporarily
from torch.utils import _python_dispatch

from es.core.batches import copy_of, tensors_in
from es.core.hardware import rounds_products
from es.core.members import Step, from_members, per_member, repeating_with
from es.core.noise.philox import Key, Stream
from es.core.observations import Tally
from es.core.population import Population
from es.core.scopes import seeded
from es.evaluation.calls import Caller, Calls, Reduce
from es.evaluation.compile.compiler import TracedPass
from es.evaluation.compile.guards import DryRun, ValueWatch, batch_key
from es.evaluation.plain import disagreement, mostly_agree, tolerance_for
from es.evaluation.precision import is_autocasting
from es.evaluation.vmap.backend import VmapBackend
from es.evaluation.vmap.chunk import outside_vmap

MOST_COMPILED = 8  # different passes in a run. More would spend the run on compiling.
_KEPT = 8  # traces of whole chunks
_RESTLESS = 4  # generations in a row that each needed a new trace
_DRY_RUN_EVERY = 128  # generations, even if the watch has seen no change
_GIVEN_UP = "none"  # among the signatures: nothing more is compiled in this run
_KEPT_STEPS, _KEPT_BYTES = 64, 2**30  # that have not been used in this generation, and of their state
_COPIED_BYTES = 2**20  # A larger tensor of the state, such as a cache, is handed back without a copy.


def _can_trace(caller: Caller, population: Population) -> bool:
    """If not, the user is told why."""
    if caller.objective.runs_outside_torch:
        reason = "most of its work is done outside torch"
    elif Tally(caller.space.parts()).norms:
        reason = "an ObservationNorm counts what it sees"
    elif not population.has_buffers(caller.chunk_size):
        reason = "its members are too large to be the inputs of a graph, or are raced"
    else:
        return True
    caller.notify(f"the loss runs uncompiled, as {reason}")
    return False


def _changes_by_itself(caller: Caller, population: Population, batch: Any) -> bool:
    first, second = (DryRun(caller, population, batch) for _ in range(2))
    return first.kernels != second.kernels


class _TracedChunk:
    """A whole call of the loss, traced on a fixed copy of the batch, with its guards."""

    def __init__(self, caller: Caller, population: Population, span: range, batch: Any, dry_run: DryRun) -> None:
        self.is_compiled = False
        self.generations = 1  # in which it has been used
        self._batch = copy_of(batch)
        self._dry_run = dry_run
        # Made before the call, so that it sees the side effects of the loss as changes.
        self._watch = ValueWatch([caller.objective, caller.space.module, self._batch])
        with caller.isolated(population) as calls:
            calls.reset()
            loss = partial(caller.objective, caller.space.module)
            self.trace = TracedPass(caller, population, span, loss, self._batch)

    def serves(self, batch: Any, generation: int, dry_run: Callable[[], DryRun]) -> bool:
        """Load a batch that has the same key, and see whether the loss still does what was traced."""
        for fixed, tensor in zip(tensors_in(self._batch), tensors_in(batch), strict=True):
            fixed.detach().copy_(tensor.detach())
        is_unchanged = generation % _DRY_RUN_EVERY > 0 and self._watch.holds()
        return self.trace.holds() and (is_unchanged or dry_run().kernels == self._dry_run.kernels)


class CompiledChunks(VmapBackend):
    """Chooses, in each generation, the trace that stands for a chunk, and makes one if none does.

    Whether a chunk is compiled decides its last bits. So all workers decide it alike, at the start of a generation, and
    from nothing but the loss, the batch and the `signatures` of the passes so far, which checkpoints keep.
    """

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self.signatures: list[str] = []
        self._traced: list[tuple[object, _TracedChunk]] = []  # with their keys, the last used first
        self._population: Population | None = None
        self._chosen: dict[int, _TracedChunk] = {}  # for that population, by chunk size
        self._restless = 0

    def adopt(self, signatures: list[str]) -> None:
        self.signatures = list(signatures)
        self._traced.clear()

    def begin(self, population: Population, batch: Any, chunk_size: int) -> None:
        self._population, self._chosen = population, {}
        if _GIVEN_UP in self.signatures or not _can_trace(self.caller, population):
            return
        full = min(chunk_size, len(population))
        dry_run = cache(partial(DryRun, self.caller, population, batch))
        for size in dict.fromkeys([full, len(population) % full or full]):
            chunk = self._choose(population, range(size), batch, dry_run)
            if (reason := chunk.trace.fallback_reason) is not None:
                self.caller.notify(f"the loss runs uncompiled, as {reason}")
                self.signatures.append(_GIVEN_UP)
                self._chosen = {}
                return
            if chunk.is_compiled:
                self._chosen[size] = chunk
        is_new = any(chunk.generations == 1 for chunk in self._chosen.values())
        self._restless = self._restless + 1 if is_new else 0
        if self._restless == _RESTLESS:
            self.caller.notify(
                "the loss is traced anew in every generation, which is slow, as a Python value that it reads keeps "
                "changing: keep that value in a tensor, and change it in place or pass it in the batch"
            )

    def _choose(self, population: Population, span: range, batch: Any, dry_run: Callable[[], DryRun]) -> _TracedChunk:
        caller = self.caller
        precision = torch.get_default_dtype(), rounds_products(caller.space.device), is_autocasting(), caller.autocasts
        key = len(span), batch_key(batch), torch.get_num_threads(), precision
        for place, (known, chunk) in enumerate(self._traced):
            if known == key and chunk.serves(batch, population.generation, dry_run):
                self._traced.insert(0, self._traced.pop(place))
                chunk.generations += 1
                if chunk.trace.may_capture:  # only now, since a trace may serve a single generation
                    with caller.isolated(population):
                        chunk.trace.capture()
                return chunk
        with torch.inference_mode(False):
            chunk = _TracedChunk(caller, population, span, batch, dry_run())
        if chunk.trace.fallback_reason is None:
            with caller.isolated(population) as calls:
                self._check_uses(calls, population, batch, len(span), chunk.trace.survey)
                calls.reset()
                self._compile(chunk, calls, population, batch)
        self._traced = [(key, chunk), *self._traced[: _KEPT - 1]]
        return chunk

    def _compile(self, chunk: _TracedChunk, calls: Calls, population: Population, batch: Any) -> None:
        """If this loss should never be compiled, the trace gets a fallback reason."""
        trace = chunk.trace
        is_new = trace.signature not in self.signatures
        if is_new and len(self.signatures) >= MOST_COMPILED:
            self.caller.notify(
                f"the loss runs uncompiled, as it has taken over {MOST_COMPILED} forms, and each would be compiled "
                "anew: pad batches to one shape"
            )
        elif is_new and _changes_by_itself(self.caller, population, batch):
            trace.fallback_reason = "two calls of it differ, so it reads something that changes by itself"
        elif (values := trace.compile(before_each_run=calls.rewind)) is not None:
            if (fault := self._miscompiled(calls, population, batch, values, trace.values)) is not None:
                trace.fallback_reason = f"its compiled form is wrong ({fault})"
                return
            chunk.is_compiled = True
            if is_new:
                self.signatures.append(trace.signature)

    def _miscompiled(self, calls: Calls, population: Population, batch: Any, values: Tensor, traced: Any) -> str | None:
        tolerance = tolerance_for(self.caller.space, self.caller.autocasts or self._has_halves)
        if (values - traced).abs().mean() <= tolerance.relative * traced.abs().mean():
            return None
        fast = {member: values[member].clone() for member in {0, len(values) // 2, len(values) - 1}}
        return disagreement(calls, population, batch, fast, tolerance)

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> Tensor:
        if population is not self._population or (chunk := self._chosen.get(len(span))) is None:
            return super().losses(calls, population, span, batch, reduce)
        chunk.trace.load(population, span)
        calls.rewind()
        return reduce(chunk.trace.run())


class _TracedStep:
    """One time step, traced and compiled on fixed copies of its state. `varies` says which differ between members."""

    def __init__(
        self,
        caller: Caller,
        population: Population,
        span: range,
        step: partial[Any],
        state: list[Tensor],
        varies: list[bool],
    ) -> None:
        self.state = [tensor.clone(memory_format=torch.contiguous_format) for tensor in state]

        def once(_: None) -> Tensor:
            old = _hidden(self.state, varies)
            changes = [(target, new) for target, new in zip(old, step(list(old)), strict=True) if new is not target]
            for target, new in [(target, new.clone()) for target, new in changes]:  # A new one may view an old one.
                target.copy_(new)
            return torch.zeros((), device=caller.space.device)

        # Whether a worker traces must not move its generators.
        with seeded(Key(0, Stream.LOSS), caller.space.device) as rewind:
            self.trace = TracedPass(caller, population, span, once, None, self.state)
            self._watch, traced = ValueWatch([step]), copy_of(self.state)

            def start_again() -> None:
                rewind()
                self.load(state)

            if self.trace.fallback_reason is None and self.trace.compile(start_again) is not None:
                has_halves = caller.autocasts or self.trace.survey.has_halves or rounds_products(caller.space.device)
                has_halves |= any(tensor.element_size() < 4 for tensor in caller.space.tensors)
                if not all(map(partial(mostly_agree, has_halves), self.state, traced)):
                    self.trace.fallback_reason = "its compiled step gives another state"
                self.trace.capture()

    def holds(self) -> bool:
        """A step has no dry run. If the watch cannot vouch for it, it is traced anew."""
        return self.trace.fallback_reason is not None or (self._watch.holds() and self.trace.holds())

    def load(self, state: list[Tensor]) -> None:
        for fixed, tensor in zip(self.state, state, strict=True):
            if tensor.data_ptr() != fixed.data_ptr():
                fixed.copy_(tensor)

    def copied_state(self) -> list[Tensor]:
        return [tensor.clone() if tensor.nbytes < _COPIED_BYTES else tensor for tensor in self.state]


def _hidden(state: list[Tensor], varies: list[bool]) -> list[Tensor]:
    return [from_members(tensor) if own else tensor for tensor, own in zip(state, varies, strict=True)]


def _take_step(step: Step, model: nn.Module, options: tuple[Hashable, ...], state: list[Tensor]) -> list[Tensor]:
    return step(model, state, *options)


class CompiledSteps(VmapBackend):
    """Compiles the steps that a loss hands to `repeat`, such as a language model's padded pass.

    Every shape of a step is compiled, so a result never depends on which shapes a worker has met before.
    """

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._can_trace = False
        self._steps: dict[Hashable, _TracedStep] = {}
        self._current: set[Hashable] = set()  # those that are known to hold in this generation

    def begin(self, population: Population, batch: Any, chunk_size: int) -> None:
        self._can_trace = _can_trace(self.caller, population)
        idle = [key for key in self._steps if key not in self._current]
        while len(idle) > _KEPT_STEPS or sum(t.nbytes for key in idle for t in self._steps[key].state) > _KEPT_BYTES:
            del self._steps[idle.pop(0)]
        self._current.clear()

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> Tensor:
        with repeating_with(partial(self._repeat, population, span) if self._can_trace else None):
            losses = super().losses(calls, population, span, batch, reduce)
        if self._can_trace and not self._current:
            self.caller.notify("the loss runs uncompiled, as it has no pass of a fixed shape")
        return losses

    def _repeat(
        self,
        population: Population,
        span: range,
        step: Step,
        model: nn.Module,
        state: list[Tensor],
        times: int,
        *options: Any,
    ) -> list[Tensor]:
        """It is called under vmap, for the members `span`."""
        varies = [_functorch.is_batchedtensor(tensor) for tensor in state]
        physical = [per_member(tensor) if own else tensor for tensor, own in zip(state, varies, strict=True)]
        forms = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in physical)
        key = (step, options, len(span), forms, tuple(varies), torch.get_num_threads(), is_autocasting())
        take_step = partial(_take_step, step, model, options)
        with _pop_mode_temporarily(), _python_dispatch._pop_mode_temporarily(), outside_vmap():  # the guard too
            traced = self._steps.get(key)
            if traced is None or not (key in self._current or traced.holds()):
                traced = self._steps[key] = _TracedStep(self.caller, population, span, take_step, physical, varies)
            self._current.add(key)
            if traced.trace.fallback_reason is None:
                traced.trace.load(population, span)
                traced.load(physical)
                for _ in range(times):
                    traced.trace.run()
                physical = traced.copied_state()
        if traced.trace.fallback_reason is None:
            return _hidden(physical, varies)
        self.caller.notify(f"the loss runs uncompiled, as {traced.trace.fallback_reason}")
        for _ in range(times):
            state = take_step(state)
        return state
