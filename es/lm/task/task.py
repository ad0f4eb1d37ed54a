"""`FILE.jsonl` as a task."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

from es.data.feeds import Shuffled
from es.data.frequency import Frequencies
from es.data.task import Built, Task
from es.lm.completions import MAX_NEW_TOKENS, Completions
from es.lm.rewards import Row
from es.lm.settings import PromptSettings
from es.lm.task import columns, judging
from es.lm.task.base import load_base
from es.lm.task.inputs import completions_keywords, read_data

_SAMPLES = 5


def _room_for_answers(tokenizer: Any, rows: list[dict[str, Any]]) -> int:
    """An answer that is cut short never matches. One token is for its end, and one for a space before it."""
    answers = tokenizer(list({str(row["answer"]) for row in rows}), add_special_tokens=False, verbose=False).input_ids
    return max(MAX_NEW_TOKENS, max(map(len, answers)) + 2)


def make_task(settings: PromptSettings) -> Built:
    keywords = completions_keywords(settings)
    data = read_data(settings)
    splits = data.splits
    base = load_base(settings, data.labels)
    model = base.model
    if settings.is_vetted and settings.objective in (None, "reward") and "exact" in settings.rewards:
        keywords.setdefault("max_new_tokens", _room_for_answers(base.tokenizer, splits["train"]))
    completions = Completions(base.tokenizer, choices=data.labels, **keywords)
    for file in data.files:
        file.check(partial(judging.check_row, completions, model), "tokenising")
        if settings.is_vetted:
            template = str(base.tokenizer.chat_template)
            file.check(partial(columns.check_rendered, template=template, options=settings.chat_options))
    train = splits["train"]
    shuffled = Shuffled(len(train), settings.seed)

    def batch(step: int, size: int) -> list[Row]:
        return [train[index] for index in shuffled.batch(step, size)]

    completions.keep(splits["validation"], splits["test"], batch(0, len(train)), megabytes=settings.megabytes)
    completions._trust.sharing(model)  # on the base weights, so that every worker and every resume decides alike

    frequencies = None
    if all("answer" in row for row in [*train, *splits["test"]]):
        counts = Counter(str(row["answer"]) for row in train)
        frequencies = Frequencies(counts, [str(row["answer"]) for row in splits["test"]])

    def evaluate(model: Any, split: str) -> dict[str, float]:
        return judging.metrics(completions, model, splits[split], split, frequencies if split == "test" else None)

    task = Task(model=model, loss=completions, batch=batch, evaluate=evaluate, maximize=True)
    samples = partial(judging.samples, completions, model, splits["test"][:_SAMPLES])
    return Built(task, data.about, data.checksum, base.as_pretrained(samples), frequencies=frequencies)
