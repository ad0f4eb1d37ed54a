"""Learning from rewards with texts that all members share.

The mean weights write several texts for each prompt. A member is then worth the mean reward, plus each text's advantage
over its siblings times the change that the member makes to its log-probability. For each prompt, that rises with the
member's expected reward (Williams 1992). Unlike the reward itself it is smooth, and it takes one pass.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.lm.runners import Causal, Features, Item, Seq2Seq
from es.lm.scoring import Scoring, answered, summed_log_probabilities, targets_of

_RIVALS = 512  # the likeliest tokens of a step, among which probabilities are compared


class Sampler:
    """A `Writer` that reads each prompt once, and goes on from it in several rows. It notes what scoring will need."""

    def __init__(self, passes: Causal | Seq2Seq, model: Any, prompts: Sequence[Item], count: int, limit: int) -> None:
        self._reader = passes.reader(model, prompts, limit)
        self.device = model.device
        self._count = count
        self._highest: Tensor | None = None  # each token's probability, wherever it was greatest
        longest = Item(max(prompts, key=lambda item: item.length).prompt, (0,) * limit)
        self._splice = passes.splice(model) if passes.is_pointwise and passes.can_cut(model, longest) else None
        self._steps: list[Features] = []

    def next_logits(self) -> Tensor:
        with ExitStack() as stack:
            recorded = [] if self._splice is None else stack.enter_context(self._splice.recording())
            logits = self._reader.next_logits()
        features = [passes[-1][:, -1].clone() for passes in recorded]
        highest = logits.float().softmax(1).nan_to_num().amax(0)
        if self._highest is None:
            self._reader.repeat(self._count)
            logits, *features = (tensor.repeat_interleave(self._count, 0) for tensor in (logits, *features))
        self._highest = highest if self._highest is None else torch.maximum(highest, self._highest)
        self._steps.append(features)
        return logits

    def append(self, tokens: Tensor) -> None:
        self._reader.append(tokens)

    def likely_tokens(self) -> list[int]:
        assert self._highest is not None
        return self._highest.topk(min(_RIVALS, len(self._highest))).indices.tolist()

    @property
    def has_features(self) -> bool:
        return self._splice is not None

    def features_at(self, places: Sequence[tuple[int, int]]) -> Features:
        """[places, 1, width] each, at a pointwise cut. A place is a row, and how many tokens it had written."""
        rows, steps = map(list, zip(*places, strict=True))
        return [torch.stack(kind)[steps, rows, None] for kind in zip(*self._steps, strict=True)]


class Sample(NamedTuple):
    prompt: Item
    tokens: tuple[int, ...]
    reward: float


class _Example(NamedTuple):
    """Tokens to be scored after a prompt and the tokens `before` them."""

    prompt: Item
    before: tuple[int, ...]
    tokens: tuple[int, ...]


def _advantages(samples: Sequence[Sample], count: int) -> list[float]:
    """Each reward less the mean of its prompt's, divided by where that mean lies between their worst (0) and best (1).

    For rewards of 0 and 1 this is MaxRL (Tajwar et al. 2026): a rare success weighs more. Without the division, the
    model soon writes only the answers that were likely at the start. A reward that is not finite voids its prompt.
    """
    rewards = np.array([sample.reward for sample in samples]).reshape(-1, count)
    teaches = np.isfinite(rewards).all(1) & (rewards != rewards[:, :1]).any(1)
    gains = rewards[teaches] - rewards[teaches].min(1, keepdims=True)
    advantages = np.zeros(rewards.shape)
    advantages[teaches] = (gains / gains.mean(1, keepdims=True) - 1) * gains.max(1, keepdims=True)
    return advantages.flatten().tolist()


class ExpectedReward(Scoring):
    """The mean of its values is a member's worth. Equal texts are read once, and those with no advantage never.

    At a pointwise cut each token is an example, so that a probe's credit goes to that token alone.
    """

    def __init__(
        self, passes: Causal | Seq2Seq, sampler: Sampler, samples: Sequence[Sample], count: int, temperature: float
    ) -> None:
        weights: dict[_Example, float] = defaultdict(float)
        rows: dict[_Example, int] = {}
        for row, (sample, advantage) in enumerate(zip(samples, _advantages(samples, count), strict=True)):
            for example in self._examples(sample, sampler.has_features):
                weights[example] += advantage
                rows.setdefault(example, row)
        examples = [example for example, weight in weights.items() if abs(weight) > 1e-12]
        examples = examples or [next(iter(weights))]

        device = sampler.device
        tokens = sorted({*sampler.likely_tokens(), *(token for example in examples for token in example.tokens)})
        items = [answered(example.prompt.prompt, example.tokens) for example in examples]
        super().__init__(passes, items, len(examples), torch.tensor(tokens, device=device))
        if sampler.has_features:
            self.features = sampler.features_at([(rows[example], len(example.before)) for example in examples])
        column = {token: place for place, token in enumerate(tokens)}
        self._targets = targets_of([[column[token] for token in example.tokens] for example in examples], device)
        self._weights = torch.tensor([weights[example] for example in examples], device=device)
        self._weights *= len(examples) / len(samples)
        self._temperature = temperature
        finite = [sample.reward for sample in samples if np.isfinite(sample.reward)]
        self._reward = statistics.fmean(finite or [np.nan])
        self._start: Tensor | float = 0.0

    @staticmethod
    def _examples(sample: Sample, by_token: bool) -> list[_Example]:
        if not by_token:
            return [_Example(sample.prompt, (), sample.tokens)]
        return [_Example(sample.prompt, sample.tokens[:place], (token,)) for place, token in enumerate(sample.tokens)]

    def start_from(self, model: Any) -> None:
        """Call it with the weights that wrote the texts, once it is settled how they are read."""
        self._start = self._log_probabilities(model)

    def values(self, model: Any) -> Tensor:
        return self._reward + self._weights * (self._log_probabilities(model) - self._start)

    def _log_probabilities(self, model: Any) -> Tensor:
        return summed_log_probabilities(self._logits(model) / self._temperature, self._targets)
