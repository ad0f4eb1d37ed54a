"""From generated tokens to text, which ends at an end token or at one of the user's stop texts."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from es.core.errors import InputError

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
