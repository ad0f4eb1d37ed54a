"""Hard limits: the cost of an episode, and the user's own controller, which takes over from the policy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from es.core.errors import InputError
from es.rl.conforming import as_action

_BREACH = 1e20  # more than any return, and far within the range of float32
_LEAST_LIMIT = 1e-30  # An excess is measured in limits, which may be 0.


def ranked(returns: np.ndarray, costs: np.ndarray, limit: float) -> np.ndarray:
    """Any episode within the limit beats any that is over it, and of those the less costly is better (Deb 2000)."""
    excess = np.maximum(costs - limit, 0) / max(limit, _LEAST_LIMIT)
    return np.where((excess == 0) | np.isnan(returns), returns, -_BREACH * (1 + np.log1p(excess)))


class Guard:
    """For one episode. `fallback` is a function from an observation to an action, or a class whose instances are.

    If it has `allows(observation, action)`, that may refuse the policy's action.
    """

    def __init__(self, fallback: Callable[..., Any], space: Any) -> None:
        self._controller: Any = fallback() if inspect.isclass(fallback) else fallback
        if not callable(self._controller):
            raise InputError(f"a fallback must be a function of an observation, not {type(self._controller).__name__}")
        self._allows = getattr(self._controller, "allows", None)
        self._space = space
        self.steps = 0
        self.takeovers = 0

    def __call__(self, observation: Any, action: Any) -> Any:
        """`action` is None where the policy has given no valid one."""
        self.steps += 1
        if action is not None and (self._allows is None or self._allows(observation, action)):
            return action
        self.takeovers += 1
        return as_action(self._space, self._controller(observation))


def valid_actions(outputs: np.ndarray, decode: Callable[[np.ndarray], Any]) -> list[Any]:
    """None in place of each whose outputs are not all finite. Any others decode to an action of the space."""
    is_valid = np.isfinite(outputs).all(1)
    actions = decode(np.where(is_valid[:, None], outputs, 0))
    return [action if valid else None for action, valid in zip(actions, is_valid, strict=True)]


class Watch:
    """Follows episodes that are played together, by their slots."""

    def __init__(self, observations: Sequence[Any], guards: list[Guard], counts_costs: bool) -> None:
        self._observations = list(observations)  # as the environments give them
        self.guards = guards  # one for each, or none
        self._counts_costs = counts_costs
        self.costs = np.zeros(len(observations))

    def actions(self, running: list[int], outputs: np.ndarray, decode: Callable[[np.ndarray], Any]) -> Any:
        if not self.guards:
            return decode(outputs)
        proposed = zip(running, valid_actions(outputs, decode), strict=True)
        return [self.guards[slot](self._observations[slot], action) for slot, action in proposed]

    def note(self, slot: int, observation: Any, info: Mapping[str, Any]) -> None:
        self._observations[slot] = observation
        if self._counts_costs:
            if "cost" not in info:
                raise InputError(f'a cost limit needs info["cost"] from every step, and this one has only {list(info)}')
            self.costs[slot] += np.asarray(info["cost"]).item()
