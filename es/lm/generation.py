"""From generated tokens to text, which ends at an end token or at one of the user's stop texts."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from es.core.errors import InputError
from es.core.members import from_members, per_member, repeat
from es.lm import static_cache as static
from es.lm.runners import Reader, Tokens, Writer

NO_TOKEN = -1  # in a row whose logits are NaN


class Written(str):
    """A generated text, with what a reward in TRL's form gets in its place."""

    tokens: list[int]  # with the end token, or with those of the stop text
    plain: str  # without special tokens

    @classmethod
    def of(cls, text: str, tokens: list[int], plain: str) -> Written:
        written = cls(text)
        written.tokens = tokens
        written.plain = plain
        return written


def checked_stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(one, str) and one for one in stops):
        raise InputError(f"stop must be a text that is not empty, or a list of them, not {stop!r:.60}")
    return tuple(stops)


class Ending:
    """Where a row's text ends. Whatever a decoder has put after that place makes no difference."""

    def __init__(self, tokenizer: Any, ends: Sequence[int], stops: Sequence[str], unseen: Sequence[int] = ()) -> None:
        self.ends = ends
        self.stops = stops
        self._tokenizer = tokenizer
        self._unseen = {NO_TOKEN, *ends, *unseen, tokenizer.pad_token_id}
        # A token has a byte at least. One more is for a space that a tokenizer drops at the start of a text.
        self._reach = 1 + max((len(stop.encode()) for stop in stops), default=0)

    def has_stopped(self, tokens: list[int]) -> bool:
        """Whether the text has one of the stop texts."""
        if not self.stops:
            return False
        text = self._decode(tokens)
        return any(stop in text for stop in self.stops)

    def has_just_stopped(self, tokens: list[int]) -> bool:
        """The same, and quicker, if it had none before the last token."""
        return self.has_stopped(tokens[-self._reach :]) and self.has_stopped(tokens)

    def texts(self, tokens: Tensor) -> list[Written | None]:
        """Of [rows, count]."""
        return [self.text(row) for row in tokens.tolist()]

    def text(self, tokens: list[int]) -> Written | None:
        """None if the logits were NaN before the end."""
        last = next((place for place, token in enumerate(tokens) if token == NO_TOKEN or token in self.ends), None)
        if last is not None:
            tokens = tokens[: last + 1]
        if self.has_stopped(tokens):
            count = bisect.bisect(range(len(tokens)), False, key=lambda count: self.has_stopped(tokens[:count]))
            tokens = tokens[:count]
        if NO_TOKEN in tokens:
            return None
        text = self._decode(tokens)
        plain = self._decode(tokens, skip_special_tokens=True)
        return Written.of(self._before_stops(text), tokens, self._before_stops(plain))

    def _before_stops(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=len(text))]

    def _decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        kept = [token for token in tokens if token not in self._unseen]
        return self._tokenizer.decode(kept, skip_special_tokens=skip_special_tokens)


def choose(logits: Tensor, temperature: float, among: tuple[Tensor, int] | None = None) -> Tensor:
    """The next token of each row: [rows, 1].

    A sample is the largest of probability over exponential noise. Members share that noise, so they differ by their
    weights alone. If these are some rows of a batch, `among` has their numbers and its size, and each keeps its noise.
    """
    scores = logits.float()
    if temperature:
        rows, batch_size = among or (slice(None), len(scores))
        noise = torch.empty(batch_size, scores.shape[1], device=scores.device).exponential_()
        scores = (scores / temperature).softmax(1) / noise[rows]
    best, tokens = scores.max(1, keepdim=True)
    return torch.where(best.isnan(), NO_TOKEN, tokens)


def is_stop(tokens: Tensor, stops: Tensor) -> Tensor:
    """[rows, 1], as the tokens are."""
    return (tokens == stops).any(1, keepdim=True)


def decode(reader: Writer, ending: Ending, limit: int, temperature: float, device: torch.device) -> Tensor:
    """At most `limit` new tokens for each prompt. A row that has ended repeats its last token."""
    stops = torch.tensor([NO_TOKEN, *ending.ends], device=device)
    chosen: list[Tensor] = []
    finished = None
    for _ in range(limit):
        new = choose(reader.next_logits(), temperature)
        if finished is None:
            finished = is_stop(new, stops)
        else:
            new = torch.where(finished, chosen[-1], new)
            finished = finished | is_stop(new, stops)
        chosen.append(new)
        if ending.stops:
            so_far = per_member(torch.cat(chosen, 1))
            finished = from_members(or_stopped(per_member(finished), so_far, ending.has_just_stopped))
        if per_member(finished).all():
            break
        reader.append(new.clamp(min=0))
    return torch.cat(chosen, 1)


def or_stopped(finished: Tensor, tokens: Tensor, has_stopped: Callable[[list[int]], bool]) -> Tensor:
    """`finished`, one value a member and row, with those whose `tokens`, [members, rows, count], have a stop text."""
    rows = zip(finished.flatten().tolist(), tokens.flatten(0, 1).tolist(), strict=True)
    return finished.new_tensor([done or has_stopped(row) for done, row in rows]).view(finished.shape)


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
