"""`FILE.jsonl` as a task."""

from __future__ import annotations

from functools import lru_cache, partial

import numpy as np

from es.noise.philox import Key, Stream
from es.objectives.language.completions import Completions
from es.objectives.language.rewards import Row
from es.settings.prompts import PromptSettings
from es.tasks.language import judging
from es.tasks.language.base import load_base
from es.tasks.language.inputs import completions_keywords, read_data
from es.tasks.task import Built, Task

_SAMPLES = 5
_CACHE_MB = 1024


def make_task(settings: PromptSettings) -> Built:
    keywords = completions_keywords(settings)
    data = read_data(settings)
    splits = data.splits
    base = load_base(settings, data.labels)
    model = base.model
    completions = Completions(base.tokenizer, choices=data.labels, **keywords)
    for file in data.files:
        file.check(partial(judging.check_row, completions, model), "tokenising")
    train = splits["train"]

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> np.ndarray:
        return Key(settings.seed, Stream.DATA, epoch, parameter=2).permutation(len(train))

    def batch(step: int, size: int) -> list[Row]:
        size = min(size, len(train))
        places = (divmod(place, len(train)) for place in range(step * size, (step + 1) * size))
        return [train[shuffled(epoch)[index]] for epoch, index in places]

    megabytes = _CACHE_MB if settings.cache_mb is None else settings.cache_mb
    completions.keep(splits["validation"], splits["test"], batch(0, len(train)), megabytes=megabytes)
    completions._trust.sharing(model)  # on the base weights, so that every worker and every resume decides alike

    task = Task(
        model=model,
        loss=completions,
        batch=batch,
        evaluate=lambda model, split: judging.metrics(completions, model, splits[split], split),
        maximize=True,
    )
    samples = partial(judging.samples, completions, model, splits["test"][:_SAMPLES])
    return Built(task, data.about, data.checksum, base.as_pretrained(samples))
