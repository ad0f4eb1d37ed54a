"""Krizhevsky's "One weird trick" (2014): convolutions split the batch, and dense layers split their units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from backprop_baseline.communication import mesh_of_all
from backprop_baseline.schemes.ddp import DDP
from backprop_baseline.splitting import Part
from es.core.errors import InputError


class PartlyReplicated(DDP):
    """The parameters `apart` serve every worker's rows, so their gradient is the sum over workers, not the mean."""

    whole_gradients = whole_model = False
    apart: list[nn.Parameter]

    def differentiate(self, batch: Any, after_forward: Callable[[], None]) -> list[Part]:
        parts = super().differentiate(batch, after_forward)
        for parameter in self.apart:
            if parameter.grad is not None:
                parameter.grad.div_(self.group.size)
        return parts


class Hybrid(PartlyReplicated):
    runs_on_a_shared_gpu = False

    def check(self) -> None:
        self._dense = [part for part in self.model.modules() if isinstance(part, nn.Linear)]
        kinds = {type(part) for part in self.model.modules() if any(True for _ in part.parameters(recurse=False))}
        if kinds != {nn.Conv2d, nn.Linear}:
            raise InputError("hybrid is for a model of convolutions and dense layers, such as cnn: use that, or ddp")
        if (fewest := min(layer.out_features for layer in self._dense)) < self.group.size:
            raise InputError(f"a dense layer has {fewest} units for {self.group.size} workers: use at most {fewest}")

    def spread(self) -> None:
        mesh = mesh_of_all(self.device)
        for layer in self._dense:  # All rows come in, and each worker gets all units of its own rows back.
            style = ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate(), use_local_output=False)
            parallelize_module(layer, mesh, style, src_data_rank=None)
            layer.register_forward_hook(lambda _, __, out: out.redistribute(placements=[Shard(0)]).to_local())
        self.apart = [parameter for layer in self._dense for parameter in layer.parameters()]
        self.replicate(self.apart)
