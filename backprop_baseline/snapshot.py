"""What a forward pass may change besides gradients: buffers, attributes and random generators."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from es.core.batches import fingerprint


class _Bindings:
    """Which object each name of some modules stands for."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        tables: list[dict[str, Any]] = [table for part in parts for table in (vars(part), part._buffers)]
        self._tables = [(table, table.copy()) for table in tables]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.clear()
            table.update(saved)


class Snapshot:
    """The buffers and attributes of some modules, as they are now."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        self._parts = parts
        self._bindings = _Bindings(parts)
        self._buffers = [
            (part, name, buffer, buffer.detach().clone())
            for part in parts
            for name, buffer in part._buffers.items()
            if buffer is not None and not buffer.is_meta
        ]

    def restore(self) -> None:
        self._bindings.restore()
        for _, _, buffer, value in self._buffers:
            if _differ(buffer, value):
                buffer.data = value.clone()

    def changed_buffers(self) -> dict[str, list[int]]:
        """Their present checksums, by class and name. Only of those that a state dict holds: the others are caches."""
        changed: dict[str, list[int]] = {}
        for part, name, _, value in self._buffers:
            now = part._buffers.get(name)
            if name not in part._non_persistent_buffers_set and _differ(now, value):
                changed.setdefault(f"{type(part).__name__}.{name}", []).append(fingerprint(now))
        return changed

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Within it the modules are as they were, and what is done to them then is forgotten."""
        present = _Bindings(self._parts)
        self._bindings.restore()
        copies = {id(buffer): value.clone() for _, _, buffer, value in self._buffers}
        for part, name, buffer, _ in self._buffers:
            part._buffers[name] = copies[id(buffer)]
        try:
            yield
        finally:
            present.restore()


def _differ(now: Tensor | None, before: Tensor) -> bool:
    return now is None or fingerprint(now) != fingerprint(before)


class Generators:
    """The global random generators of Python, NumPy and torch, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._host = torch.get_rng_state()
        self._gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._host)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu, self._device)

    def have_moved(self) -> bool:
        return Generators(self._device)._mark() != self._mark()

    def _mark(self) -> int:
        return fingerprint((self._python, self._numpy, self._host, self._gpu))

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Within it the same numbers are drawn again."""
        present = Generators(self._device)
        self.restore()
        try:
            yield
        finally:
            present.restore()
