"""Quicker linear layers, for weights on a CPU that no member perturbs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class OneDnnProducts(TorchFunctionMode):
    """torch gives float32 products to MKL, which takes twice as long as oneDNN on AMD's processors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits(*args[:2]):
            input, *weights = args
            return F.linear(input.contiguous().to_mkldnn(), *weights).to_dense()
        return func(*args, **(kwargs or {}))


def _suits(input: Tensor, weight: Tensor) -> bool:
    if not torch.backends.mkldnn.is_available() or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return False
    is_plain = type(input) is Tensor and type(weight) in (Tensor, nn.Parameter) and weight.is_contiguous()
    return is_plain and input.is_cpu and input.dtype == weight.dtype == torch.float32 and input.numel() > 0
