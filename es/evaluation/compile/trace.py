"""One traced pass for a chunk of members, which can be compiled and then replayed for other chunks."""

from __future__ import annotations

import hashlib
import operator
import pickle
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from es.core.batches import copy_of
from es.core.errors import first_line, is_out_of_memory
from es.core.population import Population
from es.evaluation.calls import Caller
from es.evaluation.compile.compiler import CudaGraph, Program, compile_all, cut, link, waits_for_the_gpu
from es.evaluation.compile.recorder import Origin, Recorder
from es.evaluation.vmap.batched import batched_losses
from es.evaluation.vmap.chunk import Survey

_DTYPE = operator.attrgetter("dtype")


class TracedPass:
    """Records `loss(batch)` under vmap, on a copy of the chunk's noise. Only writes to the tensors `state` last.

    If `fallback_reason` is set, the pass cannot be replayed. Else `values` is what it gave: [members, values].
    """

    def __init__(
        self,
        caller: Caller,
        population: Population,
        span: range,
        loss: Callable[[Any], Any],
        batch: Any,
        state: Sequence[Tensor] = (),
    ) -> None:
        assert caller.space.module is not None
        self._caller = caller
        self._program: Program
        self.may_capture = False
        self.survey = Survey()
        self._noise = [buffer.clone(memory_format=torch.contiguous_format) for buffer in population.buffers(span)]
        members = population.on_buffers(self._noise)

        def call() -> Tensor:
            return batched_losses(members, range(len(span)), partial(loss, copy_of(batch)), caller.values, self.survey)

        self._record = record = Recorder(self._noise, state)
        generators = _generator_states()
        torch.clear_autocast_cache()  # A cast that it served would be missing from the record.
        self.values = record.record(call, caller.space.module)
        torch.clear_autocast_cache()
        self.fallback_reason = record.fallback_reason
        if self.fallback_reason is None and _generator_states() != generators:
            self.fallback_reason = "it draws from NumPy's or Python's generator"

        self._segments = cut(record.needed_for([*record.results, *record.state], with_effects=True), record.results)
        self.signature = hashlib.sha256("\n\n".join(part.text for part in self._segments).encode()).hexdigest()[:16]
        used = [node for node in record.inputs if node.users]
        self._outside = [record.inputs[node] for node in used if node.meta["memory"].origin is Origin.OUTSIDE]
        self._places = self._where_inputs_lie()

        # Numbers that Python has read are computed again in each generation, by the few kernels that they need.
        read = list(record.readings)
        segments = cut(record.needed_for(read, with_effects=False), read)
        self._read_again = link(segments, [part.uncompiled() for part in segments], record.inputs, read)

    def holds(self) -> bool:
        """Whether its tensors lie where they did, and give Python the same numbers. The batch must be loaded."""
        if self._where_inputs_lie() != self._places:
            return False
        with self._caller.space.without_autocast():  # Autocast's casts are in the record, and must not be made again.
            return self._read_again() == list(self._record.readings.values())

    def _where_inputs_lie(self) -> list[Any]:
        return [list(map(read, self._outside)) for read in (Tensor.data_ptr, Tensor.size, Tensor.stride, _DTYPE)]

    def compile(self, before_each_run: Callable[[], None]) -> Tensor | None:
        """Returns the values of a first run. If that fails, it sets `fallback_reason`."""
        caller, record = self._caller, self._record
        with caller.space.without_autocast():
            self._program = link(self._segments, compile_all(self._segments, caller), record.inputs, record.results)
            try:
                before_each_run()
                (values,) = self._program()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.fallback_reason = f"its compiled form fails: {first_line(error)}"
                return None
            if caller.space.device.type == "cuda":
                before_each_run()
                is_on_one_gpu = all(part.devices <= {caller.space.device} for part in self._segments)
                self.may_capture = is_on_one_gpu and not waits_for_the_gpu(self._program)
                if not self.may_capture:
                    caller.notify(
                        "the loss moves data between the host and the GPU, so it is not replayed as a CUDA graph"
                    )
        return values

    def capture(self) -> None:
        """From now on run it as a CUDA graph, if it can be one. Call it where the loss would run, for cuDNN's sake."""
        if self.may_capture:
            self.may_capture = False
            try:
                with self._caller.space.without_autocast():
                    self._program = CudaGraph(self._program, self._caller.space.device)
            except RuntimeError as error:  # The program gives the same bits, only with more launches.
                self._caller.notify(f"the loss is not replayed as a CUDA graph, as capture failed: {first_line(error)}")

    def load(self, population: Population, span: range) -> None:
        """The next runs are for these members."""
        for fixed, buffer in zip(self._noise, population.buffers(span), strict=True):
            fixed.copy_(buffer)

    def run(self) -> Tensor:
        """[members, values], which last until the next run."""
        with self._caller.space.without_autocast():
            return self._program()[0]


def _generator_states() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))
