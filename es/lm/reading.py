"""Putting tokens through a causal model: quickly, with padding and a cache, or plainly."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from es.lm.anatomy import unwrapped

Tokens = Sequence[int]
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # models and versions of transformers differ
_TOKENS_TO_SAVE = 64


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


def shared_start(prompts: Sequence[Tokens]) -> int:
    """How many first tokens all prompts have in common, or 0 if a pass of their own would not pay."""
    places = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    common = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, places)))
    return common if common * (len(prompts) - 1) >= _TOKENS_TO_SAVE else 0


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


class Writer(Protocol):
    """Rows that grow a token at a time."""

    def next_logits(self) -> Tensor: ...

    def append(self, tokens: Tensor) -> None: ...


class _Batch:
    """Rows that go through the model together."""

    def __init__(self, model: Any, sequences: Sequence[Tokens], pad: int, shortcuts: Shortcuts) -> None:
        self._model = model
        self._shortcuts = shortcuts
        self._keywords = keywords(model)
        self._cache_name = cache_name(model)
        self._cache: Any = None
        self._shares_start = False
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
        use_cache = remember or self._cache is not None
        output = self._model(input_ids=self._unread, attention_mask=self._mask, use_cache=use_cache, **given)
        if remember:
            self._cache = getattr(output, self._cache_name, None)
        return output.logits[:, -keep:]

    def share_start(self, start: Tokens) -> None:
        """Read these tokens once, and put them before every row. The padding then stands between the two."""
        alone = _Batch(self._model, [start], 0, QUICKEST)
        alone.logits(1, remember=True)
        alone.repeat(len(self._mask))
        self._cache = alone._cache
        self._shares_start = True
        self._mask = torch.cat([alone._mask, self._mask], 1)

    def repeat(self, times: int) -> None:
        """Each row becomes this many."""
        self._unread = self._unread.repeat_interleave(times, 0)
        self._mask = self._mask.repeat_interleave(times, 0)
        if self._cache is not None:
            self._cache.batch_repeat_interleave(times)

    def append(self, tokens: Tensor) -> None:
        if self._cache is None:
            tokens = torch.cat([self._unread, tokens], 1)
        self._unread = tokens
        self._mask = torch.cat([self._mask, torch.ones_like(self._mask[:, :1])], 1)

    def take_cache(self) -> list[Tensor]:
        layers = getattr(self._cache, "layers", [])
        self._cache = None
        parts = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        tensors = [part for part in parts if isinstance(part, Tensor)]
        del layers, parts
        if self._shares_start:
            padding_first = self._mask.argsort(dim=1, stable=True)[:, None, :, None]
            for index, tensor in enumerate(tensors):
                tensors[index] = tensor.gather(2, padding_first.expand(tensor.shape))
        return tensors


class Reader:
    """A model's logits on sequences of unequal lengths. Under a `Trainer`, each member has its own cache and tokens."""

    def __init__(
        self, model: Any, sequences: Sequence[Tokens], pad: int, shortcuts: Shortcuts, shared: int = 0
    ) -> None:
        """The first `shared` tokens are the same in all sequences, and are read once. That needs QUICKEST."""
        rests = [sequence[shared:] for sequence in sequences]
        groups = [rests] if shortcuts.padding else [[rest] for rest in rests]
        self._batches = [_Batch(model, group, pad, shortcuts) for group in groups]
        if shared:
            self._batches[0].share_start(sequences[0][:shared])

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

    def repeat(self, times: int) -> None:
        """Each row becomes this many, which go on from the same cache."""
        for batch in self._batches:
            batch.repeat(times)

    def take_cache(self) -> list[Tensor]:
        """The keys and then the values of each layer that has them, padded on the left. Ask for nothing afterwards."""
        return [tensor for batch in self._batches for tensor in batch.take_cache()]
