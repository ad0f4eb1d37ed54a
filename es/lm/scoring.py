"""A batch that is ready to be scored: the items to read, and what is made of their logits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.members import repeat
from es.lm import prefix_cache as splicing
from es.lm import static_cache as static
from es.lm.runners import Features, Item, Passes, Tokens, left_padded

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


class Question(NamedTuple):
    prompt: Tokens
    choices: Sequence[Tokens]  # They differ, and none is the start of another.
    right: int
    are_labels: bool  # All rows have these choices.

    @property
    def needs_one_pass(self) -> bool:
        return self.are_labels or all(len(choice) == 1 for choice in self.choices)

    def forks(self) -> list[set[int]]:
        """The tokens that some choice goes on with, at each place in the right one until it stands alone."""
        right = self.choices[self.right]
        rivals = list(self.choices)
        found: list[set[int]] = []
        while len(rivals) > 1:
            place = len(found)
            found.append({choice[place] for choice in rivals})
            rivals = [choice for choice in rivals if choice[place] == right[place]]
        return found

    def items(self) -> list[Item]:
        if self.needs_one_pass:
            return [answered(self.prompt, self.choices[self.right][: len(self.forks())])]
        return [answered(self.prompt, choice) for choice in self.choices]


class Choosing(Scoring):
    """At each of a row's contests, the right entry meets its rivals."""

    _targets: Tensor  # [rows, contests]

    @abstractmethod
    def _contests(self, model: Any) -> Tensor:
        """[rows, contests, entries]: scores, which are minus infinity for what does not take part."""

    def values(self, model: Any) -> Tensor:
        return summed_log_probabilities(self._contests(model), self._targets)

    def judged(self, model: Any) -> tuple[Tensor, Tensor]:
        """The values, and whether each row is right. A tie, or a NaN, is wrong."""
        scores = self._contests(model)
        own = scores.gather(2, self._targets.clamp(min=0)[..., None])
        wins = ((scores < own).sum(2) == scores.shape[2] - 1) | (self._targets == UNSCORED)
        return summed_log_probabilities(scores, self._targets), wins.all(1)


class _ByForks(Choosing):
    """One pass a row. The model may only write a choice, so a contest is a token at which the choices part."""

    def __init__(self, passes: Passes, questions: Sequence[Question], device: torch.device) -> None:
        forks = [question.forks() for question in questions]
        tokens = sorted({token for row in forks for fork in row for token in fork})
        items = [question.items()[0] for question in questions]
        super().__init__(passes, items, len(questions), torch.tensor(tokens, device=device))
        column = {token: place for place, token in enumerate(tokens)}
        paths = [
            question.choices[question.right][: item.scored] for question, item in zip(questions, items, strict=True)
        ]
        self._targets = targets_of([[column[token] for token in path] for path in paths], device)
        filled = [[set(tokens)] * (self._targets.shape[1] - len(row)) + row for row in forks]
        barred = [[[token not in fork for token in tokens] for fork in row] for row in filled]
        self._barred = torch.tensor(barred, device=device)

    def _contests(self, model: Any) -> Tensor:
        return self._logits(model).masked_fill(self._barred, -torch.inf)


class _ByLikelihood(Choosing):
    """One pass a choice, and one contest between their whole likelihoods."""

    def __init__(self, passes: Passes, questions: Sequence[Question], device: torch.device) -> None:
        most = max(len(question.choices) for question in questions)
        pairs = [
            (question.prompt, question.choices[entry % len(question.choices)])  # Probes need equally many in each row.
            for question in questions
            for entry in range(most)
        ]
        super().__init__(passes, [answered(*pair) for pair in pairs], len(questions))
        self._tokens = targets_of([choice for _, choice in pairs], device)
        self._targets = torch.tensor([[question.right] for question in questions], device=device)
        barred = [[[entry >= len(question.choices) for entry in range(most)]] for question in questions]
        self._barred = torch.tensor(barred, device=device)

    def _contests(self, model: Any) -> Tensor:
        likelihoods = summed_log_probabilities(self._logits(model), self._tokens)
        return likelihoods.view(self._barred.shape).masked_fill(self._barred, -torch.inf)


def choosing(passes: Passes, questions: Sequence[Question], device: torch.device) -> Choosing:
    kind = _ByForks if all(question.needs_one_pass for question in questions) else _ByLikelihood
    return kind(passes, questions, device)


def static_likelihood(model: Any, sequences: Sequence[Tokens], answers: Sequence[Tokens]) -> Tensor:
    """The mean log-probability of each answer's tokens. Its sequence ends with all of them but the last."""
    length = static.padded_length(model, max(map(len, sequences)))
    scored = min(length, static.power_of_two(max(map(len, answers))))
    tokens = static.left_padded_to(length, sequences, model.device)
    targets = static.left_padded_to(scored, answers, model.device)
    scores = static.owned(torch.zeros(len(answers), dtype=torch.float32, device=model.device))
    return repeat(_score, model, [tokens, targets, scores], 1)[-1]


def _score(model: Any, state: list[Tensor]) -> list[Tensor]:
    tokens, targets, _ = state
    logits = static.last_logits(model, tokens, targets.shape[1])
    each = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    counts = (targets != static.PADDING).sum(1)
    return [tokens, targets, -each.view(targets.shape).sum(1) / counts]
