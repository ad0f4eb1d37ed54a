"""Tensors of which a worker may hold only a part."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. That class takes long to import."""
    return hasattr(tensor, "placements")


def local(tensor: Tensor) -> Tensor:
    """This worker's part of a tensor that may be a DTensor."""
    detached: Any = tensor.detach()
    return detached.to_local() if is_sharded(detached) else detached


def laid_out_like(part: Tensor, like: Any) -> Any:
    """A DTensor whose local part is `part` itself. On the mesh of `like`, a part on the host would be copied."""
    mesh = DeviceMesh.from_group(like.device_mesh.get_group(), part.device.type)
    return like.from_local(part, mesh, like.placements, shape=like.shape, stride=like.stride())
