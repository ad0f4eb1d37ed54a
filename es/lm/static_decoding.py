"""`decode` in steps that a compiler can replay. The host looks at the tokens only now and then."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from es.core.members import from_members, per_member, repeat
from es.lm import static
from es.lm.decoding import choose, is_stop, or_stopped
from es.lm.reading import Reader, Tokens
from es.lm.texts import NO_TOKEN, Ending

_RUN = 8  # tokens between two looks
_SHRINKAGES = (4, 16)  # the rows are cut by these factors only, since each size is compiled anew
_TOKENS_TO_PAY = 16  # with fewer to come, copying the cache is not worth while


class _State(NamedTuple):
    """Of the rows that are still decoded. After a drop, they are not the same rows for every member."""

    slot: Tensor  # [1], the place of the newest token
    stops: Tensor  # the tokens that finish a row
    rows: Tensor  # [rows], their numbers in the batch
    starts: Tensor  # [rows, 1], the place of each prompt's first token
    tokens: Tensor  # [rows, length], each new one at its place in the cache
    cache: list[Tensor]

    @classmethod
    def of(cls, tensors: list[Tensor]) -> _State:
        slot, stops, rows, starts, tokens, *cache = tensors
        return cls(slot, stops, rows, starts, tokens, cache)

    def tensors(self) -> list[Tensor]:
        return [self.slot, self.stops, self.rows, self.starts, self.tokens, *self.cache]

    def newest(self) -> Tensor:
        """[rows, 1]"""
        return self.tokens[:, self.slot]


def static_decode(
    model: Any, reader: Reader, prompts: Sequence[Tokens], ending: Ending, limit: int, temperature: float
) -> Tensor:
    """`limit` new tokens for each of the prompts that `reader` holds. What follows a row's end means nothing."""
    longest = max(map(len, prompts))
    length = static.padded_length(model, longest + limit)
    state = _after_prompts(model, reader, prompts, ending.ends, length, temperature)
    all_tokens = per_member(state.tokens).clone()
    sizes = _smaller_sizes(model, len(prompts))
    for left in range(limit - 1, 0, -_RUN):
        finished = per_member(is_stop(state.newest(), state.stops))[..., 0]
        if ending.stops:
            so_far = per_member(state.tokens)[..., longest : longest + limit - left]
            finished = or_stopped(finished, so_far, ending.has_stopped)
        busiest = int((~finished).sum(1).max())
        if not busiest:
            break
        size = min((size for size in sizes if size >= busiest), default=len(prompts))
        if size < len(state.rows) and left >= _TOKENS_TO_PAY:
            _copy_tokens(state, all_tokens)
            state = _unfinished_first(state, finished, size)
        state = _State.of(repeat(_step, model, state.tensors(), min(left, _RUN), temperature, len(prompts)))
    _copy_tokens(state, all_tokens)
    return from_members(all_tokens[..., longest : longest + limit])


def _after_prompts(
    model: Any, reader: Reader, prompts: Sequence[Tokens], ends: Sequence[int], length: int, temperature: float
) -> _State:
    """With the first new token chosen."""
    device = model.device
    longest = max(map(len, prompts))
    stops = [NO_TOKEN, *ends]
    first = choose(reader.next_logits(), temperature)
    tokens = static.owned(torch.full((len(prompts), length), stops[-1], device=device))
    tokens[:, longest : longest + 1] = first
    cache = reader.take_cache()
    static.lengthen(cache, length)
    return _State(
        slot=torch.full((1,), longest, device=device),
        stops=torch.tensor(stops, device=device),
        rows=torch.arange(len(prompts), device=device),
        starts=torch.tensor([[longest - len(prompt)] for prompt in prompts], device=device),
        tokens=tokens,
        cache=cache,
    )


def _step(model: Any, tensors: list[Tensor], temperature: float, batch_size: int) -> list[Tensor]:
    state = _State.of(tensors)
    newest = state.newest()
    logits = static.next_logits(model, newest, state.slot, state.starts, state.cache)
    chosen = choose(logits, temperature, among=(state.rows, batch_size))
    slot = state.slot + 1
    state.tokens[:, slot] = torch.where(is_stop(newest, state.stops), newest, chosen)
    return state._replace(slot=slot).tensors()


def _smaller_sizes(model: Any, rows: int) -> list[int]:
    """Dropout's masks follow the shape. With fewer rows, a member's tokens would depend on when the others finish."""
    if any(part.training for part in model.modules()):
        return []
    return [rows // factor for factor in _SHRINKAGES]


def _unfinished_first(state: _State, finished: Tensor, size: int) -> _State:
    """`size` rows of each member. `finished` is [members, rows]."""
    order = finished.int().argsort(dim=1, stable=True)[:, :size]

    def kept(tensor: Tensor) -> Tensor:
        return from_members(per_member(tensor)[_member_column(order), order].contiguous())

    cache = [kept(tensor) for tensor in state.cache]
    return state._replace(rows=kept(state.rows), starts=kept(state.starts), tokens=kept(state.tokens), cache=cache)


def _copy_tokens(state: _State, all_tokens: Tensor) -> None:
    """Into their rows of [members, batch size, length]."""
    all_tokens[_member_column(all_tokens), per_member(state.rows)] = per_member(state.tokens)


def _member_column(values: Tensor) -> Tensor:
    """[members, 1], to index `values` with."""
    return torch.arange(len(values), device=values.device)[:, None]
