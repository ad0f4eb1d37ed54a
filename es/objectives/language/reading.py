"""Putting tokens through a causal model: quickly, with padding and a cache, or plainly."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from es.objectives.language.anatomy import unwrapped

Tokens = Sequence[int]
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # models and versions of transformers differ


@dataclass(frozen=True)
class Shortcuts:
    """What a model is trusted with. Without either, it reads each row alone, from the start, for every token."""

    padding: bool
    cache: bool


PLAIN = Shortcuts(padding=False, cache=False)
QUICKEST = Shortcuts(padding=True, cache=True)


def left_padded(sequences: Sequence[Tokens], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens and their attention mask, [sequences, longest] each."""
    longest = max(map(len, sequences))
    tokens = [[pad] * (longest - len(sequence)) + list(sequence) for sequence in sequences]
    mask = [[0] * (longest - len(sequence)) + [1] * len(sequence) for sequence in sequences]
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def keywords(model: Any) -> set[str]:
    """Those that `forward` takes. A wrapper passes its `**kwargs` on."""
    parameters = inspect.signature(model.forward).parameters
    names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names.update(inspect.signature(unwrapped(model).forward).parameters)
    return names


def cache_name(model: Any) -> str:
    accepted = keywords(model)
    return next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[-1])


class _Batch:
    """Rows that go through the model together."""

    def __init__(self, model: Any, sequences: Sequence[Tokens], pad: int, shortcuts: Shortcuts) -> None:
        self._model = model
        self._shortcuts = shortcuts
        self._keywords = keywords(model)
        self._cache_name = cache_name(model)
        self._cache = None
        self._unread, self._mask = left_padded(sequences, pad, model.device)

    def logits(self, keep: int, remember: bool) -> Tensor:
        """[rows, at most `keep`, vocabulary], of the last tokens."""
        remember = remember and self._shortcuts.cache
        optional: dict[str, Any] = {"logits_to_keep": keep}
        if self._cache is not None:
            optional[self._cache_name] = self._cache
        if self._shortcuts.padding:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            optional["position_ids"] = positions[:, -self._unread.shape[1] :]
        given = {name: value for name, value in optional.items() if name in self._keywords}
        output = self._model(input_ids=self._unread, attention_mask=self._mask, use_cache=remember, **given)
        if remember:
            self._cache = getattr(output, self._cache_name, None)
        return output.logits[:, -keep:]

    def append(self, tokens: Tensor) -> None:
        if self._cache is None:
            tokens = torch.cat([self._unread, tokens], 1)
        self._unread = tokens
        self._mask = torch.cat([self._mask, torch.ones_like(self._mask[:, :1])], 1)

    def take_cache(self) -> list[Tensor]:
        layers = getattr(self._cache, "layers", [])
        self._cache = None
        parts = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return [part for part in parts if isinstance(part, Tensor)]


class Reader:
    """A model's logits on sequences of unequal lengths. Under a `Trainer`, each member has its own cache and tokens."""

    def __init__(self, model: Any, sequences: Sequence[Tokens], pad: int, shortcuts: Shortcuts) -> None:
        groups = [sequences] if shortcuts.padding else [[sequence] for sequence in sequences]
        self._batches = [_Batch(model, group, pad, shortcuts) for group in groups]

    def last_logits(self, count: int) -> Tensor:
        """[rows, count, vocabulary], in a pass that keeps no cache. A row with fewer tokens is filled on the left."""
        parts = [batch.logits(count, remember=False) for batch in self._batches]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([torch.nn.functional.pad(part, (0, 0, count - part.shape[1], 0)) for part in parts])

    def next_logits(self) -> Tensor:
        """[rows, vocabulary], for the token to come. Call `append` before asking again."""
        parts = [batch.logits(1, remember=True)[:, 0] for batch in self._batches]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def append(self, tokens: Tensor) -> None:
        """One more token for each row: [rows, 1]."""
        for batch, part in zip(self._batches, tokens.chunk(len(self._batches)), strict=True):
            batch.append(part)

    def take_cache(self) -> list[Tensor]:
        """The keys and then the values of each layer that has them. The reader is of no use afterwards."""
        return [tensor for batch in self._batches for tensor in batch.take_cache()]
