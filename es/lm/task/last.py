"""The part of a model that `--last` picks."""

from __future__ import annotations

from typing import Any

from torch import nn

from es.core.errors import InputError
from es.lm import models as anatomy


def picked(model: Any, last: int | str | None) -> list[nn.Module] | None:
    """Every module in that part, nested ones too. None stands for the whole model."""
    if last in (None, "all"):
        return None
    kind = type(anatomy.unwrapped(model)).__name__
    blocks = anatomy.blocks(model)
    if not blocks:
        raise InputError(f"--last {last} needs a list of blocks, and a {kind} has none: use --last all, with --freeze")
    if isinstance(last, int):
        if last > len(blocks):
            raise InputError(f"--last {last} is more than the {len(blocks)} blocks of this {kind}: give fewer, or all")
        return [layer for block in blocks[-last:] for layer in block.modules()]
    layers = [layer for part in anatomy.mlp_of(blocks[-1]) for layer in part.modules() if _has_a_matrix(layer)]
    if not layers:
        raise InputError(f"--last mlp needs an MLP in the last block, and a {kind} has none: use --last 1")
    return layers


def freeze_all_but(model: nn.Module, layers: list[nn.Module]) -> None:
    """What is frozen already stays so."""
    kept = {id(parameter) for layer in layers for parameter in layer.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept:
            parameter.requires_grad_(False)


def _has_a_matrix(layer: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
