"""Segments to machine code, through Inductor, which keeps what it has compiled on disk."""

from __future__ import annotations

import itertools
import operator
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from tqdm import tqdm

from es.core.errors import first_line, is_out_of_memory
from es.core.noise.rounding import rounds_products
from es.evaluation.calls import Caller
from es.evaluation.compile.recorder import Kernel, Value, form_of, replaced


class Segment:
    """Consecutive kernels, as a function from `inputs` to `outputs`."""

    def __init__(self, kernels: list[Kernel], needed_later: Sequence[Value] | set[Value]) -> None:
        self.kernels = kernels
        self.inputs = _inputs_of(kernels)
        made = [value for kernel in kernels for value in kernel.outputs()]
        self.outputs = [value for value in made if value in needed_later]

    def text(self) -> str:
        """All that its compiled code depends on. It is the same for like blocks, and in every process."""
        made = (value for kernel in self.kernels for value in kernel.outputs())
        numbers = {value: _Name(f"v{number}") for number, value in enumerate([*self.inputs, *made])}
        lines = [repr(value.form) for value in self.inputs]
        for kernel in self.kernels:
            arguments = replaced((*kernel.args, *kernel.kwargs.items()), Value, numbers.__getitem__)
            lines.append(f"{kernel.function}{arguments}")
        lines.append(repr([numbers[value] for value in self.outputs]))
        return re.sub(r", index=\d+\)", ")", "\n".join(lines))

    def graph(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes: dict[Value, Any] = {value: graph.placeholder(f"x{place}") for place, value in enumerate(self.inputs)}
        for kernel in self.kernels:
            args = replaced(kernel.args, Value, nodes.__getitem__)
            kwargs = {name: replaced(item, Value, nodes.__getitem__) for name, item in kernel.kwargs.items()}
            node = graph.call_function(kernel.function, args, kwargs)
            if isinstance(kernel.result, Value):
                nodes[kernel.result] = node
                continue
            for place, value in enumerate(kernel.result or ()):
                if isinstance(value, Value):
                    nodes[value] = graph.call_function(operator.getitem, (node, place))
        graph.output(tuple(nodes[value] for value in self.outputs))
        return fx.GraphModule(torch.nn.Module(), graph)


class _Name(str):
    def __repr__(self) -> str:
        return self


def cut(kernels: list[Kernel], results: Sequence[Value]) -> list[Segment]:
    runs: list[list[Kernel]] = []
    for _, block in itertools.groupby(kernels, lambda kernel: kernel.block):
        run = list(block)
        while runs and _writes_to_an_alias(run):
            run = runs.pop() + run
        runs.append(run)
    segments = []
    needed = set(results)
    for run in reversed(runs):
        segments.append(Segment(run, needed))
        needed.update(segments[-1].inputs)
    return segments[::-1]


def _inputs_of(kernels: list[Kernel]) -> list[Value]:
    made = {value for kernel in kernels for value in kernel.outputs()}
    return list(dict.fromkeys(value for kernel in kernels for value in kernel.inputs() if value not in made))


def _writes_to_an_alias(kernels: list[Kernel]) -> bool:
    """A compiled function takes its inputs for separate tensors, so it must not write to one that another views."""
    views = Counter(value.memory for value in _inputs_of(kernels))
    return any(views[memory] > 1 for kernel in kernels for memory in kernel.writes)


Function = Callable[..., Sequence[Tensor]]
_SETTINGS = {
    "deterministic": True,  # Else kernels are chosen by timing them, and two workers could round differently.
    "shape_padding": False,  # likewise
    "fallback_random": True,  # torch's own generators, which the trainer seeds
    "compile_threads": 1,  # Every rank would start a pool as large as its host.
    "size_asserts": False,  # The guards check the inputs once, for all segments.
}
_compiled: dict[tuple[Any, ...], Function] = {}  # for all trainers of this process


def compile_all(segments: Sequence[Segment], texts: Sequence[str], caller: Caller) -> list[Function]:
    """A function for each segment. Where it cannot be compiled, that is its traced graph."""
    device = caller.space.device
    obstacle = _obstacle(device)
    keys = [(text, device, torch.get_num_threads(), rounds_products(device), obstacle) for text in texts]
    new = {key: segment for key, segment in zip(keys, segments, strict=True) if key not in _compiled}
    if obstacle is not None:
        caller.notify(f"{obstacle}, so the traced graph runs uncompiled")
        _compiled.update((key, segment.graph()) for key, segment in new.items())
    elif new:
        is_silent = not caller.is_first()
        for key, segment in tqdm(new.items(), "seedwise: compiling", unit=" graphs", disable=is_silent, leave=False):
            _compiled[key] = _compile(segment.graph, _examples(value.form for value in segment.inputs), caller)
    return [_compiled[key] for key in keys]


def can_compile(caller: Caller) -> bool:
    """If not, the user is told why. A search that finds no compiler is slow each time, so keep the answer."""
    if (obstacle := _obstacle(caller.space.device)) is not None:
        caller.notify(f"{obstacle}, so the probes run uncompiled")
    return obstacle is None


def compile_function(function: Callable[..., Tensor], arguments: Sequence[Tensor], caller: Caller) -> Function:
    """A pure function, for arguments of just these forms. Ask `can_compile` first."""
    forms = tuple(map(form_of, arguments))
    key = (function, forms, torch.get_num_threads())
    if key not in _compiled:
        from torch.fx.experimental.proxy_tensor import make_fx

        examples = _examples(forms)
        trace = make_fx(lambda *tensors: (function(*tensors),), tracing_mode="fake")
        _compiled[key] = _compile(lambda: trace(*examples), examples, caller)
    return _compiled[key]


def _obstacle(device: torch.device) -> str | None:
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton is not installed, or does not support this GPU"
    if device.type != "cpu":
        return f"nothing is compiled for the device {device.type}"
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "no C++ compiler was found (install g++, or name one in CXX)"
    return None


def _examples(forms: Iterable[Any]) -> list[Any]:
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype, device in forms]


def _compile(graph: Callable[[], Any], examples: list[Any], caller: Caller) -> Function:
    from torch import _inductor

    # Between a CPU's small kernels, C++ is far quicker than Python. A CUDA graph needs neither.
    settings = _SETTINGS | {"cpp_wrapper": caller.space.device.type == "cpu"}
    try:
        with _inductor.config.patch(settings), warnings.catch_warnings(action="ignore"):
            artifact = _inductor.standalone_compile(graph(), examples, dynamic_shapes="from_example_inputs")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        caller.notify(f"a part of the traced graph runs uncompiled, as Inductor failed on it: {first_line(error):.200}")
        return graph()
    return artifact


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
