"""The table of task kinds. It needs no torch, so that a wrong name is refused at once."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from es.core import readers
from es.core.errors import InputError
from es.core.settings.base import Setting, setting
from es.core.settings.common import RunSettings
from es.data.builtin import Digits, Mnist, Npz
from es.data.kinds.kind import USUAL_METRICS, Kind
from es.data.kinds.own_data import Images, Table
from es.data.kinds.python import Python
from es.data.kinds.text import Text
from es.lm.kind import Prompts
from es.rl.settings import Gym
from es.run.fitted import Fitted
from es.run.settings import EsSettings

# A task is of the first kind that recognises it.
KINDS: list[Kind[Any]] = [
    Digits(),
    Mnist("mnist", openml_name="mnist_784"),
    Mnist("fashion-mnist", openml_name="Fashion-MNIST"),
    Gym(),
    Fitted(),
    Table(),
    Npz(),
    Text(),
    Prompts(),
    Python(),
    Images(),
]
S = TypeVar("S", bound=RunSettings)


def find_kind(task: str) -> Kind[Any] | None:
    return next((kind for kind in KINDS if kind.recognises(task)), None)


def kind_of(task: str) -> Kind[Any]:
    if not task:
        raise InputError("no task was given: try `train digits`")
    if kind := find_kind(task):
        return kind
    if Path(task).suffix.lower().startswith(".py"):
        raise InputError(f"task {task!r} does not say what to take from the file: write FILE.py:NAME")
    if Path(task).suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{task} is a kind of workbook that cannot be read: save it as .xlsx or .csv")
    names = [kind.form for kind in KINDS if kind.form.islower()]  # The other forms have a part to fill in.
    if nearest := difflib.get_close_matches(task, names, n=1):
        raise InputError(f"unknown task {task!r}: did you mean {nearest[0]!r}?")
    raise InputError(f"unknown task {task!r}: give {_forms(KINDS)}")


def main_metrics(task: str) -> Mapping[str, bool]:
    """Also for a stored run of a kind that this version does not have."""
    kind = find_kind(task)
    return USUAL_METRICS if kind is None else kind.main_metrics


def _forms(kinds: Sequence[Kind[Any]]) -> str:
    *others, last = (kind.form for kind in kinds if kind.form)
    return f"{', '.join(others)} or {last}"


def with_task_settings(trainer: type[S], needs_gradient: bool = False) -> type[S]:
    """The class of all that a command takes: the `trainer`'s settings, and those of each kind that it can train."""
    kinds = [kind for kind in KINDS if kind.has_gradient or not needs_gradient]
    added = dict.fromkeys(kind.settings for kind in kinds if own_settings(kind))
    task = setting("TASK", readers.text, _forms(kinds), default="", anchor=_anchor_task)
    bases = (*reversed(added), trainer)  # The fields of the last come first.
    # A kind's class has the common fields too, and would undo what the trainer's has changed in them.
    fields = {field.name: (field.name, field.type, copy.copy(field)) for field in dataclasses.fields(trainer)}
    fields["task"] = ("task", str, task)
    return dataclasses.make_dataclass(trainer.__name__, fields.values(), bases=bases, frozen=True, kw_only=True)


def _anchor_task(task: str, folder: Path) -> str:
    """This refuses an unknown task too. A folder is known only where the task's path starts from."""
    if find_kind(task) is None and os.path.isdir(folder / os.path.expanduser(task)):  # noqa: PTH111, PTH112 - they take any name
        task += "/"
    return kind_of(task).anchor(task, folder)


def own_settings(kind: Kind[Any]) -> list[Setting]:
    """Those that it adds to the trainers'."""
    common = set(EsSettings.names())
    return [one for one in kind.settings.declared() if one.name not in common]


def _of_other_kinds(kind: Kind[Any] | None) -> dict[str, list[str]]:
    """The names of the settings that do not apply to `kind`, each with the labels of the kinds that have it."""
    owners: dict[str, list[str]] = {}
    for other in KINDS:
        for one in own_settings(other):
            owners.setdefault(one.name, []).append(other.label)
    own = [] if kind is None else kind.settings.names()
    return {name: labels for name, labels in owners.items() if name not in own}


def task_defaults(given: RunSettings) -> list[RunSettings]:
    """The layers of defaults that the task's kind gives, once the settings that it would ignore have been refused."""
    kind = kind_of(given.task)
    owners = _of_other_kinds(kind)
    for one in given.declared():
        if one.has_flag and one.name in given.given and one.name in owners:
            raise InputError(f"{one.flag} is for {' and '.join(owners[one.name])} tasks")
    own = given.seen_as(kind.settings)
    kind.check(own)
    return kind.defaults(own)


def tuning_key(settings: RunSettings) -> tuple[str, str] | None:
    """The data set and the model whose tuned settings apply, if any do."""
    kind = kind_of(settings.task)
    if kind.tuned_as is None:
        return None
    model = (settings.model or kind.model or "").partition(":")[0]
    return kind.tuned_as, "transformer" if model == "moe" else model


def implied(settings_class: type[S], task: str) -> S:
    """What a stored run of this task means by the keys that it lacks: the behaviour from before they existed."""
    foreign = _of_other_kinds(find_kind(task))
    return settings_class(**{one.name: one.when_absent for one in settings_class.declared() if one.name not in foreign})
