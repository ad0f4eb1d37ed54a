"""The parts of a model that schemes wrap, split or copy."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with parameters that stand in a Sequential or ModuleList, unless they share one."""

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            listed = isinstance(module, nn.Sequential | nn.ModuleList)
            if (
                listed
                and not isinstance(child, nn.Sequential | nn.ModuleList)
                and not hasattr(child, "layers_in_order")
            ):
                yield child
            else:
                yield from within(child)

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in within(model) if uses(block) and uses(block).items() <= everywhere.items()]


def layers_in_order(model: nn.Module) -> list[nn.Module]:
    """Modules that compute the model when each is called on the output of the one before."""
    if callable(listed := getattr(model, "layers_in_order", None)):
        return list(listed())
    plain = type(model) is nn.Sequential
    return [layer for child in model for layer in layers_in_order(child)] if plain else [model]  # type: ignore[attr-defined]


def skeleton(model: nn.Module) -> nn.Module:
    """A copy whose parameters take no memory."""
    empty = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, empty)


def twin(model: nn.Module) -> nn.Module:
    """A copy whose parameters are other objects over the same memory."""
    aliases = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, aliases)


def filled(bones: nn.Module, tensors: Mapping[str, Tensor], device: torch.device) -> nn.Module:
    """A copy of a skeleton, with these parameters and buffers."""
    full = {
        id(p): nn.Parameter(torch.empty_like(p, device=device).copy_(tensors[name]), p.requires_grad)
        for name, p in bones.named_parameters()
    }
    model = copy.deepcopy(bones, full)
    for name, buffer in model.named_buffers():
        buffer.copy_(tensors.get(name, buffer))
    return model
