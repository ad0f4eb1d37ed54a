"""Seeding the global generators for a stretch of user code, without the caller noticing."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from es.core.noise.philox import Key


@contextmanager
def seeded(key: Key, device: torch.device | None = None) -> Iterator[Callable[[], None]]:
    """Seed the generators of torch, NumPy and Python from `key`, and put their states back afterwards.

    Yields a function that rewinds them to that seed.
    """
    seed = int(key.words(0, 1)[0])
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])

    def rewind() -> None:
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed >> 32)
        random.seed(seed)

    torch_states = [generator.get_state() for generator in generators]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        rewind()
        yield rewind
    finally:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
