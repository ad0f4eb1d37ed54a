"""What a kind of task says of itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from es.core.errors import InputError
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_path

if TYPE_CHECKING:
    from es.data.task import Built, LoadedTask

USUAL_METRICS = MappingProxyType({"accuracy": True, "return": True, "reward": True, "loss": False})
VIOLATIONS = "violations"  # the share of episodes that are over the cost limit
S = TypeVar("S", bound=RunSettings)


def main_metric(candidates: Mapping[str, bool], reported: Container[str], maximize: bool) -> tuple[str, int] | None:
    """The name of the first of a kind's `main_metrics` that is reported, and 1 if higher is better or else -1."""
    for name, higher in candidates.items():
        if name in reported:
            return name, 1 if higher or maximize else -1
    return None


class Kind(ABC, Generic[S]):
    """A kind's file must be quick to import, so it imports torch and its data's readers only inside `load`.

    The methods that take an `S` get the run's settings as an instance of the kind's own class, `settings`.
    """

    form: str  # how help and errors write a task of this kind
    settings: type[Any] = RunSettings  # A subclass adds flags and keys, which tasks of other kinds refuse.
    # The first of these that a task reports is its main metric. True: higher is better.
    main_metrics: Mapping[str, bool] = USUAL_METRICS

    model: str | None = None  # the default
    steps = 2000  # the default budget
    tuned_as: str | None = None  # the data set whose tuned settings apply
    is_measured = False  # Nothing is tuned for it, so sigma and the rate of ES are auto by default.
    # Defaults that a run stores as it starts. A sweep's folder names, which follow from the others, ignore them.
    recorded = RunSettings()
    eval_device = "auto"

    has_gradient = True  # so the baseline can train it
    has_batches = True
    reads_folder = False  # the one that --data names
    is_data_file = False  # whose checksum a sweep can take without a model's files
    is_user_code = False  # whose batches may use the global generators, and whose data are known only by samples
    fine_tunes = False  # it starts from a pretrained model's files, and not from the seed
    plays_episodes = False  # so it has the setting `eval_episodes`, and `record_episode`

    @abstractmethod
    def recognises(self, task: str) -> bool: ...

    @abstractmethod
    def load(self, settings: S) -> Built:
        """Read the data and build the model. The global generators have been seeded."""

    @property
    def label(self) -> str:
        """For "--flag is for ... tasks"."""
        return self.form

    def anchor(self, task: str, folder: Path) -> str:
        """The task, with any path in it made absolute."""
        return task

    def short_name(self, task: str) -> str:
        return Path(task).name

    def check(self, given: S) -> None:
        """Refuse what this kind would ignore, or cannot do without."""
        if given.data is not None and not self.reads_folder:
            raise InputError("--data is the folder of IDX files for mnist or fashion-mnist, and this task reads none")

    def defaults(self, given: S) -> list[RunSettings]:
        """Layers, of which a later beats an earlier."""
        return [RunSettings(model=self.model, steps=self.steps)]

    def breach(self, metrics: Mapping[str, float]) -> float:
        """How far a model is from keeping a hard limit. Of two models, that counts before the main metric."""
        return metrics.get(VIOLATIONS, 0.0) if self.plays_episodes else 0.0

    def input_files(self, settings: S) -> list[Path]:
        """The user's files whose edits a later command should name. It is called once the task is loaded."""
        return []

    def record_episode(self, task: LoadedTask, split: str, path: Path) -> None:
        raise NotImplementedError


class FileKind(Kind[S]):
    """A file that is known by its suffix. The form is FILE and that suffix."""

    def recognises(self, task: str) -> bool:
        return Path(task).suffix.lower() == Path(self.form).suffix

    def anchor(self, task: str, folder: Path) -> str:
        return anchor_path(task, folder)
