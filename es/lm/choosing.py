"""The log-probability of the right choice among a few, and whether it wins."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from es.lm.passes import Item, Passes
from es.lm.reading import Tokens
from es.lm.scoring import UNSCORED, Scoring, answered, summed_log_probabilities, targets_of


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
