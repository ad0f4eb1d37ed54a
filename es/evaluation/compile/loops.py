"""Compiling the steps that a loss hands to `repeat`, such as one token's pass through a language model."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import _pop_mode_temporarily
from torch.utils import _python_dispatch

from es.core.generators import seeded
from es.core.members import Step, from_members, per_member
from es.core.noise.philox import Key, Stream
from es.core.population import Population
from es.evaluation.arithmetic import is_autocasting
from es.evaluation.calls import Caller
from es.evaluation.compile.chunk import Batched, FixedNoise
from es.evaluation.compile.trace import Trace
from es.evaluation.compile.watch import Watch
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
