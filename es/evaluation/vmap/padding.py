"""What `nn.TransformerEncoder` does on a fast path of its own, which intercepted calls never take.

In eval mode it drops the padded positions, and puts zeros in their place before its final norm. A loss that reads
those positions must see the same zeros for every member.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def padding_encoders(module: nn.Module | None) -> list[nn.TransformerEncoder]:
    parts = [] if module is None else module.modules()
    encoders = [part for part in parts if isinstance(part, nn.TransformerEncoder)]
    return [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]


@contextmanager
def zeroing_padding(encoders: Sequence[nn.TransformerEncoder]) -> Iterator[None]:
    with ExitStack() as hooks:
        for encoder in encoders:
            hooks.enter_context(encoder.layers[-1].register_forward_hook(partial(_zero, encoder), with_kwargs=True))
        yield


def _zero(encoder: nn.TransformerEncoder, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or output.ndim != 3 or encoder.layers[0].training:
        return output
    if torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return output
    padded = mask != 0
    if getattr(encoder, "mask_check", True):  # Padding before a real token, anywhere in the batch, ends the fast path.
        padded = padded & ~(padded[:, :-1] & ~padded[:, 1:]).any()
    return output.masked_fill(padded.unsqueeze(2), 0.0)
