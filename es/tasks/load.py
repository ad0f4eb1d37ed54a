"""From a run's settings to its task."""

from __future__ import annotations

import torch

from es.noise.generators import seeded
from es.noise.philox import Key, Stream
from es.settings.common import RunSettings
from es.tasks.kinds import kind_of
from es.tasks.task import LoadedTask


def load_task(settings: RunSettings, device: torch.device) -> LoadedTask:
    """Read the data and build the model. Equal seeds give equal weights and batches, whatever trains them."""
    kind = kind_of(settings.task)
    with seeded(Key(settings.seed, Stream.MODEL), device):
        built = kind.load(settings.seen_as(kind.settings))
    built.task.model.to(device)
    return LoadedTask(
        task=built.task,
        about=built.about,
        data_checksum=built.data_checksum,
        seed=settings.seed,
        device=device,
        main_metrics=kind.main_metrics,
        pretrained=built.pretrained,
        draws=kind.is_user_code,
    )
