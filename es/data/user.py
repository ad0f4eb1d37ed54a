"""`FILE.py:NAME`: something defined in the user's own file."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from es.core.errors import InputError, check_choice
from es.core.settings import is_reference
from es.data.settings import USER_MODULE, TaskSettings
from es.data.task import LoadedTask, Task


def import_name(reference: str) -> Any:
    """Run the file as a module, with its folder on the import path as a script's would be, and return NAME."""
    file, _, name = reference.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(USER_MODULE + path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no file {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        check_choice(f"name in {path.name}", name, (name for name in vars(module) if not name.startswith("_")))
    return getattr(module, name)


def source_files(references: Iterable[str]) -> list[Path]:
    """The files of those that are FILE.py:NAME, and the modules that have been imported from beside them."""
    files = {Path(text.rpartition(":")[0]).resolve() for text in references if is_reference(text)}
    folders = {file.parent for file in files}
    for name, module in list(sys.modules.items()) if files else ():
        file = getattr(module, "__dict__", {}).get("__file__")
        top = name.partition(".")[0]
        if isinstance(file, str) and any(_is_from(Path(file), folder / top) for folder in folders):
            files.add(Path(file))
    return sorted(file for file in files if file.is_file())


def _is_from(file: Path, stem: Path) -> bool:
    """Whether `file` is the module of that name, or is in the package."""
    return file.with_suffix("") == stem or file.is_relative_to(stem)


def load(settings: TaskSettings) -> LoadedTask:
    found = import_name(settings.task)
    task = found() if callable(found) else found
    if not isinstance(task, Task):
        raise InputError(
            f"{settings.task} must be an es.Task or a function that returns one, not {type(task).__name__}"
        )
    return LoadedTask(task, "the user's task", sources=source_files([settings.task]))
