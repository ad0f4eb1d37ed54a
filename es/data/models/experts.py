"""A mixture of experts that sends each token to one (Fedus et al. 2021), with no capacity limit or balancing loss."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Experts(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)) for _ in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Without autograd every expert sees every token: members route differently, and vmap needs fixed shapes."""
        gate, choice = self.router(x).softmax(-1).max(-1, keepdim=True)
        if not torch.is_grad_enabled():
            outputs = [torch.where(choice == index, expert(x), 0.0) for index, expert in enumerate(self.experts)]
            return gate * sum(outputs[1:], outputs[0])
        order = choice.flatten().argsort(stable=True)
        results = self.dispatch(x.flatten(0, -2)[order], choice.flatten().bincount(minlength=len(self.experts)))
        return gate * results[order.argsort()].view(x.shape)

    def dispatch(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The experts' outputs for rows that are sorted by expert."""
        return torch.cat([expert(part) for expert, part in zip(self.experts, rows.split(counts.tolist()), strict=True)])
