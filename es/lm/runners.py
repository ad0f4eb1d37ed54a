"""Putting tokens through a causal model: quickly, with padding and a cache, or plainly."""

from __future__ import annotations

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from es.core.errors import InputError
from es.lm import models as limits
from es.lm import prefix_cache as splicing
from es.lm.models import unwrapped
from es.lm.prefix_cache import Cut, is_trained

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


Features = list[Tensor]  # [tokens, width] each for one item, and [items, tokens, width] each for several


class Item(NamedTuple):
    """A prompt, and an answer's tokens that are fed after it. Logits are wanted after the prompt and each of those."""

    prompt: tuple[int, ...]
    fed: tuple[int, ...] = ()

    @property
    def scored(self) -> int:
        return len(self.fed) + 1

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.fed)


def most_scored(items: Sequence[Item]) -> int:
    return max(item.scored for item in items)


def right_padded(sequences: Sequence[Sequence[int]], pad: int, like: Any) -> tuple[Tensor, Tensor]:
    """Tokens and their attention mask, on the device of `like`."""
    longest = max(map(len, sequences))
    tokens = [list(sequence) + [pad] * (longest - len(sequence)) for sequence in sequences]
    mask = [[1] * len(sequence) + [0] * (longest - len(sequence)) for sequence in sequences]
    return torch.tensor(tokens, device=like.device), torch.tensor(mask, device=like.device)


@dataclass(frozen=True)
class Passes(ABC):
    """All logits are [items, most_scored, outputs]. An item with fewer is filled on the left, with any finite values.

    The fields after `pad` are savings, which a model gets only after a trial.
    """

    pad: int
    cut: Cut | None = None  # All before it is frozen.
    shares_start: bool = False  # Prompts that begin alike share a cache.
    narrows: bool = False  # The head computes only the outputs that are asked for.

    _padding_side = "right"

    @abstractmethod
    def logits(self, model: Any, items: Sequence[Item]) -> Tensor:
        """From the tokens."""

    @abstractmethod
    def below(self, model: Any, items: Sequence[Item]) -> list[Features]:
        """Each item's features at the cut."""

    @abstractmethod
    def above(self, model: Any, items: Sequence[Item], features: Features) -> Tensor:
        """The logits, from the `stacked` features."""

    def stacked(self, features: Sequence[Features]) -> Features:
        kinds = zip(*features, strict=True)
        return [pad_sequence(list(kind), batch_first=True, padding_side=self._padding_side) for kind in kinds]

    def feature_count(self, item: Item) -> int:
        """The tokens that its features have."""
        return item.scored if self.is_pointwise else item.length

    def can_cut(self, model: Any, item: Item) -> bool:
        return self.cut is not None

    @property
    def is_pointwise(self) -> bool:
        return self.cut is not None and self.cut.pointwise

    def with_cuts(self, model: Any, items: Sequence[Item]) -> Iterator[Self]:
        """Those to try, the latest first."""
        for cut in splicing.cuts(model, lambda: self.logits(model, items)):
            yield replace(self, cut=cut)

    def splice(self, model: Any) -> splicing.Splice:
        assert self.cut is not None
        return splicing.Splice(model, self.cut)


@dataclass(frozen=True)
class Causal(Passes):
    shortcuts: Shortcuts = PLAIN

    _padding_side = "left"

    def shortcuts_up_to(self, model: Any, length: int) -> Shortcuts:
        return PLAIN if length > limits.steady_length(model) else self.shortcuts

    def reader(self, model: Any, items: Sequence[Item], more: int = 0) -> Reader:
        """For items that may grow by `more` tokens."""
        shortcuts = self.shortcuts_up_to(model, max(item.length for item in items) + more)
        sequences = [item.prompt + item.fed for item in items]
        return Reader(model, sequences, self.pad, shortcuts, self._shared(model, items, more))

    def logits(self, model: Any, items: Sequence[Item]) -> Tensor:
        return self.reader(model, items).last_logits(most_scored(items))

    def can_cut(self, model: Any, item: Item) -> bool:
        return self.cut is not None and self.shortcuts_up_to(model, item.length).padding

    def below(self, model: Any, items: Sequence[Item]) -> list[Features]:
        shared = self._shared(model, items, 0)
        with self.splice(model).only_below() as recorded:
            self.reader(model, items).last_logits(1)

        def of_item(row: int, item: Item, passes: list[Tensor]) -> Tensor:
            if self.is_pointwise:
                return passes[-1][row, -item.scored :].clone()
            start = [passes[0][0]] if shared else []
            return torch.cat([*start, passes[-1][row, shared - item.length :]])

        return [[of_item(row, item, passes) for passes in recorded] for row, item in enumerate(items)]

    def above(self, model: Any, items: Sequence[Item], features: Features) -> Tensor:
        count = most_scored(items)
        sequences = [(0,) * (count if self.is_pointwise else item.length) for item in items]
        with self.splice(model).only_above(features):
            return Reader(model, sequences, 0, self.shortcuts).last_logits(count)

    def _shared(self, model: Any, items: Sequence[Item], more: int) -> int:
        """A window would count the padding that follows the shared tokens."""
        length = max(item.length for item in items) + more
        if not self.shares_start or self.shortcuts != QUICKEST or length > limits.unmasked_length(model):
            return 0
        return shared_start([item.prompt for item in items])


