"""`FILE.jsonl` as a task."""

from __future__ import annotations

import json
import statistics
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from es.errors import InputError
from es.noise.philox import Key, Stream
from es.objectives.language.completions import Completions, Row, exact_match
from es.settings.paths import is_reference
from es.settings.prompts import PromptSettings
from es.tasks import user
from es.tasks.language import rows
from es.tasks.language.arithmetic import countdown_reward
from es.tasks.language.base import load_base
from es.tasks.task import Built, Task

_REWARDS = {"exact": exact_match, "countdown": countdown_reward}
_MIN_PROMPTS, _MAX_VALIDATION, _MAX_TEST = 10, 100, 500
_EVALUATED_TOGETHER, _SAMPLES = 32, 5
_SPLIT = Key(0, Stream.DATA, parameter=1)


def make_task(settings: PromptSettings) -> Built:
    path = Path(settings.task)
    likelihood = settings.objective == "likelihood"
    name = settings.reward or "exact"
    reward = user.import_name(name) if is_reference(name) else _REWARDS[name]
    by_line = rows.read(path, needs_answer=likelihood or name == "exact")
    splits = splits_of(list(by_line.values()), path)
    base = load_base(settings)
    model = base.model
    given = settings.keywords(["objective", "max_new_tokens", "temperature", "chat"])
    completions = Completions(base.tokenizer, reward=reward, **given)
    for number, row in by_line.items():
        try:
            for with_answer in {False, likelihood}:
                completions.encode(model, row, with_answer)
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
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
        texts = [text for part in parts for text in completions.generate(model, part)]
        metrics = {"reward": statistics.fmean(map(completions.reward, texts, held))}
        if likelihood:
            metrics["log_likelihood"] = statistics.fmean(v for part in parts for v in completions(model, part).tolist())
        return metrics

    def samples() -> list[dict[str, Any]]:
        chosen = splits["test"][:_SAMPLES]
        texts = zip(chosen, completions.generate(model, chosen), strict=True)
        return [{"prompt": row["prompt"], "text": text, "reward": completions.reward(text, row)} for row, text in texts]

    task = Task(model=model, loss=completions, batch=batch, evaluate=evaluate, maximize=True)
    about = "prompts: " + ", ".join(f"{len(part):,} {split}" for split, part in splits.items())
    checksum = zlib.crc32(json.dumps(list(by_line.values()), sort_keys=True).encode())
    return Built(task, about, checksum, base.as_pretrained(samples))


def splits_of(all_rows: list[dict[str, Any]], path: Path) -> dict[str, list[Row]]:
    """Rows with equal prompts stay together, so that no held-out prompt is trained on."""
    by_prompt: dict[str, list[Row]] = {}
    for row in all_rows:
        by_prompt.setdefault(json.dumps(row["prompt"], sort_keys=True), []).append(row)
    groups = list(by_prompt.values())
    if len(groups) < _MIN_PROMPTS:
        raise InputError(f"{path} has {len(groups)} different prompts, and {_MIN_PROMPTS} are needed to hold some out")
    edges = np.cumsum([min(len(groups) // 5, _MAX_TEST), min(len(groups) // 10, _MAX_VALIDATION)])
    test, validation, train = (
        [row for index in part for row in groups[index]] for part in np.split(_SPLIT.permutation(len(groups)), edges)
    )
    return {"train": train, "validation": validation, "test": test}
