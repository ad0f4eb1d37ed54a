"""From a policy's outputs to the actions of any Gymnasium space of a fixed size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from es.errors import InputError

_UNBOUNDED = 1e18  # Environments often write the largest number of their type for no bound.
_ORDINARY = 3  # Bounds that are -b and b, where b is within this factor of 1, suit the default sigmas as they are.


class Decoder(NamedTuple):
    outputs: int
    decode: Callable[[np.ndarray], Any]  # from [actions, outputs] to a sequence of actions
    centres: np.ndarray  # [outputs]: where a policy should start
    units: np.ndarray  # [outputs]: a change that matters


def _unitless(outputs: int, decode: Callable[[np.ndarray], Any]) -> Decoder:
    return Decoder(outputs, decode, np.zeros(outputs), np.ones(outputs))


def _of_box(space: Any) -> Decoder:
    """Between two bounds, the middle and half of their distance. With one, the nearest to 0 and the bound's size."""
    low, high = (np.array(bound, np.float64).ravel() for bound in (space.low, space.high))
    has_low, has_high = low > -_UNBOUNDED, high < _UNBOUNDED
    nearest = np.zeros(len(low)).clip(low, high)
    low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
    centres = np.where(has_low & has_high, (low + high) / 2, nearest)
    units = np.where(has_low & has_high, (high - low) / 2, np.maximum(abs(low + high), 1))
    is_ordinary = (centres == 0) & (units >= 1 / _ORDINARY) & (units <= _ORDINARY)
    return Decoder(len(low), partial(_clipped, space), centres, np.where(is_ordinary, 1, units))


def decoder_of(space: Any) -> Decoder:
    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        return _of_box(space)
    if isinstance(space, spaces.Discrete):
        return _unitless(int(space.n), partial(_highest, space.start))
    if isinstance(space, spaces.MultiBinary):
        return _unitless(math.prod(space.shape), partial(_switches, space))
    if isinstance(space, spaces.MultiDiscrete):
        choices = zip(space.nvec.flat, space.start.flat, strict=True)
        parts = [_unitless(int(count), partial(_highest, start)) for count, start in choices]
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
    centres = np.array([centre for part in parts for centre in part.centres])
    units = np.array([unit for part in parts for unit in part.units])
    return Decoder(len(centres), partial(_in_turn, parts, join), centres, units)


def _in_turn(parts: Sequence[Decoder], join: Callable[[list[tuple[Any, ...]]], Any], outputs: np.ndarray) -> Any:
    ends = itertools.accumulate(part.outputs for part in parts)
    each = [part.decode(outputs[:, end - part.outputs : end]) for part, end in zip(parts, ends, strict=True)]
    return join(list(zip(*each, strict=True)))
