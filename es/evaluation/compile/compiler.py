"""Segments to machine code, through Inductor, which keeps what it has compiled on disk."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from es.core.errors import first_line, is_out_of_memory
from es.core.noise.rounding import rounds_products
from es.evaluation.calls import Caller
from es.evaluation.compile.segments import Segment
from es.evaluation.compile.tape import form_of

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
