"""Expert parallelism (Lepikhin et al. 2020): each worker has some experts, and tokens travel to theirs and back."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from backprop_baseline.schemes import divisors
from backprop_baseline.schemes.ddp import DDP
from es.core.errors import InputError
from es.data.models import Experts


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.sizes = received, sent
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _AllToAll.apply(gradients[0], *ctx.sizes), None, None


class ExpertParallel(DDP):
    splits_model = True

    def check(self) -> None:
        self._layers = [part for part in self.model.modules() if isinstance(part, Experts)]
        if not self._layers:
            raise InputError("expert parallelism is for the built-in moe model: use that, or ddp")
        for count in (len(layer.experts) for layer in self._layers):
            if count % self.group.size:
                raise InputError(
                    f"{count} experts do not divide among {self.group.size} workers: use {divisors(count)}"
                )

    def spread(self) -> None:
        for layer in self._layers:
            each = len(layer.experts) // self.group.size
            own = list(layer.experts)[self.group.rank * each :][:each]
            for expert in set(layer.experts) - set(own):
                expert.to("meta")
            layer.dispatch = partial(self._dispatch, own)  # type: ignore[method-assign]
            self.keep_within(layer, {f"experts.{name}": expert for name, expert in layer.experts.named_children()})
        self.replicate(apart=[parameter for layer in self._layers for parameter in layer.experts.parameters()])

    def _dispatch(self, own: list[torch.nn.Module], rows: Tensor, counts: Tensor) -> Tensor:
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, received = (numbers.view(self.group.size, -1).sum(1).tolist() for numbers in (counts, arriving))
        pieces = _AllToAll.apply(rows, sent, received).split(arriving.tolist())  # by worker, and then by expert
        sizes, results = arriving.view(self.group.size, -1).T.tolist(), []
        for place, expert in enumerate(own):
            results.append(expert(torch.cat(pieces[place :: len(own)])).split(sizes[place]))
        return _AllToAll.apply(
            torch.cat([piece for worker in zip(*results, strict=True) for piece in worker]), received, sent
        )
