"""The likelihood of answers, as one pass that a compiler can replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.members import repeat
from es.lm import static
from es.lm.reading import Tokens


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
