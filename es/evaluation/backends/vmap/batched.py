"""The fast path: the loss runs once for a whole chunk, under vmap, and its calls on parameters are intercepted."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from es.batches import tensors_in
from es.errors import first_line, is_out_of_memory
from es.evaluation.arithmetic import HALVES, LOSSES, in_float32, is_autocasting
from es.evaluation.backends.vmap.chunk import Chunk, Unbatchable, without_vmap_warnings
from es.evaluation.backends.vmap.chunking import Products
from es.evaluation.backends.vmap.rules import RULES
from es.members import running
from es.noise.population import Population


def _opened(function: Any) -> Callable[..., Any]:
    """A Python function of torch's, made to run its body instead of handing itself to the mode as one call."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


OPENED = {F.multi_head_attention_forward: _opened(F.multi_head_attention_forward)}


def name_of(function: Any) -> str:
    """A torch function's name, or the attribute's if it is a getter."""
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name


@dataclass
class Survey:
    """What a trial of the fast path saw."""

    member_bytes: int = 0  # the largest tensor that one member adds
    slow: dict[int, str] = field(default_factory=dict)  # as Chunk.slow
    products: Products | None = None
    has_halves: bool = False  # whether any result had half precision


class _Intercept(TorchFunctionMode):
    def __init__(self, chunk: Chunk, survey: Survey | None) -> None:
        super().__init__()
        self._chunk, self._survey = chunk, survey
        self._error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            operands = tensors_in((args, kwargs))
            if isinstance(error, Unbatchable) or is_out_of_memory(error) or any(map(self._chunk.varies, operands)):
                self._error = self._error or error
            raise

    def raise_what_was_caught(self) -> None:
        """An error that the loss has handled may be vmap's, or one member's. Its answer cannot stand for all."""
        if (error := self._error) is not None:
            if isinstance(error, Unbatchable) or is_out_of_memory(error):
                raise error
            raise Unbatchable(f"the loss catches an error that may not be every member's ({first_line(error)})")

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        chunk = self._chunk
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        if self._survey is not None:
            chunk.operation = name_of(func)
        if func in LOSSES and is_autocasting():
            args = in_float32(chunk.substitute(args))
        result = NotImplemented
        if chunk.is_innermost():
            if torch.is_grad_enabled():
                if func is not torch._C._set_grad_enabled:
                    raise Unbatchable("the loss turns autograd on")
            elif (rule := RULES.get(func)) is not None:
                result = rule(chunk, *args, **kwargs)
        if result is NotImplemented:
            result = func(*chunk.substitute(args), **chunk.substitute(kwargs))
        if self._survey is not None:
            self._survey.member_bytes = max(self._survey.member_bytes, chunk.bytes_per_member(result))
            self._survey.has_halves |= any(tensor.dtype in HALVES for tensor in tensors_in(result))
        return result


def eagerly() -> AbstractContextManager[Any]:
    """Run compiled modules uncompiled, since a compiled graph would hide its calls. Never imports the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def batched_losses(
    population: Population,
    span: range,
    loss: Callable[[], Any],
    reduce: Callable[[Any], torch.Tensor],
    survey: Survey | None = None,
) -> torch.Tensor:
    """`reduce(loss())` with the module's weights set to each member of `span`: [len(span)], on the device."""

    def for_all_members(_: torch.Tensor) -> torch.Tensor:
        chunk = Chunk(population, span)
        intercept = _Intercept(chunk, survey)
        with intercept:
            value = loss()
        intercept.raise_what_was_caught()
        value = chunk.substitute(value)  # the loss may be a parameter itself
        if survey is not None:
            survey.member_bytes = max(survey.member_bytes, chunk.largest_materialised // len(span))
            survey.slow, survey.products = chunk.slow, Products(chunk.weights_read, chunk.multiplications)
        return reduce(value)

    with eagerly(), without_vmap_warnings(), running(span):
        # "same": members share their dropout masks, so a pair differs by its perturbation alone.
        return torch.vmap(for_all_members, randomness="same")(torch.empty(len(span), 0))
