"""An action or an observation as people write it, brought into the types of its Gymnasium space."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from es.core.errors import InputError

_MISFITS = (KeyError, IndexError, TypeError, ValueError)  # what `_conformed` raises for a value that does not fit


def as_action(space: Any, value: Any) -> Any:
    """For what a fallback gives."""
    with suppress(*_MISFITS):
        action = _conformed(space, value)
        if space.contains(action):
            return action
    raise InputError(f"the fallback gave {value!r:.200}, which is not in the action space {space}")


def check_observation(space: Any, value: Any) -> None:
    """A real number may be NaN, or beyond its bounds, as a sensor's can be."""
    try:
        _conformed(space, value)
    except _MISFITS:
        raise InputError(f"{value!r:.200} does not fit the observation space {space}") from None


def _conformed(space: Any, value: Any) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {name: _conformed(part, value[name]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_conformed(part, item) for part, item in zip(space, value, strict=True))
    if isinstance(space, spaces.Box):
        return _array(space, value)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        choices = _array(space, value)[()]
        if not space.contains(choices):
            raise ValueError("no such choice")
        return choices
    return value


def _array(space: Any, value: Any) -> np.ndarray:
    given = np.asarray(value, np.float64)
    if given.squeeze().shape != tuple(length for length in space.shape if length != 1):
        raise ValueError("another shape")
    with np.errstate(invalid="ignore"):
        cast = given.astype(space.dtype)
    if cast.dtype.kind != "f" and (cast != given).any():
        raise ValueError("not whole numbers of this type")
    return cast.reshape(space.shape)
