"""What a loss can ask about the members that it runs for: their numbers, their values, and the unperturbed model.

On the batched path a loss runs once for a whole chunk, and its tensors hide the member dimension. For a loss that steps
outside torch, as an environment does, `per_member` shows it and `from_members` hides it. Anywhere else there is one
member.

A loss with a loop of its own, as decoding has, hands the loop's body to `repeat`, where a compiler can get at it.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from es.core.batches import tensors_in
from es.core.errors import InputError

Step = Callable[..., list[Tensor]]  # (model, state, *options)
Handler = Callable[..., list[Tensor]]  # (step, model, state, times, *options)

_spans = [range(1)]
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)
_copies: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()  # by their originals


class KernelMode(TorchDispatchMode):
    """It sees the kernels that a loss launches."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes over a second


def written_by(kernel: Any, args: Any, kwargs: Any) -> list[Tensor]:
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


def per_member(tensor: Tensor) -> Tensor:
    """[members, *tensor.shape], as an ordinary tensor. It must not be written to."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(per_member, (tensor,), tensor)
    return tensor.detach().unsqueeze(0)


def from_members(values: Tensor) -> Tensor:
    """The inverse of `per_member`."""
    if has_torch_function_unary(values):
        return handle_torch_function(from_members, (values,), values)
    return values.squeeze(0)


def repeat(step: Step, model: nn.Module, state: list[Tensor], times: int, *options: Hashable) -> list[Tensor]:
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


def unperturbed(model: nn.Module) -> nn.Module:
    """A frozen copy of `model` that has its mean weights whenever a loss is called, as an opponent in self-play needs.

    Make it before training, outside the loss. It takes as much memory as `model`, whose buffers and mode it follows.

    Args:
        model: the module that a strategy searches, or will.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"unperturbed takes a torch.nn.Module, not {type(model).__name__}")
    if model not in _copies:
        if is_in_a_loss():
            raise InputError("inside the loss the model is a member: call es.unperturbed(model) before training")
        _copies[model] = copy.deepcopy(model).requires_grad_(False)
    return _copies[model]


def copies() -> list[nn.Module]:
    return list(_copies.values()) if _copies else []


def refresh_copies() -> None:
    """Call it before a loss is, while the modules have their mean weights."""
    if not _copies or is_in_a_loss():
        return
    for model, twin in _copies.items():
        for part, own in zip(model.modules(), twin.modules(), strict=True):
            own.training = part.training
            for name, parameter in part._parameters.items():
                if parameter is not None:
                    getattr(own, name).data = _copied(parameter, getattr(own, name).data)
            for name, buffer in part._buffers.items():
                own._buffers[name] = None if buffer is None else _copied(buffer, getattr(own, name, None))


def _copied(tensor: Tensor, old: Tensor | None) -> Tensor:
    """Into `old` if that still fits, since a compiled loss reads it where it lies."""
    fits = old is not None and (old.shape, old.dtype, old.device) == (tensor.shape, tensor.dtype, tensor.device)
    if old is None or not fits or 0 in old.stride():  # An expanded tensor cannot be written.
        return tensor.detach().clone()
    return old.copy_(tensor.detach())
