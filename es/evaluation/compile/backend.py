"""Choosing, in each generation, the trace that stands for a chunk, and making one if none does."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import _pop_mode_temporarily
from torch.utils import _python_dispatch

from es.core.batches import copy_of, outline, tensors_in
from es.core.generators import seeded
from es.core.members import Step, from_members, per_member, repeating_with
from es.core.noise.philox import Key, Stream
from es.core.noise.rounding import rounds_products
from es.core.observations import Tally
from es.core.population import Population
from es.evaluation import plain as verification
from es.evaluation.calls import Caller, Calls, Reduce
from es.evaluation.compile.guards import DryRun, Watch
from es.evaluation.compile.trace import Trace
from es.evaluation.precision import is_autocasting
from es.evaluation.vmap.backend import VmapBackend
from es.evaluation.vmap.batched import Use
from es.evaluation.vmap.chunk import outside_vmap

_KEPT_BYTES = 2**30  # of the state of loops that have not been used in this generation
_COPIED_BYTES = 2**20  # A larger tensor of the state, such as a cache, is handed back without a copy.


class _Loop:
    """One step, traced on fixed copies of its state."""

    def __init__(self, noise: FixedNoise, state: list[Tensor], varies: list[bool]) -> None:
        self.noise = noise
        self.state = [tensor.clone(memory_format=torch.contiguous_format) for tensor in state]
        self.varies = varies
        self.trace: Trace
        self.watch: Watch

    def holds(self) -> bool:
        """A step has no dry run. If the watch cannot vouch for it, it is traced anew."""
        return self.trace.objection is not None or (self.watch.holds() and self.trace.holds())

    def once(self, step: Callable[[list[Tensor]], list[Tensor]]) -> Tensor:
        """Under vmap: take the step, and leave the new state in the place of the old."""
        pairs = zip(self.state, self.varies, strict=True)
        old = [from_members(tensor) if varies else tensor for tensor, varies in pairs]
        changes = [(target, new) for target, new in zip(old, step(list(old)), strict=True) if new is not target]
        for target, new in [(target, new.clone()) for target, new in changes]:  # A new one may view an old one.
            target.copy_(new)
        return torch.zeros(())

    def load(self, state: list[Tensor]) -> None:
        for fixed, tensor in zip(self.state, state, strict=True):
            if tensor.data_ptr() != fixed.data_ptr():
                fixed.copy_(tensor)


class Loops:
    """Every shape of a step is compiled, so a result never depends on which shapes a worker has met before."""

    def __init__(self, caller: Caller, batched: Batched) -> None:
        self._caller = caller
        self._batched = batched
        self._loops: dict[Hashable, _Loop] = {}
        self._current: set[Hashable] = set()  # those that are known to hold in this generation

    @property
    def was_used(self) -> bool:
        """In this generation."""
        return bool(self._current)

    def begin_generation(self) -> None:
        idle = [key for key in self._loops if key not in self._current]
        while sum(tensor.nbytes for key in idle for tensor in self._loops[key].state) > _KEPT_BYTES:
            del self._loops[idle.pop(0)]
        self._current.clear()

    def repeat(
        self,
        population: Population,
        span: range,
        step: Step,
        model: nn.Module,
        state: list[Tensor],
        times: int,
        *options: Hashable,
    ) -> list[Tensor]:
        """It is called under vmap, for the members `span`."""
        varies = [_functorch.is_batchedtensor(tensor) for tensor in state]
        physical = [per_member(tensor) if own else tensor for tensor, own in zip(state, varies, strict=True)]
        with _pop_mode_temporarily(), _python_dispatch._pop_mode_temporarily(), outside_vmap():  # the audit too
            forms = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in physical)
            key = (step, options, len(span), forms, tuple(varies), torch.get_num_threads(), is_autocasting())
            loop = self._loops.get(key)
            if loop is None or not (key in self._current or loop.holds()):
                buffers = population.buffers(span)
                loop = self._loops[key] = _Loop(FixedNoise(population, buffers), physical, varies)
                self._compile(loop, lambda state: step(model, state, *options), [step, model, options])
            self._current.add(key)
            if loop.trace.objection is None:
                loop.noise.load(population, span)
                loop.load(physical)
                for _ in range(times):
                    loop.trace.run()
                physical = [tensor.clone() if tensor.nbytes < _COPIED_BYTES else tensor for tensor in loop.state]
        if loop.trace.objection is None:
            return [from_members(tensor) if own else tensor for tensor, own in zip(physical, varies, strict=True)]
        self._caller.notify(f"the loss runs uncompiled, as {loop.trace.objection}")
        for _ in range(times):
            state = step(model, state, *options)
        return state

    def _compile(self, loop: _Loop, step: Callable[[list[Tensor]], list[Tensor]], roots: list[Any]) -> None:
        members = loop.noise.members
        start = [tensor.clone() if tensor.nbytes < _COPIED_BYTES else tensor for tensor in loop.state]

        def call() -> None:
            self._batched(members, range(len(members)), lambda: loop.once(step))

        # Whether a worker has to trace must not move its generators.
        with seeded(Key(0, Stream.LOSS), self._caller.space.device):
            torch.clear_autocast_cache()
            loop.trace = Trace(self._caller, call, loop.noise.tensors, loop.state)
            torch.clear_autocast_cache()
            loop.watch = Watch(roots)
            if loop.trace.objection is None:
                loop.trace.compile(before_each_run=lambda: loop.load(start))
                loop.trace.capture()


Batched = Callable[[Population, range, Callable[[], Any]], Tensor]  # (members, span, a call of the loss) -> values
_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, np.generic, torch.dtype, torch.device)


class FixedNoise:
    """A chunk's members, in tensors that stay where they are from chunk to chunk."""

    def __init__(self, population: Population, buffers: list[Tensor]) -> None:
        self.tensors = [buffer.clone(memory_format=torch.contiguous_format) for buffer in buffers]
        self.members = population.on_buffers(self.tensors)

    def load(self, population: Population, span: range) -> None:
        buffers = population.buffers(span)
        for tensor, buffer in zip(self.tensors, buffers, strict=True):
            tensor.copy_(buffer)