def _start_token(model: Any) -> int:
    for config in (getattr(model, "generation_config", None), model.config):
        if (start := getattr(config, "decoder_start_token_id", None)) is not None:
            return start
    raise InputError(f"cannot run {type(unwrapped(model)).__name__}: its config has no decoder_start_token_id")


def _encoded(model: Any, items: Sequence[Item], pad: int) -> tuple[Tensor, Tensor]:
    """The encoder's output, and its attention mask."""
    tokens, mask = right_padded([item.prompt for item in items], pad, model)
    return model.get_encoder()(input_ids=tokens, attention_mask=mask)[0], mask


def _given(encoded: Tensor) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=encoded)


class Answers:
    """The decoder's rows, as they grow. It is to an encoder-decoder what a `Reader` is to a causal model."""

    def __init__(self, model: Any, encoded: Tensor, mask: Tensor) -> None:
        self._model = model
        self._encoded = encoded
        self._mask = mask
        self._cache_name = cache_name(model)
        self._cache: Any = None
        self._unread = torch.full((len(mask), 1), _start_token(model), device=mask.device)

    def next_logits(self) -> Tensor:
        output = self._model(
            encoder_outputs=_given(self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=self._unread,
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        self._cache = getattr(output, self._cache_name)
        return output.logits[:, -1]

    def append(self, tokens: Tensor) -> None:
        self._unread = torch.cat([self._unread, tokens], 1) if self._cache is None else tokens

    def repeat(self, times: int) -> None:
        self._encoded = self._encoded.repeat_interleave(times, 0)
        self._mask = self._mask.repeat_interleave(times, 0)
        self._unread = self._unread.repeat_interleave(times, 0)
        if self._cache is not None:
            self._cache.batch_repeat_interleave(times)


@dataclass(frozen=True)
class Seq2Seq(Passes):
    def reader(self, model: Any, items: Sequence[Item], more: int = 0) -> Answers:
        return Answers(model, *_encoded(model, items, self.pad))

    def logits(self, model: Any, items: Sequence[Item]) -> Tensor:
        tokens, mask = right_padded([item.prompt for item in items], self.pad, model)
        return self._decoded(model, items, input_ids=tokens, attention_mask=mask)

    def with_cuts(self, model: Any, items: Sequence[Item]) -> Iterator[Self]:
        if not is_trained(model.get_encoder()):
            yield replace(self, cut=Cut(blocks=()))

    def feature_count(self, item: Item) -> int:
        return len(item.prompt)

    def below(self, model: Any, items: Sequence[Item]) -> list[Features]:
        encoded, _ = _encoded(model, items, self.pad)
        return [[row[: len(item.prompt)].clone()] for row, item in zip(encoded, items, strict=True)]

    def above(self, model: Any, items: Sequence[Item], features: Features) -> Tensor:
        _, mask = right_padded([item.prompt for item in items], self.pad, model)
        return self._decoded(model, items, encoder_outputs=_given(features[0]), attention_mask=mask)

    def _decoded(self, model: Any, items: Sequence[Item], **prompts: Any) -> Tensor:
        """The decoder counts positions from the left, so its rows are moved to the right afterwards."""
        start = _start_token(model)
        tokens, mask = right_padded([(start, *item.fed) for item in items], self.pad, model)
        logits = model(**prompts, decoder_input_ids=tokens, use_cache=False).logits
        if most_scored(items) == min(item.scored for item in items):
            return logits
        rows = torch.arange(len(items), device=mask.device)[:, None]
        return logits[rows, mask.argsort(dim=1, stable=True)]


@dataclass(frozen=True)
class Classifier(Passes):
    """A pointwise cut keeps only the first token. A head that reads any other fails the trial of that cut."""

    def logits(self, model: Any, items: Sequence[Item]) -> Tensor:
        tokens, mask = right_padded([item.prompt for item in items], self.pad, model)
        return model(input_ids=tokens, attention_mask=mask).logits[:, None]

    def below(self, model: Any, items: Sequence[Item]) -> list[Features]:
        with self.splice(model).only_below() as recorded:
            self.logits(model, items)
        return [
            [passes[0][row, : self.feature_count(item)].clone() for passes in recorded]
            for row, item in enumerate(items)
        ]

    def above(self, model: Any, items: Sequence[Item], features: Features) -> Tensor:
        with self.splice(model).only_above(features):
            return self.logits(model, [Item(item.prompt[: self.feature_count(item)]) for item in items])
