"""Passes through an encoder-decoder, such as T5. Its features are the encoder's output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from es.core.errors import InputError
from es.lm.anatomy import unwrapped
from es.lm.passes import Features, Item, Passes, most_scored, right_padded
from es.lm.reading import cache_name
from es.lm.splicing import Cut, is_trained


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
