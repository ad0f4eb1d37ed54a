"""How a language model does on held-out rows."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from es.core import stages
from es.data.frequency import Frequencies
from es.lm.completions import Completions
from es.lm.rewards import Row

_TOGETHER = 32  # rows


def check_row(completions: Completions, model: Any, row: Row) -> None:
    """Refuse it now, if training or a measurement would."""
    if completions.objective != "choice":
        completions.encode(model, row, with_answer=False)
    if completions.objective != "reward":
        completions._items(model, row)


def metrics(
    completions: Completions, model: Any, rows: Sequence[Row], split: str, frequencies: Frequencies | None = None
) -> dict[str, float]:
    """`frequencies` is told each row's score."""
    if completions.objective == "choice":
        judged = [completions._ready(model, part).judged(model) for part in _parts(rows, f"{split}: choosing")]
        values, wins = (torch.cat(kind).tolist() for kind in zip(*judged, strict=True))
        if frequencies is not None:
            frequencies.note(wins)
        return {"accuracy": statistics.fmean(wins), "loss": -statistics.fmean(values)}
    texts = [text for part in _parts(rows, f"{split}: writing") for text in completions._texts(model, part)]
    scores = completions._rewards.score(texts, rows)
    if frequencies is not None:
        frequencies.note(scores.totals)
    found = completions._rewards.metrics(scores)
    if completions.objective == "likelihood":
        scored = [completions._ready(model, part).values(model) for part in _parts(rows, f"{split}: scoring")]
        found["log_likelihood"] = statistics.fmean(torch.cat(scored).tolist())
    return found


def samples(completions: Completions, model: Any, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Each row's prompt, with what the model writes or chooses and the reward for that."""
    texts: Sequence[str | None]
    if completions.objective == "choice":
        texts = completions.generate(model, rows)
        rewards = [float(text == str(row["answer"])) for text, row in zip(texts, rows, strict=True)]
    else:
        texts = completions._texts(model, rows)
        rewards = completions._rewards.score(texts, rows).totals
    return [
        {"prompt": row["prompt"], "text": None if text is None else str(text), "reward": reward}
        for row, text, reward in zip(rows, texts, rewards, strict=True)
    ]


def _parts(rows: Sequence[Row], stage: str) -> Iterator[Sequence[Row]]:
    return stages.counted(stage, [rows[start : start + _TOGETHER] for start in range(0, len(rows), _TOGETHER)])
