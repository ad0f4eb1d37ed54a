"""The built-in policies."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core import migrate
from es.core.observations import ObservationNorm


class ActionScale(nn.Module):
    """From outputs of about -1 to 1 to the environment's own units."""

    centres: torch.Tensor
    units: torch.Tensor

    def __init__(self, centres: np.ndarray, units: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("centres", torch.tensor(centres))
        self.register_buffer("units", torch.tensor(units))

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        return (self.centres + self.units * outputs).to(outputs.dtype)


class Policy(nn.Module):
    """Observations [episodes, ...] to outputs [episodes, outputs], through `depth` tanh layers.

    With no hidden layer and no bias it is ARS's linear policy. The last layer starts at zero. If `recurrent`,
    the first hidden layer also reads its own last value, and `forward` takes and returns that state.
    It ends with `scale`, if it has been given one.
    """

    scale: ActionScale

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int, recurrent: bool, normalise: bool) -> None:
        super().__init__()
        self.norm = ObservationNorm(inputs) if normalise else None
        sizes = [inputs, *[width] * depth]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.feedback = nn.Linear(width, width, bias=False) if recurrent else None
        self.out = nn.Linear(sizes[-1], outputs)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, observations: torch.Tensor, state: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor | None]:
        x = observations.flatten(1)
        x = x if self.norm is None else self.norm(x)
        for level, layer in enumerate(self.hidden):
            x = layer(x)
            if level == 0 and self.feedback is not None:
                x = state = torch.tanh(x if state is None else x + self.feedback(state))
            else:
                x = torch.tanh(x)
        x = self.out(x)
        x = self.scale(x) if hasattr(self, "scale") else x
        return x if self.feedback is None else (x, state)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict or "norm.count" in state_dict:  # Else it may be only the parameters, as a member is.
            state_dict = migrate.with_action_scale(state_dict, self.state_dict())
        return super().load_state_dict(state_dict, strict, assign)
