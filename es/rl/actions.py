"""From a policy's outputs to the actions of any Gymnasium space of a fixed size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from es.core.errors import InputError

_UNBOUNDED = 1e18  # Environments often write the largest number of their type for no bound.
_ORDINARY = 3  # Bounds that are -b and b, where b is within this factor of 1, suit the default sigmas as they are.


class Decoder(NamedTuple):
    bounds: np.ndarray  # [outputs, 2]: what each is clipped to
    decode: Callable[[np.ndarray], Any]  # from [actions, outputs] to a sequence of actions


def scale_of(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each output, where a policy should start and the size of a change that matters.

    Between two bounds, their middle and half of their distance. With one, the value nearest to 0 and the bound's size.
    """
    is_finite = abs(bounds) < _UNBOUNDED
    low, high = np.where(is_finite, bounds, 0).T
    centres = np.where(is_finite.all(1), (low + high) / 2, np.clip(0, *bounds.T))
    units = np.where(is_finite.all(1), (high - low) / 2, np.maximum(abs(low + high), 1))
    is_ordinary = (centres == 0) & (units >= 1 / _ORDINARY) & (units <= _ORDINARY)
    return centres, np.where(is_ordinary, 1, units)


class Span:
    """The range of a first generation's outputs. If that is far short of the bounds, all members act alike."""

    def __init__(self, bounds: np.ndarray) -> None:
        self._nearest = np.clip(0, *bounds.T)  # to 0, of the allowed values
        self._low, self._high = np.full(bounds.T.shape, np.nan)

    def add(self, outputs: np.ndarray) -> None:
        self._low = np.fmin(self._low, np.fmin.reduce(outputs))
        self._high = np.fmax(self._high, np.fmax.reduce(outputs))

    def check(self) -> None:
        """A trained policy may hold one action at a bound. So if others can still learn, one must be nearer to 0."""
        bounds = abs(self._nearest)
        gaps = np.where(self._nearest > 0, self._nearest - self._high, self._low - self._nearest)
        is_stuck = (bounds > 0) & (gaps > bounds / 10) & (gaps > (self._high - self._low) / 2)
        if not is_stuck.all():
            is_stuck &= gaps > np.maximum(bounds / 2, 1)
        if is_stuck.any():
            at = int(is_stuck.argmax())
            raise InputError(
                f"the policy cannot learn: its output {at} was from {self._low[at]:.3g} to {self._high[at]:.3g} in the "
                f"first generation, so every member's action was clipped to {self._nearest[at]:g}. Outputs are in the "
                "environment's units: end the policy with `middle + half_width * x` for the action's bounds, or use a "
                "built-in policy, which does that"
            )


def _unbounded(outputs: int) -> np.ndarray:
    return np.tile([-math.inf, math.inf], (outputs, 1))


def decoder_of(space: Any) -> Decoder:
    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        return Decoder(np.column_stack([space.low.ravel(), space.high.ravel()]).astype(float), partial(_clipped, space))
    if isinstance(space, spaces.Discrete):
        return Decoder(_unbounded(int(space.n)), partial(_highest, space.start))
    if isinstance(space, spaces.MultiBinary):
        return Decoder(_unbounded(math.prod(space.shape)), partial(_switches, space))
    if isinstance(space, spaces.MultiDiscrete):
        choices = zip(space.nvec.flat, space.start.flat, strict=True)
        parts = [Decoder(_unbounded(int(count)), partial(_highest, start)) for count, start in choices]
        return _joined(parts, partial(_shaped, space))
    if isinstance(space, spaces.Tuple):
        return _joined(list(map(decoder_of, space.spaces)), list)
    if isinstance(space, spaces.Dict):
        return _joined(list(map(decoder_of, space.spaces.values())), partial(_named, list(space.spaces)))
    raise InputError(f"actions of the space {space} have no fixed size: add an action wrapper")


def _highest(start: int, outputs: np.ndarray) -> list[int]:
    return (outputs.argmax(1) + start).tolist()


def _switches(space: Any, outputs: np.ndarray) -> np.ndarray:
    return _shaped(space, outputs > 0)


def _named(names: list[str], rows: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(names, row, strict=True)) for row in rows]


def _shaped(space: Any, values: Any) -> np.ndarray:
    return np.array(values, space.dtype).reshape(-1, *space.shape)


def _clipped(space: Any, outputs: np.ndarray) -> np.ndarray:
    clipped = np.minimum(np.maximum(outputs.reshape(-1, *space.shape), space.low), space.high)
    return (clipped if space.dtype.kind == "f" else clipped.round()).astype(space.dtype, copy=False)


def _joined(parts: Sequence[Decoder], join: Callable[[list[tuple[Any, ...]]], Any]) -> Decoder:
    """`join` gets each action as a tuple of its parts."""
    return Decoder(np.concatenate([_unbounded(0), *(part.bounds for part in parts)]), partial(_in_turn, parts, join))


def _in_turn(parts: Sequence[Decoder], join: Callable[[list[tuple[Any, ...]]], Any], outputs: np.ndarray) -> Any:
    ends = itertools.accumulate(len(part.bounds) for part in parts)
    each = [part.decode(outputs[:, end - len(part.bounds) : end]) for part, end in zip(parts, ends, strict=True)]
    return join(list(zip(*each, strict=True)))
