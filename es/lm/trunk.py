"""What the frozen start of a model makes of each item: computed once for all members, and kept while there is room.

The last bits of a product depend on the shape of its batch. So a kept item is always computed beside the same others,
and the room is given out beforehand. A resumed run then has the bits of one that never stopped.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from es.core import stages
from es.lm.models import OneDnnProducts
from es.lm.runners import Features, Item, Passes

_GROUP_TOKENS = 8192  # of neighbours in the order of use, which are computed when the first of them is needed
_CPU_PASS_TOKENS = 1024  # Larger activations get fresh pages of memory, which take longer than their arithmetic.


def _runs(items: Iterable[Item], tokens: int) -> Iterator[list[Item]]:
    """Consecutive items, with at most so many tokens unless one alone has more."""
    run: list[Item] = []
    used = 0
    for item in items:
        if run and used + item.length > tokens:
            yield run
            run, used = [], 0
        run.append(item)
        used += item.length
    if run:
        yield run


class Trunk:
    def __init__(self, passes: Passes, token_bytes: int) -> None:
        """`token_bytes` is the size of one token's features."""
        self._passes = passes
        self._token_bytes = token_bytes
        self._groups: dict[Item, list[Item]] = {}
        self._kept: dict[Item, Features] = {}

    def allot(self, model: Any, sets: Iterable[Iterable[Item]], budget: float) -> None:
        """Give `budget` bytes to the first items. Each set is in the order of its first use."""
        for items in sets:
            new = dict.fromkeys(item for item in items if item not in self._groups)
            for group in _runs((item for item in new if self._passes.can_cut(model, item)), _GROUP_TOKENS):
                budget -= self._token_bytes * sum(map(self._passes.feature_count, group))
                if budget < 0:
                    return
                self._groups |= dict.fromkeys(group, group)

    @torch.no_grad()
    def features(self, model: Any, items: Sequence[Item]) -> Features | None:
        """Stacked. None if some of the items must go through the whole model."""
        if not all(self._passes.can_cut(model, item) for item in items):
            return None
        due = [self._groups[item] for item in items if item in self._groups and item not in self._kept]
        for group in stages.counted("reading prompts", list({group[0]: group for group in due}.values())):
            with torch.autocast(model.device.type, enabled=False):  # Training and validation share what is kept.
                self._kept |= self._computed(model, group)
        others = self._computed(model, [item for item in items if item not in self._kept])
        return self._passes.stacked([self._kept.get(item) or others[item] for item in items])

    def _computed(self, model: Any, items: Sequence[Item]) -> dict[Item, Features]:
        found: dict[Item, Features] = {}
        tokens = _CPU_PASS_TOKENS if model.device.type == "cpu" else _GROUP_TOKENS
        for alike in _runs(sorted(dict.fromkeys(items), key=lambda item: item.length), tokens):
            with OneDnnProducts():
                found.update(zip(alike, self._passes.below(model, alike), strict=True))
        return found
