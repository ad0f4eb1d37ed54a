"""How large each searched tensor is beside the others, so that one sigma and one rate can serve all."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from es.core.space.parameters import Space

_OF_THE_MEAN = 0.1  # A vector of like values, such as a norm's gains, counts as this share of them.


def root_mean_square(tensors: Iterable[Tensor]) -> float:
    norms = [(torch.linalg.vector_norm(tensor.detach()).item(), tensor.numel()) for tensor in tensors]
    return math.sqrt(sum(norm**2 for norm, _ in norms) / sum(count for _, count in norms))


def weight_scale(model: nn.Module) -> float:
    """How far a weight may move, judged by the matrices: gains near 1 and biases near 0 say little about that.

    An adapter's factors begin near zero, so the scale is at least that of all matrices, the frozen ones included.
    """
    searched = [parameter for parameter in model.parameters() if parameter.requires_grad]
    own = [parameter for parameter in searched if parameter.ndim > 1] or searched
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter.is_floating_point()]
    return max(root_mean_square(own), root_mean_square(matrices or own)) or 1.0


def tensor_scales(space: Space) -> list[float]:
    """Each tensor's size over `weight_scale`, as a power of two, so that to multiply by it rounds nothing.

    A vector is at least as large as the other tensors of its layer. A layer of zeros counts as a usual one.
    """
    assert space.module is not None
    usual = weight_scale(space.module)
    sizes = [_size(tensor) for tensor in space.tensors]
    layers = [name.rpartition(".")[0] for name in space.names]
    floors: dict[str, float] = {}
    for layer, size, tensor in zip(layers, sizes, space.tensors, strict=True):
        if layer or tensor.ndim > 1:  # A module's own loose numbers need have nothing to do with each other.
            floors[layer] = max(floors.get(layer, 0.0), size)

    scales = []
    for layer, size, tensor in zip(layers, sizes, space.tensors, strict=True):
        if tensor.ndim < 2:
            size = max(size, floors.get(layer, 0.0))
        scales.append(2.0 ** round(math.log2(size / usual)) if 0 < size / usual < math.inf else 1.0)
    return scales


def _size(tensor: Tensor) -> float:
    if tensor.ndim > 1:
        return root_mean_square([tensor])
    values = tensor.detach().double()
    return max(values.std(correction=0).item(), _OF_THE_MEAN * abs(values.mean().item()))
