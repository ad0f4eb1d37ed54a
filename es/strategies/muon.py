"""Muon's steps along an estimated gradient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch

from es.core import muon
from es.core.muon import Role
from es.core.space.parameters import Rows, Space
from es.strategies.optimizers import Adam, Gradient, Steps


class Muon(Adam):
    """A matrix keeps only a first moment."""

    name = "muon"
    can_be_shared = False  # A matrix's step needs all its rows.

    def __init__(self, space: Space, weight_decay: float, masters: bool) -> None:
        self._roles = muon.roles_of(space.module, space.tensors)
        super().__init__(space, weight_decay, masters)
        for number, group in enumerate(self._groups):
            if self._roles[group[0]] is Role.MATRIX:
                self._moments[1][number] = self._moments[1][number].new_empty(len(group), 0)

    def _grouped(self, space: Space) -> list[list[int]]:
        parts = ([index for index in group if self._roles[index] is role] for group in space.groups for role in Role)
        return [part for part in parts if part]

    def _alone(self, gradient: Gradient) -> Steps:
        adams = super()._alone(gradient)
        places = self._places()

        @lru_cache(maxsize=1)  # The steps of a large matrix are asked for in blocks of rows.
        def whole(group: tuple[int, ...]) -> torch.Tensor:
            found = gradient(group, ...)
            momenta = self._moments[0][places[group[0]][0]].mul_(muon.MOMENTUM).add_(found)
            return muon.matrix_steps(found.add_(momenta * muon.MOMENTUM), self.lr, self.is_exact)

        def steps(group: Sequence[int], rows: Rows) -> torch.Tensor:
            role = self._roles[group[0]]
            if role is Role.MATRIX:
                return whole(tuple(group))[:, rows]
            found = adams(group, rows)
            return found.mul_(muon.EMBEDDING_RATE) if role is Role.EMBEDDING else found

        return steps
