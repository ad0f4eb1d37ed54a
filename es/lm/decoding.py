"""Choosing tokens, one after another."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from es.core.members import from_members, per_member
from es.lm.reading import Writer
from es.lm.texts import NO_TOKEN, Ending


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


def decode(reader: Writer, ending: Ending, limit: int, temperature: float, device: torch.device) -> Tensor:
    """At most `limit` new tokens for each prompt. A row that has ended repeats its last token."""
    stops = torch.tensor([NO_TOKEN, *ending.ends], device=device)
    chosen: list[Tensor] = []
    finished = None
    for _ in range(limit):
        new = choose(reader.next_logits(), temperature)
        if finished is None:
            finished = is_stop(new, stops)
        else:
            new = torch.where(finished, chosen[-1], new)
            finished = finished | is_stop(new, stops)
        chosen.append(new)
        if ending.stops:
            so_far = per_member(torch.cat(chosen, 1))
            finished = from_members(or_stopped(per_member(finished), so_far, ending.has_just_stopped))
        if per_member(finished).all():
            break
        reader.append(new.clamp(min=0))
    return torch.cat(chosen, 1)


def or_stopped(finished: Tensor, tokens: Tensor, has_stopped: Callable[[list[int]], bool]) -> Tensor:
    """`finished`, one value a member and row, with those whose `tokens`, [members, rows, count], have a stop text."""
    rows = zip(finished.flatten().tolist(), tokens.flatten(0, 1).tolist(), strict=True)
    return finished.new_tensor([done or has_stopped(row) for done, row in rows]).view(finished.shape)
