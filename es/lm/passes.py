"""What each kind of model must offer to be scored: its logits, whole or in two halves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from es.lm import splicing
from es.lm.splicing import Cut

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
