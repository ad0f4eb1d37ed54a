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

from es.lm.prefix_cache import BlockCut, Features
from es.lm.runners import ModelRunner, TextDecoder, Tokens
from es.lm.scoring import ScoredBatch, answered, log_probabilities, targets_of

_RIVALS = 512  # the likeliest tokens of a step, among which probabilities are compared


class SamplingDecoder(TextDecoder):
    """Reads each prompt once, and goes on from it in `count` rows. It notes what scoring will need.

    If there is a `cut`, it comes after the last attention, and each token's features are noted too.
    """

    def __init__(self, model: Any, decoder: TextDecoder, count: int, cut: BlockCut | None) -> None:
        super().__init__(decoder.batches)
        self.count = count
        self.cut = cut
        self.highest = torch.zeros((), device=model.device)  # each token's probability, wherever it was greatest
        self.steps: list[Features] = []  # [rows, width] each
        self._model = model

    def next_logits(self, tokens: Tensor | None = None) -> Tensor:
        with ExitStack() as hooks:
            recorded = hooks.enter_context(self.cut.recording(self._model)) if self.cut else []
            logits = super().next_logits(tokens)
        features = [passes[-1][:, -1].clone() for passes in recorded]
        self.highest = self.highest.maximum(logits.float().softmax(1).nan_to_num().amax(0))
        if tokens is None:
            for batch in self.batches:
                batch.repeat(self.count)
            logits, *features = (tensor.repeat_interleave(self.count, 0) for tensor in (logits, *features))
        self.steps.append(features)
        return logits


def advantages(rewards: Sequence[float], count: int) -> list[float]:
    """Each reward less the mean of its prompt's, divided by where that mean lies between their worst (0) and best (1).

    For rewards of 0 and 1 this is MaxRL (Tajwar et al. 2026): a rare success weighs more. Without the division, the
    model soon writes only the answers that were likely at the start. A reward that is not finite voids its prompt.
    """
    groups = np.array(rewards).reshape(-1, count)
    teaches = np.isfinite(groups).all(1) & (groups != groups[:, :1]).any(1)
    gains = groups[teaches] - groups[teaches].min(1, keepdims=True)
    found = np.zeros(groups.shape)
    found[teaches] = (gains / gains.mean(1, keepdims=True) - 1) * gains.max(1, keepdims=True)
    return found.flatten().tolist()


class _SampledPart(NamedTuple):
    prompt: Tokens
    before: Tokens  # what was written between the two
    scored: Tokens


class ExpectedReward(ScoredBatch):
    """The mean of its values is a member's worth. Equal texts are read once, and those with no advantage never.

    If the decoder has noted features, each token is an example, so that a probe's credit goes to that token alone.
    """

    def __init__(
        self,
        runner: ModelRunner,
        decoder: SamplingDecoder,
        samples: Sequence[tuple[Tokens, Tokens]],
        rewards: Sequence[float],
        temperature: float,
    ) -> None:
        """Each of the `samples` is a prompt, and the tokens that the decoder's row has written after it."""
        weights: dict[_SampledPart, float] = defaultdict(float)
        rows = {}
        for row, advantage in enumerate(advantages(rewards, decoder.count)):
            prompt, text = samples[row]
            spans = [(place, place + 1) for place in range(len(text))] if decoder.cut else [(0, len(text))]
            for example in (_SampledPart(prompt, text[:start], text[start:end]) for start, end in spans):
                weights[example] += advantage
                rows[example] = row
        examples = [example for example, weight in weights.items() if abs(weight) > 1e-12] or [next(iter(weights))]

        device = decoder.highest.device
        likely = decoder.highest.topk(min(_RIVALS, len(decoder.highest))).indices.tolist()
        tokens = sorted({*likely, *(token for example in examples for token in example.scored)})
        items = [answered(example.prompt, example.scored) for example in examples]
        super().__init__(runner, items, len(examples), torch.tensor(tokens, device=device))
        if decoder.cut:
            steps, places = [len(example.before) for example in examples], [rows[example] for example in examples]
            self.cut = decoder.cut
            self.features = [torch.stack(kind)[steps, places, None] for kind in zip(*decoder.steps, strict=True)]
        self._targets = targets_of([example.scored for example in examples], device, among=tokens)
        self._weights = torch.tensor([weights[example] for example in examples], device=device)
        self._weights *= len(examples) / len(samples)
        self._temperature = temperature
        self._reward = statistics.fmean([reward for reward in rewards if np.isfinite(reward)] or [np.nan])
        self._start: Tensor | float = 0.0

    def start_from(self, model: Any) -> None:
        """Call it with the weights that wrote the texts, once it is settled how they are read."""
        self._start = self._log_probabilities(model)

    def values(self, model: Any) -> Tensor:
        return self._reward + self._weights * (self._log_probabilities(model) - self._start)

    def _log_probabilities(self, model: Any) -> Tensor:
        return log_probabilities(self._logits(model) / self._temperature, self._targets)
