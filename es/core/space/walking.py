"""A module's parts, many times as quickly as torch lists them. A generation asks for them again and again."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch import nn

_CHILDREN = operator.attrgetter("_modules")
_VALUES = operator.methodcaller("values")


class Parts:
    """Remembers the list, and makes it again when any part's children have changed."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._walk()

    def _walk(self) -> None:
        self._parts = [] if self._module is None else list(self._module.modules())
        self._children = self._all_children()

    def _all_children(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(_VALUES, filter(None, map(_CHILDREN, self._parts)))))

    def __call__(self) -> list[nn.Module]:
        """As `modules()` gives them. The list must not be changed."""
        children = self._all_children()
        if len(children) != len(self._children) or not all(map(operator.is_, children, self._children)):
            self._walk()
        return self._parts
