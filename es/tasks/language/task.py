"""`FILE.jsonl` as a task."""

from __future__ import annotations

import statistics
from functools import lru_cache
from typing import Any

import numpy as np

from es import stages
from es.noise.philox import Key, Stream
from es.objectives.language.completions import Completions
from es.objectives.language.rewards import Row
from es.settings.prompts import PromptSettings
from es.tasks.language.base import load_base
from es.tasks.language.inputs import completions_keywords, read_data
from es.tasks.task import Built, Task

_EVALUATED_TOGETHER, _SAMPLES = 32, 5


def make_task(settings: PromptSettings) -> Built:
    likelihood = settings.objective == "likelihood"
    keywords = completions_keywords(settings)
    data = read_data(settings)
    splits = data.splits
    base = load_base(settings, data.labels)
    model = base.model
    completions = Completions(base.tokenizer, **keywords)

    def encode(row: Row) -> None:
        for with_answer in {False, likelihood}:
            completions.encode(model, row, with_answer)

    for file in data.files:
        file.check(encode, "tokenising")
    completions._shortcuts(model)  # on the base weights, so that every worker and every resume decides alike
    train = splits["train"]

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> np.ndarray:
        return Key(settings.seed, Stream.DATA, epoch, parameter=2).permutation(len(train))

    def batch(step: int, size: int) -> list[Row]:
        size = min(size, len(train))
        places = (divmod(place, len(train)) for place in range(step * size, (step + 1) * size))
        return [train[shuffled(epoch)[index]] for epoch, index in places]

    def evaluate(model: Any, split: str) -> dict[str, float]:
        held = splits[split]
        parts = [held[start : start + _EVALUATED_TOGETHER] for start in range(0, len(held), _EVALUATED_TOGETHER)]
        writing = stages.counted(f"{split}: writing", parts)
        texts = [text for part in writing for text in completions._texts(model, part)[0]]
        metrics = completions._rewards.metrics(texts, held)
        if likelihood:
            scoring = stages.counted(f"{split}: scoring", parts)
            metrics["log_likelihood"] = statistics.fmean(v for p in scoring for v in completions(model, p).tolist())
        return metrics

    def samples() -> list[dict[str, Any]]:
        chosen = splits["test"][:_SAMPLES]
        texts = completions._texts(model, chosen)[0]
        rewards = completions._rewards.score(texts, chosen).totals
        return [
            {"prompt": row["prompt"], "text": None if text is None else str(text), "reward": reward}
            for row, text, reward in zip(chosen, texts, rewards, strict=True)
        ]

    task = Task(model=model, loss=completions, batch=batch, evaluate=evaluate, maximize=True)
    return Built(task, data.about, data.checksum, base.as_pretrained(samples))
