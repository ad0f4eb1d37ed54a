"""From a run's settings to its task."""

from __future__ import annotations

import torch

from es.core.generators import seeded
from es.core.noise.philox import Key, Stream
from es.core.settings.common import RunSettings
from es.data.feeds import Feed
from es.data.task import Built, Classification, LoadedTask
from es.run.kinds import kind_of


def load_task(settings: RunSettings, device: torch.device, built: Built | None = None) -> LoadedTask:
    """Read the data and build the model, unless that is done. Equal seeds give equal weights and batches."""
    kind = kind_of(settings.task)
    with seeded(Key(settings.seed, Stream.MODEL), device):
        built = built or kind.load(settings.seen_as(kind.settings))
    built.task.model.to(device)
    if isinstance(built.task.batch, Feed):
        built.task.batch.begin(settings.seed)
    return LoadedTask(
        task=built.task,
        about=built.about,
        data_checksum=built.data_checksum,
        seed=settings.seed,
        device=device,
        main_metrics=kind.main_metrics,
        pretrained=built.pretrained,
        recipe=built.recipe,
        confirm=built.confirm,
        breach=kind.breach,
        frequencies=built.task.frequencies if isinstance(built.task, Classification) else built.frequencies,
        draws=kind.is_user_code,
    )
