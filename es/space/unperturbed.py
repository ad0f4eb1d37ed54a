"""Copies of a module that follow its mean weights. Inside a loss, the module itself is always the member."""

from __future__ import annotations

import copy
import weakref

from torch import nn

from es.errors import InputError
from es.members import is_in_a_loss

_copies: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()  # by their originals


def unperturbed(model: nn.Module) -> nn.Module:
    """A frozen copy of `model` that has its mean weights whenever a loss is called, as an opponent in self-play needs.

    Make it before training, outside the loss. It takes as much memory as `model`, whose mode it also follows.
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
        if (weight := next(model.parameters(), None)) is not None:
            twin.to(weight.device)
        twin.load_state_dict(model.state_dict())
        for part, own in zip(model.modules(), twin.modules(), strict=True):
            own.training = part.training