class _Identity:
    """An object of the batch that we cannot see into. It stays alive, so that no other can take its id."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.held is self.held


def _describe(leaf: Any) -> object:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.shape, leaf.dtype, leaf.tobytes()
    return (type(leaf), leaf) if isinstance(leaf, _PLAIN) else _Identity(leaf)


def batch_key(batch: Any) -> object:
    """All of a batch but the values in its tensors."""
    return outline(batch, _describe)


class TracedChunk:
    def __init__(
        self,
        caller: Caller,
        batched: Batched,
        population: Population,
        buffers: list[Tensor],
        batch: Any,
        dry_run: DryRun,
    ):
        self._caller = caller
        self._batched = batched
        self._noise = FixedNoise(population, buffers)
        self._batch = copy_of(batch)
        self._batch_tensors = [tensor.detach() for tensor in tensors_in(self._batch)]
        self.dry_run = dry_run
        self.is_compiled = False
        self.generations = 0  # in which it has been used
        self.watch = Watch([caller.objective, caller.space.module, self._batch])  # It sees side effects as changes.
        with caller.isolated(population) as calls:
            self.trace = self.record(calls)

    def record(self, calls: Calls) -> Trace:
        calls.reset()
        torch.clear_autocast_cache()  # A cast that it served would be missing from the trace.
        members = self._noise.members

        def call() -> Tensor:
            loss = partial(self._caller.objective, self._caller.space.module, copy_of(self._batch))
            return self._batched(members, range(len(members)), loss)

        return Trace(self._caller, call, self._noise.tensors)

    def load_batch(self, batch: Any) -> None:
        for fixed, tensor in zip(self._batch_tensors, tensors_in(batch), strict=True):
            fixed.copy_(tensor.detach())

    def values(self, calls: Calls, population: Population, span: range) -> Tensor:
        """[members, values], until the next run."""
        self._noise.load(population, span)
        calls.rewind()
        return self.trace.run()[0]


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
