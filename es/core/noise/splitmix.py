"""Noise for every coordinate of every member, made by the device that uses it: SplitMix64 (Steele et al. 2014).

Word j of a generation is a hash of `origin + (j + 1) * gamma`, and the origin is a word of Philox. Only integer
operations and a table are used, so the numbers are the same for any threads, instruction set and device.
Stored runs depend on this layout, which docs/formats.md describes.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch

from es.core.noise.philox import Key, Stream

_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)  # a shift, and then a factor
_LEVELS = 2**16
_THREAD_NUMBERS = 2**18  # made at once by each thread: their temporaries stay in the cache
_ACCELERATOR_NUMBERS = 2**24
_AHEAD_NUMBERS, _AHEAD_GENERATIONS = 2**15, 64
_ROW = 256  # Torch shares a gather among its threads by rows.


def integers(key: Key, directions: range, count: int, device: torch.device) -> torch.Tensor:
    """Uniform int32: [directions, count]."""
    first, skip = divmod(directions.start * count, 2)
    size = len(directions) * count
    return _words(key, first, _steps(size // 2 + 1, device)).view(torch.int32)[skip : skip + size].view(-1, count)


def numbers_at_once(like: torch.Tensor) -> int:
    """How many normal numbers keep this tensor's device busy."""
    return _THREAD_NUMBERS * torch.get_num_threads() if like.is_cpu else _ACCELERATOR_NUMBERS


def normals(seed: int, generation: int, directions: range, like: torch.Tensor) -> torch.Tensor:
    """Standard normal numbers, for reading only: [directions, len(like)], with the type and device of `like`."""
    count, dtype, device = like.numel(), like.dtype, like.device
    size = len(directions) * count
    room = 4 << (size // 4).bit_length()  # so that the numbers still serve if the population is resized a little
    if like.is_cpu and directions.start == 0 and (ahead := min(_AHEAD_NUMBERS // room, _AHEAD_GENERATIONS)) > 1:
        place = generation % ahead
        drawn = _normals_ahead(seed, generation - place, ahead, room, dtype)
        return torch.from_numpy(drawn[place, :size].reshape(-1, count))
    key = Key(seed, Stream.GAUSSIANS, generation)
    first, skip = divmod(directions.start * count, 4)
    z = like.new_empty(-(-(skip + size) // _ROW), _ROW)
    at_once = numbers_at_once(like)
    for number, part in enumerate(z.split(at_once // _ROW)):
        words = _words(key, first + number * at_once // 4, _kept_steps(part.numel() // 4, device))
        levels = words.view(torch.uint16).long().view_as(part)
        torch.gather(_quantiles(dtype, device).expand(len(part), -1), 1, levels, out=part)
    return z.view(-1)[skip : skip + size].view(-1, count)


@lru_cache(maxsize=4)
def _normals_ahead(seed: int, first: int, generations: int, size: int, dtype: torch.dtype) -> np.ndarray:
    """[generations, size], from the generation `first` on. In a small search, calls cost more than numbers."""
    origins = torch.from_numpy(Key(seed, Stream.GAUSSIANS).words(first, generations).view(np.int64))
    levels = _hashed(origins[:, None] + _steps(size // 4, origins.device)).view(torch.uint16).long()
    return _quantiles(dtype, origins.device).expand(generations, -1).gather(1, levels).numpy()


def _words(key: Key, first: int, steps: torch.Tensor) -> torch.Tensor:
    """A word of the key's generation for each of the `_steps`, from word `first` on, as int64."""
    origin = int(Key(key.seed, key.stream).words(key.generation, 1)[0])
    return _hashed(steps + _signed(origin + first * _GAMMA))


def _steps(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(1, count + 1, device=device).mul_(_signed(_GAMMA))


_kept_steps = lru_cache(maxsize=4)(_steps)


def _hashed(words: torch.Tensor) -> torch.Tensor:
    """In place. Torch cannot shift unsigned words, so a mask takes off the copies of the sign."""
    spare = torch.empty_like(words)
    for shift, factor in _ROUNDS:
        words ^= torch.bitwise_right_shift(words, shift, out=spare).bitwise_and_(2 ** (64 - shift) - 1)
        if factor is not None:
            words *= _signed(factor)
    return words


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


@lru_cache(maxsize=8)
def _quantiles(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The medians of equally likely slices of the normal distribution, scaled to a variance of 1.

    They are rounded to float32, which hides the last bits in which two libraries' `erfinv` may differ.
    """
    middles = torch.arange(1 - _LEVELS, _LEVELS, 2, dtype=torch.float64, device=device).div_(_LEVELS).erfinv_()
    return (middles / middles.square().mean().sqrt()).float().to(dtype)
