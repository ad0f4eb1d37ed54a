"""Frozen parameters, for which a checkpoint may hold a digest in place of the weights."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import torch
from torch import nn

from es.core.batches import raw_bytes
from es.core.errors import InputError


def split(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The frozen parameters among a module's tensors, and the rest."""
    frozen: dict[str, torch.Tensor] = {
        name: t for name, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad
    }
    return frozen, {name: tensor for name, tensor in tensors.items() if name not in frozen}


def digest(frozen: Mapping[str, torch.Tensor]) -> str:
    """SHA-256 of each one's name and bytes, in the order of the names."""
    total = hashlib.sha256()
    for name in sorted(frozen):
        total.update(name.encode())
        total.update(raw_bytes(frozen[name]).data)
    return total.hexdigest()


def check(frozen: Mapping[str, torch.Tensor], saved: str) -> None:
    if digest(frozen) != saved:
        raise InputError(
            "the saved state was trained on other frozen weights, and does not hold them: "
            "load the same base model, in the same type, and freeze the same parameters"
        )
