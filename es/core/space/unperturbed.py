"""Copies of a module that follow its mean weights. Inside a loss, the module itself is always the member."""

from __future__ import annotations

import copy
import weakref

from torch import Tensor, nn

from es.core.errors import InputError
from es.core.members import is_in_a_loss

_copies: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()  # by their originals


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
