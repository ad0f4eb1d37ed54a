"""The precision that a loss runs in. ES learns from small differences between members, which rounding can blur."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from es.core.members import KernelMode

HALVES = (torch.float16, torch.bfloat16)
# Under autocast these get float32 arguments. CUDA's leaves a cross-entropy's softmax in bf16, and vmap evades any.
LOSSES: set[Callable[..., Any]] = {
    *(getattr(F, name) for name in dir(F) if name.endswith("_loss") and not name.startswith("_")),
    *(F.cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div),
}
MEMBERS = 32  # that are evaluated in both bfloat16 and float32, to see whether the first is precise enough
LEAST_AGREEMENT = 0.8  # as a cosine. Below it, rounding is over a third of the differences' variance.
_MOST_APART = 256  # generations between two such measurements


def is_due(generation: int) -> bool:
    """Whether to measure the `agreement`: at the start, and then ever more rarely, since outputs may grow."""
    return generation in (0, 16, 64) or generation % _MOST_APART == 0


def agreement(rounded: np.ndarray, true: np.ndarray) -> float:
    """The cosine between the differences of neighbouring members, which are pairs if there are any."""
    both = np.stack([rounded, true]).astype(np.float64)[:, : len(true) // 2 * 2]
    with np.errstate(invalid="ignore"):
        gaps = both[:, 0::2] - both[:, 1::2]
    found, wanted = np.nan_to_num(gaps[:, np.isfinite(gaps[1])], posinf=0, neginf=0)
    if not wanted.any():
        return 1.0  # There is nothing to lose.
    return float(found @ wanted / (np.linalg.norm(found) * np.linalg.norm(wanted))) if found.any() else 0.0


def is_autocasting() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The type that the tensor would have as an operand of a matrix product."""
    kind = tensor.device.type
    is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype in (torch.float32, *HALVES)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def widened(item: Any) -> Any:
    """A tensor of half precision as one of float32, and likewise such a type. Anything else is left as it is."""
    if isinstance(item, Tensor):
        return item.float() if item.dtype in HALVES else item
    return torch.float32 if isinstance(item, torch.dtype) and item in HALVES else item


class Widening(KernelMode):
    """Runs in float32 what would run in half precision. A tensor from outside that is written to keeps its type."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if func._schema.is_mutable or func.is_view:
                return func(*args, **(kwargs or {}))
            return func(*tree_map(widened, args), **tree_map(widened, kwargs or {}))


@contextmanager
def in_a_fixed_order(device: torch.device) -> Iterator[None]:
    """Around a scattered sum, whose terms a GPU would add as they come."""
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def exact_cudnn(device: torch.device) -> Iterator[None]:
    """cuDNN's defaults round float32 to TF32, and allow algorithms whose bits differ from call to call."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    try:
        _set_cudnn(True, False, "ieee", "ieee")
        yield
    finally:
        _set_cudnn(*before)


def _set_cudnn(deterministic: bool, benchmark: bool, convolutions: str, recurrent: str) -> None:
    cudnn: Any = torch.backends.cudnn
    cudnn.deterministic, cudnn.benchmark = deterministic, benchmark
    cudnn.allow_tf32 = convolutions == "tf32"  # `cudnn.flags` raises if this older switch and the newer ones differ.
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = convolutions, recurrent
