"""Passes through a causal model that a compiler can replay: few shapes, and every changing number in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from es.core.members import from_members, per_member
from es.lm import models as limits
from es.lm.runners import Tokens, cache_name, keywords

PADDING = -100  # cross_entropy leaves it out
_SHORTEST = 16


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def padded_length(model: Any, length: int) -> int:
    """The next of 16, 24, 32, 48, 64 and so on, or else the most that the model can take."""
    padded = power_of_two(max(length, _SHORTEST))
    between = padded * 3 // 4
    if between >= max(length, _SHORTEST):
        padded = between
    return max(length, int(min(padded, limits.unmasked_length(model))))


def left_padded_to(length: int, sequences: Sequence[Tokens], device: torch.device) -> Tensor:
    """[sequences, length], filled with PADDING."""
    rows = [[PADDING] * (length - len(sequence)) + list(sequence) for sequence in sequences]
    return torch.tensor(rows, device=device)


def owned(tensor: Tensor) -> Tensor:
    """A copy that each member may write its own values to."""
    return from_members(per_member(tensor).clone(memory_format=torch.contiguous_format))


def lengthen(cache: list[Tensor], length: int) -> None:
    """Give each member its own keys and values with room for `length` tokens. The short ones are freed one by one."""
    for index, tensor in enumerate(cache):
        short = per_member(tensor)
        *leading, used, width = short.shape
        long = short.new_zeros(*leading, length, width)
        long[..., :used, :] = short
        cache[index] = from_members(long)


class _Cache:
    """All that attention needs of a `transformers` cache.

    It has no `get_seq_length` or the like, whose answer a trace would freeze. A model that asks fails the trial.
    """

    def __init__(self, tensors: Sequence[Tensor], slot: Tensor) -> None:
        self._tensors = tensors
        self._slot = slot

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        all_keys = self._tensors[2 * layer_idx]
        all_values = self._tensors[2 * layer_idx + 1]
        all_keys[:, :, self._slot] = keys.to(all_keys.dtype)  # vmap has a rule for this, but none for index_copy_
        all_values[:, :, self._slot] = values.to(all_values.dtype)
        return all_keys, all_values


def last_logits(model: Any, tokens: Tensor, count: int) -> Tensor:
    """[rows, count, vocabulary], of tokens from `left_padded_to`."""
    slots = torch.arange(tokens.shape[1], device=tokens.device)
    starts = (tokens == PADDING).sum(1, keepdim=True)
    return _logits(model, tokens, slots, starts, len(slots), count, cache=None)


def next_logits(model: Any, tokens: Tensor, slot: Tensor, starts: Tensor, cache: Sequence[Tensor]) -> Tensor:
    """[rows, vocabulary], after one more token in each row.

    Args:
        tokens: [rows, 1].
        slot: [1], the place in the cache that they are written to.
        starts: [rows, 1], the place of each row's first token.
        cache: the keys and then the values of each layer, [rows, heads, length, width] each.
    """
    return _logits(model, tokens, slot, starts, cache[0].shape[2], 1, _Cache(cache, slot))[:, 0]


def _logits(
    model: Any, tokens: Tensor, slots: Tensor, starts: Tensor, length: int, keep: int, cache: _Cache | None
) -> Tensor:
    optional = {"logits_to_keep": keep, "position_ids": (slots - starts).clamp(min=0), cache_name(model): cache}
    accepted = keywords(model)
    given = {name: value for name, value in optional.items() if name in accepted}
    mask = _mask(slots, starts, length, model.dtype)
    output = model(input_ids=tokens.clamp(min=0), attention_mask=mask, use_cache=cache is not None, **given)
    return output.logits[:, -keep:]


def _mask(slots: Tensor, starts: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """[rows, 1, slots, length], to add to attention's scores. Padding sees itself, so that its softmax is finite."""
    keys = torch.arange(length, device=slots.device)
    queries = slots[:, None]
    first = torch.minimum(starts[:, None, None], queries)
    unseen = (keys < first) | (keys > queries)
    return unseen.to(dtype) * torch.finfo(dtype).min
