"""Choosing tokens, one after another."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from es.members import per_member
from es.objectives.language.reading import Reader

NO_TOKEN = -1  # in a row whose logits are NaN


def decode(reader: Reader, ends: Sequence[int], limit: int, temperature: float, device: torch.device) -> Tensor:
    """At most `limit` new tokens for each prompt. After one of `ends` a row holds only that token.

    A sample is the largest of probability over exponential noise. Members share that noise, so they differ by their
    weights alone.
    """
    stops = torch.tensor([NO_TOKEN, *ends], device=device)
    chosen: list[Tensor] = []
    finished = None
    for _ in range(limit):
        scores = reader.next_logits().float()
        if temperature:
            noise = torch.empty(scores.shape, device=device).exponential_()
            scores = (scores / temperature).softmax(1) / noise
        best, new = scores.max(1, keepdim=True)
        new = torch.where(best.isnan(), NO_TOKEN, new)
        if finished is not None:
            new = torch.where(finished, chosen[-1], new)
        chosen.append(new)
        finished = (new == stops).any(1, keepdim=True)
        if per_member(finished).all():
            break
        reader.append(new.clamp(min=0))
    return torch.cat(chosen, 1)
