"""Passes through a causal model that a compiler can replay: few shapes, and every changing number in a tensor.

transformers' own `StaticCache` cannot serve: it writes with `index_copy_`, for which vmap has no rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.members import from_members, is_compiling, per_member
from es.lm import models
from es.lm.runners import ModelRunner, TextDecoder

_SHORTEST = 16


def applies(model: Any, runner: ModelRunner, length: int) -> bool:
    """Whether rows of this length go to the compiler. Gradient checkpointing turns a model's cache off."""
    if not is_compiling() or not runner.up_to(model, length).static:
        return False
    return not any(part.training and getattr(part, "gradient_checkpointing", False) for part in model.modules())


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def padded_length(model: Any, length: int) -> int:
    """The next of 16, 24, 32, 48, 64 and so on, or else the most that the model can take."""
    least = max(length, _SHORTEST)
    power = power_of_two(least)
    rounded = power * 3 // 4 if power * 3 // 4 >= least else power
    return max(length, int(min(rounded, models.full_attention_length(model))))


def owned(tensor: Tensor) -> Tensor:
    """A copy that each member may write its own values to."""
    return from_members(per_member(tensor).clone(memory_format=torch.contiguous_format))


def take_cache(decoder: TextDecoder, length: int) -> list[Tensor]:
    """Move the cache of a decoder's first batch into tensors with room for `length` tokens.

    Returns:
        The attention mask, [rows, length], and then the keys and the values of each layer that has them,
        [rows, heads, length, width] each.
    """
    batch = decoder.batches[0]
    layers = [layer for layer in getattr(batch.cache, "layers", []) if getattr(layer, "keys", None) is not None]
    tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    batch.cache = None
    layers.clear()
    cache = [F.pad(batch.mask, (0, length - batch.mask.shape[1]), value=1).bool()]
    while tensors:  # Each short one is freed before the next long one is made.
        short = per_member(tensors.pop(0))
        cache.append(from_members(F.pad(short, (0, 0, 0, length - short.shape[-2])).contiguous()))
    return cache


def next_logits(model: Any, tokens: Tensor, slot: Tensor, cache: Sequence[Tensor]) -> Tensor:
    """[rows, vocabulary], after `tokens`, [rows, 1]. They go to the place `slot`, [1], in a cache from `take_cache`."""
    return _logits(model, tokens, cache[0], slot, 1, _FixedCache(cache[1:], slot))[:, 0]


def last_logits(model: Any, tokens: Tensor, mask: Tensor, count: int) -> Tensor:
    """[rows, count, vocabulary], of whole rows that are padded on the left."""
    return _logits(model, tokens, mask.bool(), torch.arange(tokens.shape[1], device=tokens.device), count, None)


class _FixedCache:
    """All that attention needs of a `transformers` cache.

    It has no `get_seq_length` or the like, whose answer a trace would freeze. A model that asks is not compiled.
    """

    def __init__(self, tensors: Sequence[Tensor], slot: Tensor) -> None:
        self._tensors = tensors
        self._slot = slot

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self._tensors[2 * layer_idx : 2 * layer_idx + 2]
        all_keys[:, :, self._slot] = keys.to(all_keys.dtype)
        all_values[:, :, self._slot] = values.to(all_values.dtype)
        return all_keys, all_values


def _logits(model: Any, tokens: Tensor, mask: Tensor, slots: Tensor, keep: int, cache: _FixedCache | None) -> Tensor:
    keys, queries = torch.arange(mask.shape[1], device=slots.device), slots[:, None]
    seen = mask[:, None] & (keys <= queries)  # [rows, slots, length]
    positions = (seen.sum(2) - 1).clamp(min=0)
    unseen = ~seen & (keys != queries)  # Padding sees itself, so that its softmax is finite.
    bias = unseen[:, None].to(model.dtype) * torch.finfo(model.dtype).min
    inputs = {"input_ids": tokens, "attention_mask": bias, "use_cache": cache is not None}
    return models.forward(model, keep, cache, positions, **inputs)[0]
