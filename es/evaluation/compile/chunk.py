"""A whole chunk's pass as a trace, on fixed copies of its noise and its batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from es.core.batches import copy_of, outline, tensors_in
from es.core.population import Population
from es.evaluation.calls import Caller, Calls
from es.evaluation.compile.dry_run import DryRun
from es.evaluation.compile.trace import Trace
from es.evaluation.compile.watch import Watch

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
