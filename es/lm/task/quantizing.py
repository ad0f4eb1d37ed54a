"""A frozen base in 8 or 4 bits a weight.

bitsandbytes rounds the matrices and expands them again. Its own layers have kernels that cannot run under vmap, so each
layer stays as it is, and its matrix is expanded for as long as a pass needs it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from es.core.errors import InputError
from es.lm.prefix_cache import is_trained
from es.lm.task import adapters, pretrained

_BLOCK = 64  # 4-bit weights that share a scale
_import_functional = partial(pretrained.import_extra, "bitsandbytes.functional", "quantize")


class _Int8(nn.Module):
    """With a scale for each row."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._dtype = like.dtype

    def right_inverse(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales, _ = _import_functional().int8_vectorwise_quant(matrix.float())
        return codes, scales

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.to(self._dtype).mul_((scales / 127)[:, None])


class _NormalFloat4(nn.Module):
    """The NF4 of QLoRA (Dettmers et al. 2023)."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._dtype = like.dtype
        self._shape = like.shape

    def right_inverse(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        codes, state = _import_functional().quantize_4bit(matrix, blocksize=_BLOCK, quant_type="nf4")
        return codes, state.absmax

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        functional = _import_functional()
        state = functional.QuantState(scales, self._shape, blocksize=_BLOCK, quant_type="nf4", dtype=self._dtype)
        return functional.dequantize_4bit(codes, state)


@torch.no_grad()
def quantize(model: Any, kind: str) -> None:
    """The frozen linear layers of the blocks, in place. Call it while the whole adapter is trainable."""
    rounding = {"int8": _Int8, "4bit": _NormalFloat4}[kind]
    linear = filter(adapters.is_linear, dict.fromkeys(adapters.layers_of_blocks(model)))
    layers = [layer for layer in linear if not is_trained(layer)]
    if not layers:
        raise InputError("--quantize finds no linear layer in this model's blocks: drop the flag")
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", rounding(layer.get_parameter("weight")), unsafe=True)


def expand(model: Any) -> None:
    """Make ordinary parameters of the rounded matrices, so that an adapter can be merged into them."""
    for layer in [layer for layer in model.modules() if parametrize.is_parametrized(layer, "weight")]:
        parametrize.remove_parametrizations(layer, "weight")
        layer.weight = nn.Parameter(layer.weight, requires_grad=False)
