"""Passes through an encoder with an output for each label, such as BERT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from es.lm.passes import Features, Item, Passes, right_padded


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
