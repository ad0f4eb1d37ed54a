"""Holding what a volunteer says against what the host has found itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from es.core.protocols import Proof, Share, Work
from es.distributed.swarm.messages import Found, Result

_DRIFT = 1e-5  # of the largest sampled weight
_ODD = 1000.0  # times the largest of the host's own numbers
_TALLY_ROUNDING = 1e-3  # of its largest sum
AsSums = Callable[[np.ndarray], np.ndarray]


class Returns(Struct):
    """Of some jobs of one generation."""

    jobs: list[int]
    numbers: list[float]  # end to end
    sums: list[float]  # of what they observed

    @classmethod
    def of(cls, shares: Mapping[int, Share], as_sums: AsSums) -> Returns:
        numbers = np.concatenate([share.numbers for share in shares.values()])
        sums = [as_sums(share.observed) for share in shares.values() if share.observed is not None]
        return cls(list(shares), numbers.tolist(), np.sum(sums, 0).tolist() if sums else [])

    def as_share(self) -> Share:
        return Share(np.array(self.numbers), np.array(self.sums) if self.sums else None)


class Claim(Struct):
    """What was used unchecked of one volunteer in one generation, and what it takes to check that later."""

    name: str
    returns: Returns
    hosts: Returns  # of one job. If that does not repeat, a difference proves nothing.
    rounding: float
    controls: dict[str, float]
    plan: tuple[Any, ...]
    graphs: list[str]


def holds(returns: Returns, work: Work, rounding: float) -> bool:
    """Whether the host finds the same, when it does those jobs now."""
    if max(returns.jobs) >= len(work.costs):
        return False
    own = Returns.of({job: work.run(range(job, job + 1)) for job in returns.jobs}, work.as_sums)
    return len(own.numbers) == len(returns.numbers) and agree(returns.as_share(), own.as_share(), rounding, np.asarray)


def proves(result: Result, proof: Proof, machine: str) -> bool:
    """Whether it has the host's weights. On another kind of machine, most strategies' updates round otherwise."""
    if result.checksum == proof.checksum:
        return True
    if machine == proof.machine or len(result.sample) != len(proof.sample):
        return False
    return bool(np.allclose(result.sample, proof.sample, 0, _DRIFT * np.abs(proof.sample).max()))


def as_share(found: Found, count: int, like: Share) -> Share | None:
    """None if it is not of the size of a job with `count` numbers."""
    observed_bytes = 0 if like.observed is None else like.observed.nbytes
    if (len(found.numbers), len(found.observed)) != (count * like.numbers.itemsize, observed_bytes):
        return None
    numbers = np.frombuffer(found.numbers, like.numbers.dtype.newbyteorder("<")).astype(like.numbers.dtype)
    return Share(numbers, None if like.observed is None else np.frombuffer(found.observed, "<i8"))


@np.errstate(all="ignore")
def agree(claimed: Share, own: Share, rounding: float, as_sums: AsSums) -> bool:
    sizes = np.abs(own.numbers[np.isfinite(own.numbers)])
    tolerance = rounding * np.quantile(sizes, 0.25) if len(sizes) else 0
    if not np.allclose(claimed.numbers, own.numbers, 0, tolerance, equal_nan=True):
        return False
    if claimed.observed is None or own.observed is None:
        return True
    sums = as_sums(own.observed)
    return bool(np.allclose(as_sums(claimed.observed), sums, 0, _TALLY_ROUNDING * np.abs(sums).max()))


class Usual:
    """The size of the host's own numbers. One that is far larger, or not finite, could wreck a run by itself."""

    def __init__(self, own: Iterable[Share], as_sums: AsSums) -> None:
        self._as_sums = as_sums
        sizes = np.array([self._sizes(share) for share in own])
        self._limits = _ODD * np.nan_to_num(sizes, nan=0, posinf=0).max(0).clip(min=1)

    def _sizes(self, share: Share) -> tuple[float, float]:
        sums = 0 if share.observed is None else self._as_sums(share.observed)
        return float(np.abs(share.numbers).max()), float(np.abs(sums).max())

    @np.errstate(all="ignore")
    def holds(self, claimed: Share) -> bool:
        return bool((self._sizes(claimed) <= self._limits).all())
