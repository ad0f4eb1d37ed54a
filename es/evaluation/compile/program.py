"""Running a traced pass again. Its inputs are fixed tensors, so on a GPU all of it can be one CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from es.evaluation.compile.compiler import Function
from es.evaluation.compile.segments import Segment
from es.evaluation.compile.tape import Value

# All graphs use the cuBLAS workspace that the first capture has allocated (pytorch/pytorch#193402). So they share a
# pool that outlives them. One in which a capture has failed may be left open, and is kept but not used again.
_pools: dict[torch.device, Any] = {}
_failed_pools: list[Any] = []


class Program:
    """Calls the segments' functions in turn, and drops each tensor after its last use."""

    def __init__(self, segments: Sequence[Segment], functions: Sequence[Function], results: Sequence[Value]) -> None:
        everything = [*results, *(value for segment in segments for value in (*segment.inputs, *segment.outputs))]
        places = {value: place for place, value in enumerate(dict.fromkeys(everything))}
        last_use = {value: segment for segment in segments for value in segment.inputs if value not in results}
        self._inputs: list[Any] = [None if value.tensor is None else value.tensor.detach() for value in places]
        self._results = [places[value] for value in results]
        self._steps = [
            (
                function,
                [places[value] for value in segment.inputs],
                [places[value] for value in segment.outputs],
                [places[value] for value in segment.inputs if last_use.get(value) is segment],
            )
            for segment, function in zip(segments, functions, strict=True)
        ]

    def __call__(self) -> list[Tensor]:
        tensors = self._inputs.copy()
        for function, inputs, outputs, finished in self._steps:
            for place, tensor in zip(outputs, function(*[tensors[place] for place in inputs]), strict=True):
                tensors[place] = tensor
            for place in finished:
                tensors[place] = None
        return [tensors[place] for place in self._results]


class CudaGraph:
    """A program as one launch. Its results are overwritten by the next launch of any graph."""

    def __init__(self, program: Program, device: torch.device) -> None:
        """To capture runs nothing, so the program's state stays as it is. It must have run before."""
        self._program = program  # Its inputs must stay alive.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            _pools[device] = _pools.get(device) or torch.cuda.MemPool()
            try:
                with torch.cuda.graph(self._graph, pool=_pools[device].id, capture_error_mode="thread_local"):
                    self._results = program()
            except RuntimeError:
                _failed_pools.append(_pools.pop(device))
                raise
            finally:
                torch.cuda.set_stream(stream)  # After a failed capture, torch stays on the capture's stream.

    def __call__(self) -> list[Tensor]:
        self._graph.replay()
        return self._results


def waits_for_the_gpu(program: Program) -> bool:
    """Run it, and see. Such a program cannot be captured, and to try could leave the GPU's stream unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this switch is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        program()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
