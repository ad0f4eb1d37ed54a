"""Labelled arrays: `digits`, the two MNISTs, and `FILE.npz`."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from es.core.errors import InputError
from es.core.readers import integer
from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.data.kinds.kind import FileKind, Kind, S
from es.data.settings import BY_CONTENT, CurriculumSettings, LabelSettings, SplitSettings

if TYPE_CHECKING:
    from es.data.datasets import Arrays
    from es.data.examples import Examples
    from es.data.task import Built

NPZ_RULES = 3


class Supervised(Kind[S]):
    """Its examples have labels, and `es predict` can use its model."""

    main_metrics = MappingProxyType({"accuracy": True, "loss": False})
    model: str = "mlp"
    recorded: RunSettings = BY_CONTENT

    @abstractmethod
    def examples(self, settings: S) -> Examples: ...

    def check(self, given: S) -> None:
        super().check(given)
        if not given.seen_as(CurriculumSettings).curriculum:
            return
        if (given.model or self.model).partition(":")[0] in ("linear", "mlp"):
            raise InputError("--curriculum needs a model that takes images of any size: cnn, transformer or moe")
        if given.seconds is not None and given.steps is None:
            raise InputError(
                "--curriculum spans the run's steps, so that all workers have the same batch: give --steps"
            )

    def load(self, settings: S) -> Built:
        from es.data import supervised
        from es.data.curriculum import Curriculum

        curriculum = None
        if settings.seen_as(CurriculumSettings).curriculum:
            curriculum = Curriculum(settings.steps or self.steps, settings.seed)
        return supervised.build(self.examples(settings), settings.model or self.model, settings.seed, curriculum)


@dataclass(frozen=True, kw_only=True)
class ArraySettings(CurriculumSettings, SplitSettings):
    pass


class _Arrays(Supervised[S]):
    settings: type[Any] = ArraySettings
    tuned_as = "fashion-mnist"

    @abstractmethod
    def read(self, settings: S) -> Arrays: ...

    def examples(self, settings: S) -> Examples:
        from es.data.arrays import as_examples

        by_content = settings.seen_as(SplitSettings).splits_by_content
        return as_examples(self.read(settings), settings.seen_as(LabelSettings).kind, by_content)


class Digits(_Arrays[RunSettings]):
    form = "digits"
    steps = 1000
    tuned_as = "digits"

    def recognises(self, task: str) -> bool:
        return task == self.form

    def read(self, settings: RunSettings) -> Arrays:
        from es.data import datasets

        return datasets.read_digits()


class Mnist(_Arrays[RunSettings]):
    reads_folder = True

    def __init__(self, name: str, openml_name: str) -> None:
        self.form = name
        self._openml_name = openml_name

    def recognises(self, task: str) -> bool:
        return task == self.form

    def read(self, settings: RunSettings) -> Arrays:
        from es.data import datasets

        if settings.data is None:
            return datasets.fetch(self.form, self._openml_name)
        return datasets.read_idx(settings.data)


@dataclass(frozen=True, kw_only=True)
class NpzSettings(ArraySettings, LabelSettings):
    npz_rules: int | None = setting(
        "N", integer(1), "the rules by which the run reads its .npz file", has_flag=False, when_absent=1
    )


class Npz(_Arrays[NpzSettings], FileKind[NpzSettings]):
    form = "FILE.npz"
    settings = NpzSettings
    recorded = NpzSettings(npz_rules=NPZ_RULES) | BY_CONTENT
    is_data_file = True

    def read(self, settings: NpzSettings) -> Arrays:
        from es.data import datasets

        return datasets.read_npz(settings.task, settings.npz_rules or NPZ_RULES)
