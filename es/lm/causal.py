"""Passes through a model that continues its prompt, such as Llama or GPT-2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from es.lm import limits
from es.lm.passes import Features, Item, Passes, most_scored
from es.lm.reading import PLAIN, QUICKEST, Reader, Shortcuts, shared_start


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
