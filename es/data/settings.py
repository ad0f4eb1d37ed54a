"""The settings that every task has, and those of the built-in tasks on arrays, tables and images."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from es.core.errors import InputError
from es.core.readers import choice, integer, number, switch, text, texts
from es.core.settings import Settings, Table, anchor_path, is_reference, setting

USER_MODULE = "_seedwise_user_"  # begins the name of the module that the file of a FILE.py:NAME is run as
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")


def run_user_file(file: Path) -> ModuleType:
    """As a module, with its folder on the import path as a script's would be."""
    path = file.resolve()
    spec = importlib.util.spec_from_file_location(USER_MODULE + path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no file {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(text(name, value))
    except LookupError:
        raise InputError(f"{name} must name an encoding, such as utf-8 or cp1251, not {value!r}") from None
    return str(value)


def _anchor_model(model: str, folder: Path) -> str:
    """A name on the Hugging Face hub can look like a path, so a folder must show that it is a model's."""
    has_config = any((folder / model[:255] / name).is_file() for name in ("config.json", "adapter_config.json"))
    if is_reference(model) or model.startswith((".", "~")) or has_config:
        return anchor_path(model, folder)
    return model


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    title = "the task"

    task: str = ""  # `es.run.kinds` declares it, since only the kinds can tell a name from a path.
    model: str | None = setting(
        "M",
        text,
        "built in and sized, as in mlp:width=512,depth=3, or a language model's name or folder",
        usually="mlp, or transformer for FILE.txt",
        anchor=_anchor_model,
    )
    seed: int = setting("N", integer(0, 2**63 - 1), "fixes the start weights, the batches and the noise", 0)
    encoding: str | None = setting(
        "NAME", _encoding, "of a table, a text or prompts, such as cp1251", usually="UTF-8, UTF-16 or Windows-1252"
    )
    cache_mb: float = setting(
        "MB",
        number(zero=True),
        "each worker's room for decoded images, or for what frozen blocks make of prompts",
        1024,
    )
    split_by: str = setting("WHAT", choice(("content", "position")), "how rows are held out", "content", has_flag=False)

    @staticmethod
    def check(config: Table) -> None:
        """Refuse a new run whose settings cannot work together."""

    @property
    def splits_by_content(self) -> bool:
        """Whether equal inputs stay in one split, and doubtful ones are refused. A stored run keeps its split."""
        return self.split_by == "content"


@dataclass(frozen=True, kw_only=True)
class DataSettings(TaskSettings):
    title = "tables, images and arrays"

    label: str | None = setting("COLUMN", text, "a table's column to predict")
    ignore: tuple[str, ...] | None = setting("COLUMN", texts, "do not use this column of a table", repeated=True)
    kind: str | None = setting(
        "KIND", choice(("classes", "regression")), "what the labels are: classes or regression", usually="as they show"
    )
    decimal: str | None = setting("MARK", choice(("point", "comma")), "point or comma, if a table leaves it in doubt")
    dates: str | None = setting(
        "ORDER", choice(("day-first", "month-first")), "day-first or month-first, if a table leaves it in doubt"
    )
    image_size: int | None = setting("N", integer(1, 1024), "an image's longer side, in pixels", usually="at most 32")
    curriculum: bool | None = setting(
        "ON", switch, "images begin at a low resolution, and augmentation grows", usually="off"
    )
    data: str | None = setting(
        "DIR",
        text,
        "the folder of IDX files for mnist or fashion-mnist",
        usually="they are downloaded",
        fixed=False,
        incidental=True,
        anchor=anchor_path,
    )
    npz_rules: int = setting("N", integer(1), "the rules by which an .npz file is read", 3, has_flag=False)
    recipe: str | None = setting("JSON", text, "of a table that is split by position", has_flag=False, fixed=False)
    steps: int | None = None  # the run's budget, which a curriculum spans

    @property
    def curriculum_steps(self) -> int | None:
        return self.steps if self.curriculum else None

    @staticmethod
    def check(config: Table) -> None:
        own = DataSettings.of(config)
        if own.task.lower().endswith(TABLE_SUFFIXES) and own.label is None:
            raise InputError("a table needs --label COLUMN, the column to predict")
        if own.curriculum and str(own.model).partition(":")[0] in ("linear", "mlp"):
            raise InputError("--curriculum needs a model that takes images of any size: cnn, transformer or moe")
        if own.curriculum and own.steps is None:
            raise InputError(
                "--curriculum spans the run's steps, so that all workers have the same batch: give --steps"
            )
