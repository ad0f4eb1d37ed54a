"""`FILE.jsonl` as a task."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from es.core import stages
from es.data import user
from es.data.feeds import Shuffled
from es.data.frequency import Frequencies
from es.data.task import LoadedTask, Task
from es.lm.completions import MAX_NEW_TOKENS, Completions
from es.lm.rewards import Row
from es.lm.settings import PromptSettings
from es.lm.task import rows as columns
from es.lm.task import task as judging
from es.lm.task.base import load_base
from es.lm.task.inputs import completions_keywords, read_data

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


_SAMPLES = 5


def _room_for_answers(tokenizer: Any, rows: list[dict[str, Any]]) -> int:
    """An answer that is cut short never matches. One token is for its end, and one for a space before it."""
    answers = tokenizer(list({str(row["answer"]) for row in rows}), add_special_tokens=False, verbose=False).input_ids
    return max(MAX_NEW_TOKENS, max(map(len, answers)) + 2)


def make_task(settings: PromptSettings) -> LoadedTask:
    keywords = completions_keywords(settings)
    data = read_data(settings)
    splits = data.splits
    base = load_base(settings, data.labels)
    model = base.model
    limit = settings.max_new_tokens or MAX_NEW_TOKENS
    if settings.max_new_tokens is None and settings.objective == "reward" and "exact" in settings.reward:
        limit = _room_for_answers(base.tokenizer, splits["train"])
    completions = Completions(base.tokenizer, choices=data.labels, max_new_tokens=limit, **keywords)
    for file in data.files:
        file.check(partial(judging.check_row, completions, model), "tokenising")
        if settings.splits_by_content:
            template = str(base.tokenizer.chat_template)
            file.check(partial(columns.check_rendered, template=template, options=settings.chat_options))
    train = splits["train"]
    shuffled = Shuffled(len(train), settings.seed)

    def batch(step: int, size: int) -> list[Row]:
        return [train[index] for index in shuffled.batch(step, size)]

    completions.keep(splits["validation"], splits["test"], batch(0, len(train)), megabytes=settings.cache_mb)
    completions._trust.sharing(model)  # on the base weights, so that every worker and every resume decides alike

    frequencies = None
    if all("answer" in row for row in [*train, *splits["test"]]):
        counts = Counter(str(row["answer"]) for row in train)
        frequencies = Frequencies(counts, [str(row["answer"]) for row in splits["test"]])

    def evaluate(model: Any, split: str) -> dict[str, float]:
        return judging.metrics(completions, model, splits[split], split, frequencies if split == "test" else None)

    task = Task(model=model, loss=completions, batch=batch, evaluate=evaluate, maximize=True)
    samples = partial(judging.samples, completions, model, splits["test"][:_SAMPLES])
    return LoadedTask(
        task,
        data.about,
        data.checksum,
        pretrained=base.as_pretrained(samples),
        frequencies=frequencies,
        sources=[*user.source_files(settings.reward), *(Path(file) for file in (settings.task, settings.test) if file)],
        chosen={"max_new_tokens": limit},
    )
