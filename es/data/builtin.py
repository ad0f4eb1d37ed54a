"""The loaders of the built-in tasks. Each imports only the reader that it needs."""

from __future__ import annotations

from pathlib import Path

from es.data import datasets, supervised, text
from es.data.arrays import as_examples
from es.data.curriculum import Curriculum
from es.data.examples import Examples
from es.data.settings import DataSettings, TaskSettings
from es.data.task import LoadedTask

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
    from es.data.tables import learning, stored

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
