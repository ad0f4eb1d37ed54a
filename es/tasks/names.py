"""What the TASK argument can be. This needs no torch, so that a wrong name is refused at once."""

from __future__ import annotations

import difflib
from pathlib import Path

from es.errors import InputError

GYM = "gym:"
USER_MODULE = "_seedwise_user_"  # begins the name of the module that a user's file is run as
BUILT_IN = ("digits", "mnist", "fashion-mnist")
FORMS = f"{', '.join(BUILT_IN)}, FILE.npz, FILE.txt, FILE.jsonl, gym:ID or FILE.py:NAME"
# The first of these that a task reports is its main metric. True: higher is better.
MAIN_METRICS = {"accuracy": True, "return": True, "reward": True, "loss": False}


def is_reference(text: str) -> bool:
    """Whether this has the form FILE.py:NAME."""
    file, _, name = text.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


def kind_of(task: str) -> str:
    """A built-in task's name, or "npz", "txt", "jsonl", "gym" or "py"."""
    if task in BUILT_IN:
        return task
    if task.startswith(GYM):
        return "gym"
    if is_reference(task):
        return "py"
    if (suffix := Path(task).suffix.lower()) in (".npz", ".txt", ".jsonl"):
        return suffix[1:]
    if suffix.startswith(".py"):
        raise InputError(f"task {task!r} does not say what to take from the file: write FILE.py:NAME")
    nearest = difflib.get_close_matches(task, BUILT_IN, n=1)
    raise InputError(f"unknown task {task!r}: " + (f"did you mean {nearest[0]!r}?" if nearest else f"give {FORMS}"))
