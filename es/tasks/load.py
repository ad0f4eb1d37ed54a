"""From a run's settings to its task."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from es.noise.generators import seeded
from es.noise.philox import Key, Stream
from es.tasks import datasets, gym, names, supervised, text, user
from es.tasks.language import task as language
from es.tasks.task import LoadedTask


def load_task(config: Mapping[str, Any], device: torch.device) -> LoadedTask:
    """Read the data and build the model. Equal seeds give equal weights and batches, whatever trains them."""
    name, model, seed = config["task"], config.get("model"), config["seed"]
    kind, base = names.kind_of(name), None
    with seeded(Key(seed, Stream.MODEL), device):
        if kind == "py":
            task, about, checksum = user.import_task(name), "the user's task", 0
        elif kind == "gym":
            task, about, checksum = gym.make_task(name.removeprefix(names.GYM), model or "mlp", seed, config)
        elif kind == "jsonl":
            task, about, checksum, base = language.make_task(Path(name), seed, config)
        elif kind == "txt":
            task, about, checksum = text.make_task(Path(name), model or "transformer", seed)
        else:
            arrays = datasets.read(kind, name, config.get("data"), config.get("npz_rules", datasets.NPZ_RULES))
            task, about, checksum = supervised.make_task(arrays, model or "mlp", seed)
    task.model.to(device)
    return LoadedTask(task, about, checksum, seed, device, base, draws=kind == "py")
