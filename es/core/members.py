"""For losses that step outside torch, as an environment does: all members' values at once, and back.

On the batched path a loss runs once for a whole chunk, and its tensors hide the member dimension. These functions show
and hide it. Anywhere else there is one member.

A loss with a loop of its own, as decoding has, hands the loop's body to `repeat`, where a compiler can get at it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

Step = Callable[..., list[torch.Tensor]]  # (model, state, *options)
Handler = Callable[..., list[torch.Tensor]]  # (step, model, state, times, *options)

_spans = [range(1)]
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


class KernelMode(TorchDispatchMode):
    """It sees the kernels that a loss launches."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes over a second


@contextmanager
def running(span: range) -> Iterator[None]:
    """Around a call of the loss for these members."""
    _spans.append(span)
    try:
        yield
    finally:
        _spans.pop()


def member_numbers() -> range:
    """The places in their population of the members whose loss is being computed."""
    for mode in _get_current_dispatch_mode_stack():
        if getattr(mode, "is_for_a_compiler", False):
            mode.refuse("it asks for the members' numbers")  # type: ignore[attr-defined]
    return _spans[-1]


def is_in_a_loss() -> bool:
    return len(_spans) > 1


def is_tracing() -> bool:
    """Whether the operations are being recorded for a compiler, which prefers forms that it can fuse."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:  # make_fx
        return True
    return any(getattr(mode, "is_for_a_compiler", False) for mode in _get_current_dispatch_mode_stack())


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
