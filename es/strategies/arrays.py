"""Small arithmetic without torch's overhead: an operation on ten numbers takes NumPy a fifth of the time."""

from __future__ import annotations

from typing import Any

import torch


def lean(values: torch.Tensor) -> Any:
    """A NumPy view of a tensor on the host. A tensor on any other device stays as it is."""
    return values.numpy() if values.is_cpu else values


def tensor(values: Any) -> torch.Tensor:
    """The inverse of `lean`."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
