"""One traced pass, with all that must hold for it to be replayed."""

from __future__ import annotations

import hashlib
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from es.core.errors import first_line, is_out_of_memory
from es.evaluation.calls import Caller
from es.evaluation.compile.compiler import CudaGraph, Program, Segment, compile_all, cut, waits_for_the_gpu
from es.evaluation.compile.recorder import Recorder, Source, needed_for

_DTYPE = operator.attrgetter("dtype")


class Trace:
    """Records `call`, which reads the fixed tensors `noise` and `state`, and may write to the latter.

    If `objection` is set, the call cannot be replayed.
    """

    def __init__(
        self, caller: Caller, call: Callable[[], Tensor | None], noise: Sequence[Tensor], state: Sequence[Tensor] = ()
    ) -> None:
        assert caller.space.module is not None
        self._caller = caller
        self._run: Callable[[], list[Tensor]] | None = None
        self._program: Program | None = None
        self.may_capture = False
        self.result: Tensor | None = None

        recorder = Recorder(noise, state)
        kept = [recorder.value_of(tensor) for tensor in state]
        self._results = []
        generators = _generator_states()
        with recorder.recording(caller.space.module):
            self.result = call()
            self._results = [] if self.result is None else [recorder.value_of(self.result)]
        recorder.protect_inputs()
        self.objection = recorder.objection
        if self.objection is None and _generator_states() != generators:
            self.objection = "it draws from NumPy's or Python's generator"

        kernels = needed_for(recorder.kernels, [*self._results, *kept], with_effects=True)
        self._segments = [] if self.objection else cut(kernels, self._results)
        self._texts = [segment.text() for segment in self._segments]
        self.signature = hashlib.sha256("\n\n".join(self._texts).encode()).hexdigest()[:16]
        self._constants = [value.tensor for value in recorder.constants]

        # Numbers that Python has read are computed again in each generation, by the few kernels that they need.
        read = [value for value, _ in recorder.readings]
        self._readings = [number for _, number in recorder.readings]
        check = Segment(needed_for(recorder.kernels, read, with_effects=False), read)
        self._reread = Program([check], [check.graph()], read) if read else list

        used = (value for kernel in recorder.kernels for value in kernel.inputs())
        inputs = (value for value in used if value.tensor is not None)
        outside = dict.fromkeys(value for value in inputs if value.memory.source is Source.STATE)
        self._inputs: list[Any] = [value.tensor for value in outside]
        self._places = self._where_inputs_lie()
        self._is_on_one_gpu = caller.space.device.type == "cuda" and all(
            value.form[3] == caller.space.device for kernel in kernels for value in kernel.inputs()
        )

    def is_like(self, other: Trace) -> bool:
        """Whether the two would give the same results."""
        if self.signature != other.signature or list(map(id, self._inputs)) != list(map(id, other._inputs)):
            return False
        if len(self._constants) != len(other._constants):
            return False
        pairs: Iterable[Any] = zip(self._constants, other._constants, strict=True)
        return all(a.is_meta or torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)

    def holds(self) -> bool:
        """Whether its tensors lie where they did, and give Python the same numbers. The batch must be loaded."""
        if self._where_inputs_lie() != self._places:
            return False
        with self._as_recorded():
            return self._reread() == self._readings

    def _where_inputs_lie(self) -> list[Any]:
        return [list(map(read, self._inputs)) for read in (Tensor.data_ptr, Tensor.size, Tensor.stride, _DTYPE)]

    def _as_recorded(self) -> AbstractContextManager[Any]:
        """Autocast's casts are in the record, and must not be made again."""
        return self._caller.space.without_autocast()

    def compile(self, before_each_run: Callable[[], None]) -> list[Tensor]:
        """Returns the results of a first run."""
        notify = self._caller.notify
        with self._as_recorded():
            functions = compile_all(self._segments, self._texts, self._caller)
            program = Program(self._segments, functions, self._results)
            try:
                before_each_run()
                results = program()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                notify(f"the traced graph runs uncompiled, as its compiled form fails: {first_line(error)}")
                program = Program(self._segments, [part.graph() for part in self._segments], self._results)
                before_each_run()
                results = program()
            if self._caller.space.device.type == "cuda":
                before_each_run()
                self.may_capture = self._is_on_one_gpu and not waits_for_the_gpu(program)
                if not self.may_capture:
                    notify("the loss moves data between the host and the GPU, so it is not replayed as a CUDA graph")
        self._run = self._program = program
        return results

    def capture(self) -> None:
        """From now on run it as a CUDA graph, if it can be one. Call it where the loss would run, for cuDNN's sake."""
        if self.may_capture and self._program is not None:
            self.may_capture = False
            try:
                with self._as_recorded():
                    self._run = CudaGraph(self._program, self._caller.space.device)
            except RuntimeError as error:  # The program gives the same bits, only with more launches.
                self._caller.notify(f"the loss is not replayed as a CUDA graph, as capture failed: {first_line(error)}")

    def run(self) -> list[Tensor]:
        """The results last until the next run."""
        assert self._run is not None
        with self._as_recorded():
            return self._run()


def _generator_states() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))
