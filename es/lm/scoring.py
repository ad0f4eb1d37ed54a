"""A batch that is ready to be scored: the items to read, and what is made of their logits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.lm import splicing
from es.lm.passes import Features, Item, Passes
from es.lm.reading import Tokens, left_padded

UNSCORED = -100  # cross_entropy leaves it out


class Scoring(ABC):
    """It is no container, so a trainer hands it to every chunk as it is, and copies nothing.

    Attributes:
        passes: how the items are read.
        features: those of the items at the cut of `passes`, if they have been computed.
        examples: how many values it gives.
    """

    def __init__(self, passes: Passes, items: Sequence[Item], examples: int, columns: Tensor | None = None) -> None:
        """`columns` are the only outputs that are needed."""
        self.passes = passes
        self.items = items
        self.examples = examples
        self.features: Features | None = None
        self._columns = columns

    @abstractmethod
    def values(self, model: Any) -> Tensor:
        """[examples]"""

    def keep_rows_apart(self, model: Any) -> None:
        """For probes, which need each example's own rows in every trained layer."""
        narrows = self.passes.narrows and not splicing.is_trained(model.get_output_embeddings())
        self.passes = replace(self.passes, shares_start=False, narrows=narrows)

    def _logits(self, model: Any) -> Tensor:
        """[items, most_scored, columns], in float32."""
        logits = partial(self.passes.logits, model, self.items)
        if self.features is not None:
            logits = partial(self.passes.above, model, self.items, self.features)
        if self._columns is None:
            return logits().float()
        if self.passes.narrows:
            return splicing.narrowed(model, self._columns, logits).float()
        return logits()[..., self._columns].float()


def answered(prompt: Tokens, answer: Tokens) -> Item:
    """The item whose logits are those for each token of the answer."""
    return Item(tuple(prompt), tuple(answer[:-1]))


def targets_of(answers: Sequence[Tokens], device: torch.device) -> Tensor:
    return left_padded(answers, UNSCORED, device)[0]


def summed_log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """[items]"""
    each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return -each.view(targets.shape).sum(1)


class Likelihood(Scoring):
    """The mean log-probability of each answer's tokens."""

    def __init__(self, passes: Passes, pairs: Sequence[tuple[Tokens, Tokens]], device: torch.device) -> None:
        super().__init__(passes, [answered(prompt, answer) for prompt, answer in pairs], len(pairs))
        self.answers = [answer for _, answer in pairs]
        self._targets = targets_of(self.answers, device)

    def values(self, model: Any) -> Tensor:
        return summed_log_probabilities(self._logits(model), self._targets) / (self._targets != UNSCORED).sum(1)
