"""Observation normalisation, as in ARS V2 (Mania, Guy and Recht 2018).

A tally has three sums for each norm: the count, the differences from the old mean, and their squares. They travel as
fixed-point integers, whose total does not depend on how they were grouped among workers. The short sums serve
observations of ordinary size. Long corrections follow them, for what is too large, too small or too far from the mean.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
import torch
from torch import nn

from es.core.errors import InputError, check_integer
from es.core.members import per_member

_SHORT_BYTES = 16
_SHORT_UNIT = 2**48  # the integer that stands for 1
_SHORT_LARGEST = 2.0**24  # a difference from the mean counts as at most this, so that 2^30 squares fit
_LONG_BYTES = 64
_ROOT_UNIT = 2**112
_LONG_UNIT = _ROOT_UNIT**2
_LONG_LARGEST = 2.0**128  # the range of float32
_TOLERANCE = 1e-4  # statistics are corrected if a normalised observation would be off by more
_COARSE_VARIANCE = 1e-8  # beside this, the rounding of the short sums is far within the tolerance
_ROUNDING = 1e-13  # what a simulator's arithmetic leaves in a coordinate that should be constant


class _Sums:
    """Of the differences from the mean that one norm has met in one call of the loss."""

    def __init__(self) -> None:
        self._pivot: torch.Tensor | None = None  # [size], near the differences: squares about it do not cancel
        self._totals: torch.Tensor | None = None

    def add(self, rows: torch.Tensor) -> None:
        finite = rows.isfinite().all(1, keepdim=True)
        count = finite.sum(0)
        rows = torch.where(finite, rows, 0.0).clamp_(-_LONG_LARGEST, _LONG_LARGEST)
        if self._pivot is None:
            self._pivot = rows.sum(0) / count.clamp(min=1)
        near = (rows - self._pivot).mul_(finite)
        rows.clamp_(-_SHORT_LARGEST, _SHORT_LARGEST)
        sums = torch.cat([count, rows.sum(0), rows.square().sum(0), near.sum(0), near.square_().sum(0)])
        self._totals = sums if self._totals is None else self._totals + sums

    def add_to(self, short: list[int], long: list[int], coarse: np.ndarray, noise: float) -> None:
        """Add to a norm's short sums and their corrections. `coarse` marks coordinates known to vary widely."""
        if self._totals is None or self._pivot is None:
            return
        size = len(coarse)
        totals = self._totals.detach().cpu().numpy()
        own = [round(value * _SHORT_UNIT) for value in totals[: 1 + 2 * size].tolist()]
        for place, number in enumerate(own):
            short[place] += number

        count = int(totals[0])
        _, squares, near_sums, near_squares = totals[1:].reshape(4, size)
        unclipped = squares < _SHORT_LARGEST**2
        still = squares <= count * noise**2
        pivots = self._pivot.tolist()
        for at in np.flatnonzero(~(still | (coarse & unclipped))).tolist():
            pivot = round(pivots[at] * _ROOT_UNIT)
            near = round(float(near_sums[at]) * _ROOT_UNIT)
            exact_sum = (count * pivot + near) * _ROOT_UNIT
            exact_squares = count * pivot**2 + 2 * pivot * near + round(float(near_squares[at]) * _LONG_UNIT)
            for place, exact in ((1 + at, exact_sum), (1 + size + at, exact_squares)):
                long[place] += exact - own[place] * (_LONG_UNIT // _SHORT_UNIT)


_pending: dict[int, _Sums] | None = None  # by id of the module: the sums of the call under way


class ObservationNorm(nn.Module):
    """Subtracts the mean of all observations so far, and divides by their standard deviation.

    In training mode it counts the inputs [..., size] that members see under a `Trainer`. The workers pool them after
    each generation, so all members of one use the same statistics. These are buffers, and are saved with the policy.

    Args:
        size: the numbers in one observation.
    """

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(check_integer("size", size, 1), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        if observations.shape[-1:] != self.mean.shape:
            raise InputError(f"ObservationNorm({len(self.mean)}) got observations of shape {list(observations.shape)}")
        if self._is_counting():
            self.observe(per_member(observations))
        scaled = (observations - self.mean) * self.gain()
        return scaled.to(observations.dtype if observations.is_floating_point() else torch.get_default_dtype())

    def gain(self) -> torch.Tensor:
        """One over the deviation. A coordinate that has never varied says nothing, and becomes 0."""
        return _gain(self.mean, self.variance)

    def _is_counting(self) -> bool:
        return _pending is not None and id(self) in _pending and self.training

    def observe(self, observations: torch.Tensor) -> None:
        """Count the finite rows of [..., size], which holds the observations of all members."""
        if _pending is not None and self._is_counting():
            differences = observations.to(self.mean.device) - self.mean.double()
            _pending[id(self)].add(differences.reshape(-1, len(self.mean)))


def _gain(mean: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    """A deviation under 1e-7 is taken for rounding, unless it is over a thousandth of the mean."""
    floor = (mean * 1e-3).square_().clamp_(max=1e-14)
    return torch.where(variance > floor, variance.rsqrt(), 0.0)


def _noise(mean: np.ndarray, variance: np.ndarray) -> float:
    """The deviation that rounding alone explains. It is smaller if all the coordinates are small."""
    largest = float(np.sqrt(mean * mean + variance).max())
    return _ROUNDING * min(1.0, largest)


def _statistics(norm: ObservationNorm) -> tuple[np.ndarray, np.ndarray]:
    return norm.mean.double().cpu().numpy(), norm.variance.double().cpu().numpy()


class Tally:
    """What one worker's members have observed in a generation."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self.norms = [part for part in parts if isinstance(part, ObservationNorm) and part.training]
        self._calls: list[dict[int, _Sums]] = []

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the observations of one chunk or member, unless it fails."""
        global _pending
        call = {id(norm): _Sums() for norm in self.norms}
        outer, _pending = _pending, call
        try:
            yield
        finally:
            _pending = outer
        self._calls.append(call)

    def to_bytes(self) -> bytes:
        """The short sums of all the norms, and then their corrections. The length is the same on all workers."""
        shorts: list[int] = []
        longs: list[int] = []
        for norm in self.norms:
            mean, variance = _statistics(norm)
            if not norm.count:  # nothing is known of the scale yet
                mean = variance = np.zeros_like(mean)
            coarse = variance > _COARSE_VARIANCE
            noise = _noise(mean, variance)
            short = [0] * (1 + 2 * len(mean))
            long = short.copy()
            for call in self._calls:
                call[id(norm)].add_to(short, long, coarse, noise)
            shorts += short
            longs += long
        return _packed(shorts, _SHORT_BYTES) + _packed(longs, _LONG_BYTES)

    def to_digits(self) -> np.ndarray | None:
        """The same as int64 with room for carries, so that a transport can add the workers' up. None if it is empty."""
        if not (data := self.to_bytes()):
            return None
        edge = len(data) * _SHORT_BYTES // (_SHORT_BYTES + _LONG_BYTES)
        return np.append(_digits(data[:edge], _SHORT_BYTES), _digits(data[edge:], _LONG_BYTES))

    @property
    def digit_bytes(self) -> int:
        return sum(2 * (_SHORT_BYTES + _LONG_BYTES) * (1 + 2 * len(norm.mean)) for norm in self.norms)

    def as_sums(self, digits: np.ndarray) -> np.ndarray:
        """What another's `to_digits()` means: the short sums, and then the corrected. NaN if none could give it."""
        short, long = _numbers_of(digits)
        shorts = np.array([number / _SHORT_UNIT for number in short])
        sums = np.append(shorts, shorts + [number / _LONG_UNIT for number in long])
        are_digits = digits.min() > -(2**32) and digits.max() < 2**32
        places = np.cumsum([0, *(1 + 2 * len(norm.mean) for norm in self.norms[:-1])])
        are_counts = all(short[at] >= 0 and short[at] % _SHORT_UNIT == long[at] == 0 for at in places)
        return sums if are_digits and are_counts else sums * np.nan

    def absorb(self, pooled: bytes) -> None:
        """Update the statistics from a `pool`, or from one worker's `to_bytes()`."""
        lengths = [1 + 2 * len(norm.mean) for norm in self.norms]
        shorts, longs = _unpacked(pooled, sum(lengths))
        start = 0
        for norm, length in zip(self.norms, lengths, strict=True):
            _update(norm, shorts[start : start + length], longs[start : start + length])
            start += length


def _update(norm: ObservationNorm, short: list[int], long: list[int]) -> None:
    totals = np.array([number / _SHORT_UNIT for number in short])
    (new,), sums, squares = np.split(totals, [1, 1 + len(norm.mean)])
    if not new:
        return
    old = int(norm.count)
    old_mean, old_variance = _statistics(norm)
    shift = sums / (old + new)
    variance = ((old * old_variance + squares) / (old + new) - shift * shift).clip(min=0)
    if any(long):
        true_shift, true_variance = _exact_update(old, old_variance, short, long)
        noise = _noise(old_mean + true_shift, true_variance)
        true_variance[true_variance <= noise**2] = 0
        wrong = _differ(old_mean + shift, variance, old_mean + true_shift, true_variance, noise)
        shift = np.where(wrong, true_shift, shift)
        variance = np.where(wrong, true_variance, variance)
    norm.variance.copy_(torch.from_numpy(variance))
    norm.mean.add_(torch.from_numpy(shift).to(norm.mean.device))
    norm.count.add_(int(new))


def _exact_update(old: int, variance: np.ndarray, short: list[int], long: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The shift of the mean and the new variance, from the corrected sums, with one rounding at the end."""
    new, *totals = (Fraction(a, _SHORT_UNIT) + Fraction(b, _LONG_UNIT) for a, b in zip(short, long, strict=True))
    size = len(variance)
    shifts = [total / (old + new) for total in totals[:size]]
    variances = [
        (old * Fraction(before) + squares) / (old + new) - shift * shift
        for before, squares, shift in zip(np.nan_to_num(variance).tolist(), totals[size:], shifts, strict=True)
    ]
    return np.array(shifts, np.float64), np.array(variances, np.float64)


def _differ(
    mean: np.ndarray, variance: np.ndarray, true_mean: np.ndarray, true_variance: np.ndarray, noise: float
) -> np.ndarray:
    """The coordinates in which a mean and a variance do not normalise as the true ones do."""
    gain = _gain(torch.from_numpy(mean), torch.from_numpy(variance)).numpy()
    true_gain = _gain(torch.from_numpy(true_mean), torch.from_numpy(true_variance)).numpy()
    same_gain = np.isclose(gain, true_gain, rtol=_TOLERANCE, atol=0)
    same_mean = np.isclose(mean, true_mean, rtol=_ROUNDING, atol=_TOLERANCE * np.sqrt(true_variance) + noise)
    differ: np.ndarray = ~(same_gain & same_mean)
    return differ


def pool(digits: np.ndarray) -> bytes:
    """From the sum of the workers' `to_digits()`. Corrections that are all 0 are left out."""
    short, long = _numbers_of(digits)
    pooled = _packed(short, _SHORT_BYTES)
    if any(long):
        pooled += _packed(long, _LONG_BYTES)
    return pooled


def _digits(data: bytes, width: int) -> np.ndarray:
    """Numbers of `width` bytes, in base 2^32. The top digit of each has its sign."""
    digits = np.frombuffer(data, "<u4").reshape(-1, width // 4).astype(np.int64)
    digits[:, -1] = digits[:, -1].astype(np.int32)
    return digits.reshape(-1)


def _numbers_of(digits: np.ndarray) -> tuple[list[int], list[int]]:
    """The short sums, and their corrections."""
    edge = len(digits) * _SHORT_BYTES // (_SHORT_BYTES + _LONG_BYTES)
    return _carried(digits[:edge], _SHORT_BYTES), _carried(digits[edge:], _LONG_BYTES)


def _carried(digits: np.ndarray, width: int) -> list[int]:
    numbers = digits.reshape(-1, width // 4).tolist()
    return [sum(digit << 32 * place for place, digit in enumerate(number)) for number in numbers]


def _packed(numbers: list[int], width: int) -> bytes:
    return b"".join(number.to_bytes(width, "little", signed=True) for number in numbers)


def _unpacked(data: bytes, count: int) -> tuple[list[int], list[int]]:
    """The `count` short sums, and their corrections if there are any."""
    edge = count * _SHORT_BYTES
    return _numbers(data[:edge], _SHORT_BYTES), _numbers(data[edge:], _LONG_BYTES)


def _numbers(data: bytes, width: int) -> list[int]:
    return [int.from_bytes(data[i : i + width], "little", signed=True) for i in range(0, len(data), width)]
