"""Choosing tokens, one after another."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from es.members import per_member
from es.objectives.language.reading import Reader

NO_TOKEN = -1  # in a row whose logits are NaN


def choose(logits: Tensor, temperature: float, among: tuple[Tensor, int] | None = None) -> Tensor:
    """The next token of each row: [rows, 1].

    A sample is the largest of probability over exponential noise. Members share that noise, so they differ by their
    weights alone. If these are some rows of a batch, `among` has their numbers and its size, and each keeps its noise.
    """
    scores = logits.float()
    if temperature:
        rows, batch_size = among or (slice(None), len(scores))
        noise = torch.empty(batch_size, scores.shape[1], device=scores.device).exponential_()
        scores = (scores / temperature).softmax(1) / noise[rows]
    best, tokens = scores.max(1, keepdim=True)
    return torch.where(best.isnan(), NO_TOKEN, tokens)


def is_stop(tokens: Tensor, stops: Tensor) -> Tensor:
    """[rows, 1], as the tokens are."""
    return (tokens == stops).any(1, keepdim=True)


def decode(reader: Reader, ends: Sequence[int], limit: int, temperature: float, device: torch.device) -> Tensor:
    """At most `limit` new tokens for each prompt. After one of `ends` a row holds only that token."""
    stops = torch.tensor([NO_TOKEN, *ends], device=device)
    chosen: list[Tensor] = []
    finished = None
    for _ in range(limit):
        new = choose(reader.next_logits(), temperature)
        if finished is not None:
            new = torch.where(finished, chosen[-1], new)
        chosen.append(new)
        finished = is_stop(new, stops)
        if per_member(finished).all():
            break
        reader.append(new.clamp(min=0))
    return torch.cat(chosen, 1)
