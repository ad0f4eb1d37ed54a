"""The loaders of the built-in tasks. Each imports only the reader that it needs."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from es.core.batches import fingerprint
from es.core.errors import InputError
from es.core.files import read_text
from es.core.noise.philox import Key, Stream
from es.core.space.parameters import working_dtype
from es.data import builtin as text
from es.data import datasets, supervised
from es.data.datasets import as_examples
from es.data.examples import Examples
from es.data.models import for_text
from es.data.settings import DataSettings, TaskSettings
from es.data.supervised import Curriculum
from es.data.task import LoadedTask, Task

MAX_BYTES = 2**30
_HELD_OUT_BYTES = 2**16  # the most in each of the validation and test splits


def next_byte_loss(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """Nats for every byte but each window's first: [windows, context]."""
    targets = windows[:, 1:]
    logits = model(windows[:, :-1])
    logits = logits.to(working_dtype(logits.dtype))  # a loss in half precision would blur a pair's difference
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view(targets.shape)


def make_task(path: Path, model_spec: str, seed: int, encoding: str | None = None) -> tuple[Task, str, int]:
    """The task, a line about it, and a checksum of its data. The text's end is held out."""
    data = np.frombuffer(read_text(path, MAX_BYTES, encoding).encode(), np.uint8)
    model, context = for_text(model_spec)
    if len(data) < 4 * (context + 1):
        raise InputError(f"{path} has {len(data)} bytes, and a context of {context} needs {4 * (context + 1)} or more")
    held = max(context + 1, min(len(data) // 20, _HELD_OUT_BYTES))
    splits = {"train": data[: -2 * held], "validation": data[-2 * held : -held], "test": data[-held:]}

    def windows(split: str, starts: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(splits[split][starts[:, None] + np.arange(context + 1)]).long()

    def batch(step: int, size: int) -> torch.Tensor:
        words = Key(seed, Stream.DATA, step, parameter=2).words(0, size)
        return windows("train", (words % np.uint64(len(splits["train"]) - context)).astype(np.int64))

    def evaluate(model: nn.Module, split: str) -> dict[str, float]:
        parts = windows(split, np.arange(0, held - context, context)).to(next(model.parameters()).device).split(64)
        loss = torch.cat([next_byte_loss(model, part) for part in parts]).mean().item()
        return {"loss": loss, "bits_per_byte": loss / math.log(2)}

    task = Task(model=model.eval(), loss=next_byte_loss, batch=batch, evaluate=evaluate)
    return task, "bytes: " + ", ".join(f"{len(part):,} {split}" for split, part in splits.items()), fingerprint(data)


_OPENML_NAMES = {"mnist": "mnist_784", "fashion-mnist": "Fashion-MNIST"}


def load_arrays(settings: DataSettings) -> LoadedTask:
    if settings.task == "digits":
        arrays = datasets.read_digits()
    elif settings.task not in _OPENML_NAMES:
        arrays = datasets.read_npz(settings.task, settings.npz_rules)
    elif settings.data is None:
        arrays = datasets.fetch(settings.task, _OPENML_NAMES[settings.task])
    else:
        arrays = datasets.read_idx(settings.data)
    return _supervised(as_examples(arrays, settings.kind, settings.splits_by_content), settings)


def load_table(settings: DataSettings) -> LoadedTask:
    from es.data.tables import features as learning
    from es.data.tables import features as stored

    return _supervised(learning.read(settings) if settings.splits_by_content else stored.examples(settings), settings)


def load_images(settings: DataSettings) -> LoadedTask:
    from es.data.images import folder

    examples = folder.read(Path(settings.task), settings.image_size, settings.cache_mb, settings.splits_by_content)
    return _supervised(examples, settings)


def load_text(settings: TaskSettings) -> LoadedTask:
    return LoadedTask(*text.make_task(Path(settings.task), str(settings.model), settings.seed, settings.encoding))


def _supervised(examples: Examples, settings: DataSettings) -> LoadedTask:
    curriculum = Curriculum(settings.steps, settings.seed) if settings.curriculum and settings.steps else None
    return supervised.build(examples, str(settings.model), settings.seed, curriculum)
