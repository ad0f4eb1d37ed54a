"""Large float32 matrix products on a CPU, by oneDNN.

Torch gives them to MKL, which uses no AVX-512 on AMD's CPUs, and so takes twice as long there.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from es.evaluation.precision import is_autocasting

_FEWEST_ROWS = {"AVX512": 16, "AVX2": 256}.get(torch.backends.cpu.get_cpu_capability(), math.inf)
_FEWEST_PRODUCTS = 2**22  # in a call, to pay for its fixed costs


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` may stand for `F.linear` on these tensors, and is quicker."""
    if x.numel() * weight.shape[0] < _FEWEST_PRODUCTS or x.numel() < _FEWEST_ROWS * x.shape[-1]:
        return False
    is_plain = all(item.is_cpu and item.dtype == torch.float32 and item.layout == torch.strided for item in (x, weight))
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_packed = is_plain and weight.ndim == 2 and (weight.is_contiguous() or weight.T.is_contiguous())
    return bool(is_packed and is_on and not is_autocasting())  # On a weight with gaps it takes a plain loop.


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


# It is an operator of our own, since Inductor compiles torch's only for constant weights.
_LIBRARY = torch.library.Library("seedwise", "FRAGMENT")
_LIBRARY.define("linear(Tensor x, Tensor weight) -> Tensor")
_LIBRARY.impl("linear", _linear, "CPU")
_LIBRARY.impl("linear", F.linear, "Meta")
linear = torch.ops.seedwise.linear.default
