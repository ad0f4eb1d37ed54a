"""A quicker pass through PEFT's LoRA layers, for a chunk of members.

PEFT writes the adapter's output, scales it and adds it: three trips through a tensor as large as the layer's output.
Here the product is added in place, in one, and the frozen layer's product is oneDNN's on a CPU. Any other pass is
PEFT's own, and so is the one that members are checked by.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from es.core.members import from_members, is_tracing, member_numbers, per_member
from es.lm.models import OneDnnProducts
from es.lm.prefix_cache import is_trained


def install(model: Any) -> None:
    """On the plain LoRA layers of a PEFT model whose adapter will be neither merged nor switched off."""
    from peft.tuners import lora

    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant:
            [name] = layer.active_adapters
            if layer.lora_B[name].bias is None and not is_trained(layer.base_layer):
                layer.forward = partial(_forward, layer, name)


def _forward(layer: Any, name: str, x: Tensor) -> Tensor:
    down: nn.Linear = layer.lora_A[name]
    if len(member_numbers()) == 1 or is_tracing() or layer.training or x.dtype != down.weight.dtype:
        return type(layer).forward(layer, x)
    inputs = per_member(x)
    if inputs.stride(0) == 0:  # All members share it, and so the base layer's result.
        return type(layer).forward(layer, x)
    with OneDnnProducts():
        out = layer.base_layer(inputs).contiguous()
    narrow = per_member(down(x)).reshape(len(out), -1, down.out_features).to(out.dtype)
    up = per_member(layer.lora_B[name].weight).to(out.dtype)
    out.view(len(out), -1, out.shape[-1]).baddbmm_(narrow, up.mT, alpha=layer.scaling[name])
    return from_members(out)
