"""Observation normalisation, as in ARS V2 (Mania, Guy and Recht 2018).

A tally has three sums for each norm: the count, the differences from the old mean, and their squares. They are
fixed-point integers of 512 bits, whose total does not depend on how they were grouped among workers. The journal holds
them rounded to 128 bits. Corrections follow those *short* sums only if the statistics would be wrong without them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from es.core.errors import InputError, check_integer
from es.core.members import per_member

_BYTES, _SHORT_BYTES = 64, 16
_ROOT_UNIT = 2**112
_UNIT, _SHORT_UNIT = _ROOT_UNIT**2, 2**48  # the integers that stand for 1
_PLACES = np.arange(0, 8 * _BYTES, 32).astype(object)  # of the digits in which a sum travels
_LARGEST = 2.0**128  # the range of float32
_SHORT_LARGEST = 2**24  # Short sums are clipped at this mean difference, so that 2^30 squares fit.
_TOLERANCE = 1e-4  # statistics are corrected if a normalised observation would be off by more
_ROUNDING = 1e-13  # what a simulator's arithmetic leaves in a coordinate that should be constant
_to_integers = np.frompyfunc(round, 1, 1)  # Python's, which have any size. All arrays of sums hold those.


class _Sums:
    """Of the differences from the mean that one norm has met in one call of the loss."""

    def __init__(self) -> None:
        self._pivot: torch.Tensor | None = None  # [size], near the differences: squares about it do not cancel
        self._totals: torch.Tensor | None = None

    def add(self, rows: torch.Tensor) -> None:
        finite = rows.isfinite().all(1, keepdim=True)
        if _running is not None:
            finite &= _running.unsqueeze(1).expand(-1, len(rows) // len(_running)).reshape(-1, 1)
        count = finite.sum(0)
        rows = torch.where(finite, rows, 0.0).clamp_(-_LARGEST, _LARGEST)
        if self._pivot is None:
            self._pivot = rows.sum(0) / count.clamp(min=1)
        near = (rows - self._pivot).mul_(finite)
        sums = torch.cat([count, near.sum(0), near.square_().sum(0)])
        self._totals = sums if self._totals is None else self._totals.add_(sums)

    def exact(self) -> np.ndarray | int:
        """[1 + 2 size], in fixed point. Just 0 if nothing was added."""
        if self._totals is None or self._pivot is None:
            return 0
        totals = self._totals.detach().cpu().numpy()
        count, (near, squares) = int(totals[0]), totals[1:].reshape(2, -1)
        pivot, near = _to_integers(np.stack([self._pivot.detach().cpu().numpy(), near]) * float(_ROOT_UNIT))
        squares = count * pivot**2 + 2 * pivot * near + _to_integers(squares * float(_UNIT))
        return np.concatenate([[count * _UNIT], (count * pivot + near) * _ROOT_UNIT, squares])


_pending: dict[int, _Sums] | None = None  # by id of the module: the sums of the call under way
_running: torch.Tensor | None = None


@contextmanager
def counting_only(running: torch.Tensor) -> Iterator[None]:
    """Within it norms count only those episodes for which `running` [members * episodes] is true."""
    global _running
    outer, _running = _running, running
    try:
        yield
    finally:
        _running = outer


def is_counting() -> bool:
    """Whether the call of the loss that is under way is the one that scores its members, and no trial or check."""
    return _pending is not None


def running_sums() -> list[torch.Tensor]:
    """All that norms read and write as they go on counting in this call of the loss."""
    return [part for sums in (_pending or {}).values() for part in (sums._pivot, sums._totals) if part is not None]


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


class Tally:
    """What one worker's members have observed in a generation."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self.norms = [part for part in parts if isinstance(part, ObservationNorm) and part.training]
        self._edges = [0, *accumulate(1 + 2 * len(norm.mean) for norm in self.norms)]  # of each one's sums
        self.digit_bytes = 8 * len(_PLACES) * self._edges[-1]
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

    def _by_norm(self, sums: np.ndarray) -> list[np.ndarray]:
        return [sums[start:stop] for start, stop in pairwise(self._edges)]

    def to_digits(self) -> np.ndarray | None:
        """The sums in base 2^32, as int64, so that a transport can add the workers' up. None if there are no norms."""
        if not self.norms:
            return None
        sums = np.zeros(self._edges[-1], object)
        for norm, own in zip(self.norms, self._by_norm(sums), strict=True):
            own += sum(call[id(norm)].exact() for call in self._calls)
        digits = sums[:, None] >> _PLACES
        digits[:, :-1] %= 2**32  # The top digit keeps the sign.
        return digits.astype(np.int64).reshape(-1)

    def as_sums(self, digits: np.ndarray) -> np.ndarray:
        """What another's `to_digits()` means, as real numbers. NaN if no observations could give it."""
        sums = _from_digits(digits)
        are_digits = digits.min() > -(2**32) and digits.max() < 2**32
        are_counts = all(count >= 0 and count % _UNIT == 0 for count in sums[self._edges[:-1]])
        return np.array(sums / _UNIT, np.float64) * (1 if are_digits and are_counts else np.nan)

    def pool(self, digits: np.ndarray) -> bytes:
        """From the sum of the workers' `to_digits()` to what the journal holds, and `absorb` takes."""
        sums, ratio = _from_digits(digits), _UNIT // _SHORT_UNIT
        short = (sums + ratio // 2) // ratio
        for own in self._by_norm(short):
            limits = own[0] * np.array([[_SHORT_LARGEST], [_SHORT_LARGEST**2]], object)
            own[1:] = own[1:].reshape(2, -1).clip(-limits, limits).reshape(-1)
        corrections = sums - short * ratio
        needs_them = any(update.is_corrected for update in self._updates(short, corrections))
        return _packed(short, _SHORT_BYTES) + (_packed(corrections, _BYTES) if needs_them else b"")

    def to_bytes(self) -> bytes:
        """The `pool` of this worker alone."""
        return b"" if (digits := self.to_digits()) is None else self.pool(digits)

    def absorb(self, pooled: bytes) -> None:
        """Update the norms' statistics."""
        edge = self._edges[-1] * _SHORT_BYTES
        updates = self._updates(_unpacked(pooled[:edge], _SHORT_BYTES), _unpacked(pooled[edge:], _BYTES))
        for norm, count, shift, variance, _ in updates:
            norm.variance.copy_(torch.from_numpy(variance))
            norm.mean.add_(torch.from_numpy(shift).to(norm.mean.device))
            norm.count.add_(count)

    def _updates(self, short: np.ndarray, corrections: np.ndarray) -> list[_Update]:
        parts = zip(self.norms, self._by_norm(short), self._by_norm(corrections), strict=True)
        return [_update(norm, own, more) for norm, own, more in parts if own[0]]


class _Update(NamedTuple):
    norm: ObservationNorm
    observations: int
    shift: np.ndarray  # of the mean
    variance: np.ndarray
    is_corrected: bool


def _update(norm: ObservationNorm, short: np.ndarray, corrections: np.ndarray) -> _Update:
    """A coordinate gets the statistics of the short sums, unless the corrections show that those would be wrong."""
    old, new = int(norm.count), short[0] // _SHORT_UNIT
    old_mean, old_variance = norm.mean.double().cpu().numpy(), norm.variance.double().cpu().numpy()
    sums, squares = (short[1:] / _SHORT_UNIT).astype(np.float64).reshape(2, -1)
    shift = sums / (old + new)
    variance = ((old * old_variance + squares) / (old + new) - shift * shift).clip(min=0)
    if not any(corrections):
        return _Update(norm, new, shift, variance, False)

    # The same in integers, with one rounding at the end.
    sums, squares = (short * (_UNIT // _SHORT_UNIT) + corrections)[1:].reshape(2, -1)
    over, under = np.frompyfunc(float.as_integer_ratio, 1, 2)(np.nan_to_num(old_variance))
    total = (old + new) * _UNIT
    spread = (old * over * _UNIT + squares * under) * total - sums**2 * under
    true_shift, true_variance = np.array([sums / total, spread / (total**2 * under)], np.float64)

    true_mean = old_mean + true_shift
    # This is the deviation that rounding alone explains. It is smaller if all the coordinates are small.
    noise = _ROUNDING * min(1.0, float(np.sqrt(true_mean * true_mean + true_variance).max()))
    true_variance[true_variance <= noise**2] = 0
    wrong = _differ(old_mean + shift, variance, true_mean, true_variance, noise)
    return _Update(norm, new, np.where(wrong, true_shift, shift), np.where(wrong, true_variance, variance), any(wrong))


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


def _from_digits(digits: np.ndarray) -> np.ndarray:
    return np.asarray((digits.reshape(-1, len(_PLACES)).astype(object) << _PLACES).sum(1))


def _packed(numbers: np.ndarray, width: int) -> bytes:
    return b"".join(number.to_bytes(width, "little", signed=True) for number in numbers)


def _unpacked(data: bytes, width: int) -> np.ndarray:
    numbers = [int.from_bytes(data[i : i + width], "little", signed=True) for i in range(0, len(data), width)]
    return np.array(numbers, object)
