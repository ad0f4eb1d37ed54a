"""Random signs: drawn as packed bits on the host, unpacked on the device.

A direction takes a whole number of words, read as little-endian bytes. Bit k of byte j is sign 8j + k,
and a set bit is +1.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch

from es.core.noise.philox import Key


def packed_size(count: int) -> int:
    """Bytes that hold `count` signs."""
    return -(-count // 8)


def draw(key: Key, directions: range, size: int) -> np.ndarray:
    """`size` random bytes for each of some consecutive directions: uint8 [directions, size]."""
    words = -(-size // 8)
    raw = key.words(directions.start * words, len(directions) * words)
    return raw.astype("<u8", copy=False).view(np.uint8).reshape(len(directions), 8 * words)[:, :size]


_SIGNS = 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") - 1.0  # of each byte
_SIGN_WORDS = _SIGNS.astype(np.int8).view(np.int64).ravel()


@lru_cache(maxsize=16)
def _host_table(dtype: torch.dtype, scale: float) -> np.ndarray:
    return (_SIGNS * scale).astype(np.float64 if dtype == torch.float64 else np.float32)


@lru_cache(maxsize=16)
def _device_table(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    bits = torch.arange(256, device=device).unsqueeze(1) >> torch.arange(8, device=device)
    return (2 * (bits & 1) - 1).to(dtype)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a host array to a device without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def unpack(
    packed: np.ndarray, count: int, dtype: torch.dtype, device: torch.device, scale: float = 1.0
) -> torch.Tensor:
    """Turn bytes [..., packed_size(count)] into `scale` times their signs [..., count], in float32 or float64."""
    if device.type == "cpu":
        # NumPy's gather is three times as fast as torch's. Torch allocates, because a matrix product's
        # bits can depend on the alignment of its operands and only torch's is always the same.
        signs = torch.empty((*packed.shape[:-1], 8 * packed.shape[-1]), dtype=dtype, device=device)
        _host_table(dtype, scale).take(packed, axis=0, out=signs.numpy().reshape(*packed.shape, 8), mode="wrap")
        return signs[..., :count] if count % 8 else signs
    signs = unpack_tensor(upload(packed, device), count, dtype)
    return signs if scale == 1 else signs.mul_(scale)


def unpack_tensor(packed: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """The same for bytes that are already on their device, with a scale of 1."""
    signs = torch.embedding(_device_table(dtype, packed.device), packed.int()).flatten(-2)
    return signs[..., :count] if count % 8 else signs


def unpack_to_bytes(packed: torch.Tensor | np.ndarray) -> torch.Tensor:
    """From uint8 [..., n] to int8 signs [..., 8 n]. A byte's eight signs are looked up as one word."""
    if isinstance(packed, np.ndarray) or packed.is_cpu:
        return torch.from_numpy(_SIGN_WORDS.take(np.asarray(packed), mode="clip")).view(torch.int8)
    words = _device_table(torch.int8, packed.device).view(torch.int64)
    return torch.embedding(words, packed.int()).view(torch.int8).flatten(-2)
