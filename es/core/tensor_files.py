"""Safetensors files, written straight from a model's memory."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import safetensors.torch
import torch

from es.core.errors import InputError, first_line


def check_storable(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized or not _can_hold(tensor.dtype):
        raise InputError(
            f"{name} is {tensor.dtype if tensor.layout == torch.strided else tensor.layout}, which a safetensors file "
            "cannot hold: make it a dense tensor of a usual type, or a buffer with persistent=False"
        )


@cache
def _can_hold(dtype: torch.dtype) -> bool:
    try:
        safetensors.torch.load(safetensors.torch.save({"trial": torch.empty(2, dtype=dtype, device="cpu")}))
    except (KeyError, safetensors.SafetensorError):
        return False
    return True


def storable(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """On the host, contiguous and unshared. Only those that are not yet so are copied."""
    seen: set[int] = set()
    stored = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = tensor.untyped_storage()
        stored[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    return stored


def save(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library would leave it readable by its owner alone
    try:
        safetensors.torch.save_file(storable(tensors), path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, first_line(error), str(path)) from None
    path.chmod(mode)


def load(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {first_line(error)}") from None
