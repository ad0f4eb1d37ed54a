"""A hop takes credit from a call's output to its operands. It runs the call forward, and knows no derivative."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator

from torch import Tensor

from es.activity.local.team import Team
from es.activity.probes import Groups, Probes
from es.activity.tape import Node, Operand

Carried = Iterator[tuple[Operand, Tensor]]
SMOOTH_STEP = 3e-3  # of a value: far above float32's rounding, and short beside the bends of a smooth function
_PROBES_FOR_ALL = 16  # With this many, every unit has a probe of its own.
_FIRST_SIGNS = 2**32 + 1  # Lower numbers are those of layers, and of the trials.


class Hop(ABC):
    """For the call `node`, which is at `place` on its tape.

    `shares` has the operands that it can reach. A share is how much of the variance of their credit is signal, roughly:
    1 if every unit has a probe of its own, and 1 / width if a probe moves a group.
    """

    shares: dict[Operand, float]

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        self.node = node
        self.probes = probes
        self.smooth_step = min(probes.sigma, SMOOTH_STEP)
        self._place = place

    def groups(self, units: int, least: int) -> Groups:
        """Wider layers get more probes, as noise that grew with the width would soon drown the credit."""
        return Groups.of(units, max(least, -(-units * self.probes.number // _PROBES_FOR_ALL)))

    def signs(self, like: Tensor, operand: int = 0, round: int = 0) -> Tensor:
        return self.probes.signs(_FIRST_SIGNS + 4 * self._place + operand, round, like)

    @abstractmethod
    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        """From the output's `credit`, which it must not change, that of each wanted operand. Every worker must call."""
