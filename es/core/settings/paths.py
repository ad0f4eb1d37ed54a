"""Settings that name files. In memory a path is absolute. In a file it is relative to that file's folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from es.core.settings.base import Settings, Table

USER_MODULE = "_seedwise_user_"  # begins the name of the module that a reference's file is run as
_PATH = re.compile(r"(gym:)?(\.{0,2}/.*?)(/?)", re.DOTALL)  # what comes before it, the path, and a last slash


def is_reference(text: str) -> bool:
    """Whether this has the form FILE.py:NAME."""
    file, _, name = text.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


def anchor_path(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def anchor_reference(text: str, folder: Path) -> str:
    """Anything but FILE.py:NAME is a name, and stays as it is."""
    return anchor_path(text, folder) if is_reference(text) else text


def anchor_model(model: str, folder: Path) -> str:
    """A name on the Hugging Face hub can look like a path, so a folder must show that it is a model's."""
    has_config = any((folder / model[:255] / name).is_file() for name in ("config.json", "adapter_config.json"))
    if is_reference(model) or model.startswith((".", "~")) or has_config:
        return anchor_path(model, folder)
    return model


def is_path(text: str) -> bool:
    """Whether it is written as `anchor_path` or `relative_path` gives it, and so is no name."""
    return text.startswith(("/", "./", "../"))


def relative_path(path: str, folder: Path) -> str:
    """The inverse of `anchor_path`. It begins with a dot, so that it is not taken for a name."""
    relative = os.path.relpath(path, folder.resolve())
    return relative if relative.startswith("../") else f"./{relative}"


def with_paths(table: Table, kind: type[Settings], change: Callable[[str], str]) -> Table:
    """A table of this `kind` of settings, with `change` applied to each path. A reference keeps its :NAME for that."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        match = _PATH.fullmatch(value) if isinstance(value, str) else None
        return value if match is None else (match[1] or "") + change(match[2]) + match[3]

    names = {setting.name for setting in kind.declared() if setting.anchor or setting.anchor_each}
    return {name: changed(value) if name in names else value for name, value in table.items()}


def portable_table(settings: Settings, folder: Path) -> Table:
    """As a file in `folder` holds them."""
    return with_paths(settings.table(), type(settings), lambda path: relative_path(path, folder))
