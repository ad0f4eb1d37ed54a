"""Writing text: one loop over time, in which each row of each member has its tokens, its cache and its end."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.core.members import from_members, per_member, repeat
from es.core.noise.signs import upload
from es.lm import static_cache
from es.lm.runners import TextDecoder

NO_TOKEN = -1  # ends a row whose logits are NaN
_COMPILED_STEPS = 8  # between two looks at the tokens, for each of which the host waits for the device
_SHRINKAGES = (4, 16)  # The rows are cut by these factors only, since each size is compiled anew.
_TOKENS_TO_PAY = 16  # With fewer to come, copying the cache to drop rows is not worth while.


class Completion(NamedTuple):
    text: str  # without the end token, the stop text and the padding
    plain: str  # without any special token
    tokens: list[int]  # with the end token, or with those of the stop text


class StopCriteria:
    """A text ends at one of the tokens `ends`, or at one of the texts `stops`. The tokens `hidden` are left out."""

    def __init__(self, tokenizer: Any, ends: Sequence[int], stops: Sequence[str], hidden: Sequence[int]) -> None:
        self.ends = [NO_TOKEN, *ends]
        self.stops = stops
        self._tokenizer = tokenizer
        self._hidden = {*self.ends, *hidden, tokenizer.pad_token_id}
        self._reach = max((len(stop.encode()) for stop in stops), default=0)  # A token has a byte at least.

    def has_just_stopped(self, tokens: list[int], new: int) -> bool:
        """Whether the last `new` tokens have completed a stop text. The whole text is decoded only to confirm it."""
        return self._has_stop(tokens[-self._reach - new :]) and self._has_stop(tokens)

    def completions(self, tokens: Tensor) -> list[Completion | None]:
        """For the rows of [rows, count]. None stands for a row whose logits were NaN before its end."""
        return [self._completion(row) for row in tokens.tolist()]

    def _completion(self, tokens: list[int]) -> Completion | None:
        last = next((place for place, token in enumerate(tokens) if token in self.ends), len(tokens))
        tokens = tokens[: last + 1]
        if self.stops and self._has_stop(tokens):
            count = bisect.bisect(range(len(tokens)), False, key=lambda count: self._has_stop(tokens[:count]))
            tokens = tokens[:count]
        if NO_TOKEN in tokens:
            return None
        text, plain = self._decode(tokens), self._decode(tokens, skip_special_tokens=True)
        return Completion(self._before_stops(text), self._before_stops(plain), tokens)

    def _has_stop(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        return any(stop in text for stop in self.stops)

    def _before_stops(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=len(text))]

    def _decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        shown = [token for token in tokens if token not in self._hidden]
        return self._tokenizer.decode(shown, skip_special_tokens=skip_special_tokens)


class _LiveRows(NamedTuple):
    """The rows that are still decoded. Once some have been dropped, they are not the same for every member."""

    slot: Tensor  # [1], the place of the newest token
    ends: Tensor  # the tokens that end a row
    numbers: Tensor  # [rows], their places in the batch
    ended: Tensor  # [rows, 1]
    tokens: Tensor  # [rows, length]. The new ones follow the place of the prompts.

    def newest(self) -> Tensor:
        """[rows, 1], to be fed to the model."""
        return self.tokens[:, self.slot].clamp(min=0)

    def extended(self, logits: Tensor, temperature: float, batch_size: int) -> _LiveRows:
        """With the next token of each row. A row that has ended repeats its last.

        A sample is the largest of probability over exponential noise. Members share that noise, so they differ by their
        weights alone. It is drawn for the whole batch, so a row keeps its own when others are dropped.
        """
        scores = logits.float()
        if temperature:
            noise = torch.empty(batch_size, scores.shape[1], device=scores.device).exponential_()
            scores = (scores / temperature).softmax(1) / noise[self.numbers]
        best, chosen = scores.max(1, keepdim=True)
        chosen = torch.where(self.ended, self.newest(), torch.where(best.isnan(), NO_TOKEN, chosen))
        slot = self.slot + 1
        self.tokens[:, slot] = chosen
        return self._replace(slot=slot, ended=self.ended | (chosen == self.ends).any(1, keepdim=True))


def generate(
    model: Any, decoder: TextDecoder, stopping: StopCriteria, limit: int, temperature: float, static: bool = False
) -> Tensor:
    """[rows, limit] new tokens. What follows a row's end means nothing.

    With `static`, the steps after the first are handed to a compiler, and rows that have ended may be dropped.
    """
    device, logits = model.device, decoder.next_logits()
    size, start = len(logits), decoder.batches[0].mask.shape[1]
    length = static_cache.padded_length(model, start + limit) if static else start + limit
    rows = _LiveRows(
        slot=torch.full((1,), start - 1, device=device),
        ends=upload(np.array(stopping.ends, np.int64), device),
        numbers=torch.arange(size, device=device),
        ended=torch.zeros(size, 1, dtype=torch.bool, device=device),
        tokens=static_cache.owned(torch.full((size, length), NO_TOKEN, device=device)),
    ).extended(logits, temperature, size)
    cache = static_cache.take_cache(decoder, length) if static else []
    all_tokens = per_member(rows.tokens).clone()
    stride = _COMPILED_STEPS if static else 1
    for done in range(1, limit, stride):
        if stopping.stops:
            rows = _end_at_stops(rows, stopping, slice(start, start + done), stride)
        most_live = int((~per_member(rows.ended)).sum(1).max())
        if not most_live:
            break
        if not static:
            rows = rows.extended(decoder.next_logits(rows.newest()), temperature, size)
            continue
        needed = _rows_needed(model, size, most_live)
        if needed < len(rows.numbers) and limit - done >= _TOKENS_TO_PAY:
            _copy_tokens(rows, all_tokens)
            rows, cache = _drop_ended(rows, cache, needed)
        state = repeat(_static_step, model, [*rows, *cache], min(stride, limit - done), temperature, size)
        rows, cache = _unpacked(state)
    _copy_tokens(rows, all_tokens)
    return from_members(all_tokens[..., start : start + limit])


def _static_step(model: Any, state: list[Tensor], temperature: float, batch_size: int) -> list[Tensor]:
    rows, cache = _unpacked(state)
    logits = static_cache.next_logits(model, rows.newest(), rows.slot, cache)
    return [*rows.extended(logits, temperature, batch_size), *cache]


def _unpacked(state: list[Tensor]) -> tuple[_LiveRows, list[Tensor]]:
    count = len(_LiveRows._fields)
    return _LiveRows(*state[:count]), state[count:]


def _end_at_stops(rows: _LiveRows, stopping: StopCriteria, written: slice, new: int) -> _LiveRows:
    ended, tokens = per_member(rows.ended), per_member(rows.tokens)[..., written]
    pairs = zip(ended.flatten().tolist(), tokens.flatten(0, 1).tolist(), strict=True)
    found = [has_ended or stopping.has_just_stopped(row, new) for has_ended, row in pairs]
    return rows._replace(ended=from_members(ended.new_tensor(found).view(ended.shape)))


def _rows_needed(model: Any, size: int, live: int) -> int:
    """Dropout's masks follow the shape. With fewer rows, a member's tokens would depend on when the others end."""
    if any(part.training for part in model.modules()):
        return size
    return min((size // factor for factor in _SHRINKAGES if size // factor >= live), default=size)


def _drop_ended(rows: _LiveRows, cache: list[Tensor], size: int) -> tuple[_LiveRows, list[Tensor]]:
    """Keep `size` rows of each member, with all that have not ended among them."""
    order = per_member(rows.ended)[..., 0].int().argsort(dim=1, stable=True)[:, :size]
    by_row = [rows.numbers, rows.ended, rows.tokens, *cache]
    kept = [from_members(per_member(tensor)[_member_column(order), order].contiguous()) for tensor in by_row]
    return _unpacked([rows.slot, rows.ends, *kept])


def _copy_tokens(rows: _LiveRows, all_tokens: Tensor) -> None:
    """Into their rows of [members, batch size, length]."""
    all_tokens[_member_column(all_tokens), per_member(rows.numbers)] = per_member(rows.tokens)


def _member_column(values: Tensor) -> Tensor:
    """[members, 1], to index `values` with."""
    return torch.arange(len(values), device=values.device)[:, None]
