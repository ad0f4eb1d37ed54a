"""For losses that step outside torch, as an environment does: all members' values at once, and back.

On the batched path a loss runs once for a whole chunk, and its tensors hide the member dimension. These functions show
and hide it. Anywhere else there is one member.

A loss with a loop of its own, as decoding has, hands the loop's body to `repeat`, where a compiler can get at it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from es.core.batches import tensors_in

Step = Callable[..., list[torch.Tensor]]  # (model, state, *options)
Handler = Callable[..., list[torch.Tensor]]  # (step, model, state, times, *options)

_spans = [range(1)]
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


class KernelMode(TorchDispatchMode):
    """It sees the kernels that a loss launches."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes over a second


def written_by(kernel: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a kernel writes to."""
    written = [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_places(kernel)]
    return list(tensors_in(written)) if written else []


@cache
def _written_places(kernel: Any) -> list[tuple[int, str]]:
    arguments = enumerate(kernel._schema.arguments)
    return [(place, item.name) for place, item in arguments if item.alias_info and item.alias_info.is_write]


@contextmanager
def running(span: range) -> Iterator[None]:
    """Around a call of the loss for these members."""
    _spans.append(span)
    try:
        yield
    finally:
        _spans.pop()


def member_numbers() -> range:
    """The members that the present call of the loss is for.

    Members 2k and 2k + 1 are a mirrored pair, so a loss can give each pair a problem of its own. A loss that calls this
    is not compiled.

    Returns:
        Their places in the population: a whole chunk if the loss is batched, and else a single member.
    """
    for recorder in _recorders():
        recorder.fall_back("it asks for the members' numbers")
    return _spans[-1]


def is_in_a_loss() -> bool:
    return len(_spans) > 1


def is_tracing() -> bool:
    """Whether the operations are being recorded for a compiler, which prefers forms that it can fuse."""
    return bool(_recorders())


def _recorders() -> list[Any]:
    return [mode for mode in _get_current_dispatch_mode_stack() if getattr(mode, "is_for_a_compiler", False)]


def per_member(tensor: torch.Tensor) -> torch.Tensor:
    """[members, *tensor.shape], as an ordinary tensor. It must not be written to."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(per_member, (tensor,), tensor)
    return tensor.detach().unsqueeze(0)


def from_members(values: torch.Tensor) -> torch.Tensor:
    """The inverse of `per_member`."""
    if has_torch_function_unary(values):
        return handle_torch_function(from_members, (values,), values)
    return values.squeeze(0)


def repeat(
    step: Step, model: nn.Module, state: list[torch.Tensor], times: int, *options: Hashable
) -> list[torch.Tensor]:
    """Does `state = step(model, state, *options)`, `times` times, and returns the state.

    A compiler may trace `step` once and replay it. So it is a module-level function, the options are constants, and
    all else comes through the state, whose values it must not read in Python. It returns tensors of the shapes and
    types that it got, and may write to them. A tensor that is the same for all members on entry must stay so.
    """
    handler = _handler.get()
    if handler is not None:
        return handler(step, model, state, times, *options)
    for _ in range(times):
        state = step(model, state, *options)
    return state


def is_compiling() -> bool:
    """Whether a compiler serves `repeat` now."""
    return _handler.get() is not None


@contextmanager
def repeating_with(handler: Handler | None) -> Iterator[None]:
    """Within it, and in this thread only, `repeat` passes its arguments to `handler`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
