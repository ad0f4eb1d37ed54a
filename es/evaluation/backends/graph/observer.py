"""Which Python code a call of the loss runs, and so which names it may have read."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np

from es.members import member_numbers

_LIBRARIES = {"torch", "numpy", "transformers", "es", *sys.stdlib_module_names}
_OUTSIDE_WORLD = {"time", "datetime", "_io", "io", "_socket", "_sqlite3", "_random", "mmap"}
_HARMLESS = {"logging", "warnings", "importlib", "_frozen_importlib", "_frozen_importlib_external"}
_REFLECTION = {"getattr", "hasattr", "vars", "globals", "__dict__", "attrgetter", "asdict"}


def is_library(module: object) -> bool:
    """Whether a module of this name is taken to have no globals that a user changes between generations."""
    return str(module).partition(".")[0] in _LIBRARIES


class Observer:
    def __init__(self) -> None:
        self.objection: str | None = None
        self._code: dict[CodeType, dict[str, Any]] = {}  # with its globals

    @contextmanager
    def observing(self) -> Iterator[None]:
        generators = _generator_states()
        previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if hasattr(previous, "enable"):  # cProfile
                previous.enable()
            else:
                sys.setprofile(previous)
        if member_numbers.__code__ in self._code:
            self.objection = "it asks for the members' numbers"
        elif _generator_states() != generators:
            self.objection = "it draws from NumPy's or Python's generator"

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            self._code[frame.f_code] = frame.f_globals
        elif event == "c_call":
            owner = getattr(function, "__self__", None)
            home = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
            if home in _OUTSIDE_WORLD and _is_for_the_user(frame):
                self.objection = f"it calls {function.__qualname__}, whose answer may change"

    def user_globals(self) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
        """For each of the user's functions that ran, its globals and the names that it mentions."""
        return ((scope, code.co_names) for code, scope in self._code.items() if not is_library(scope.get("__name__")))

    def attribute_names(self) -> set[str] | None:
        """The attributes that may have been read from the user's objects, or None if that could be any."""
        names: set[str] = set()
        for code, scope in self._code.items():
            home = str(scope.get("__name__"))
            if not is_library(home) and not _REFLECTION.isdisjoint(code.co_names):
                return None
            if not is_library(home) or home.startswith(("es.strategies", "es.objectives")):
                names.update(code.co_names)
        return names | {"__call__"}


def _generator_states() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Whether the user's code is behind this call, by way of the standard library at most."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _HARMLESS:
            return False
        if package not in sys.stdlib_module_names:
            return package not in _LIBRARIES
        frame = frame.f_back
    return False
