"""Krizhevsky's "One weird trick" (2014): convolutions split the batch, and dense layers split their units."""

from __future__ import annotations

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from backprop_baseline.communication import mesh_of_all
from backprop_baseline.schemes.ddp import DDP
from es.core.errors import InputError


class Hybrid(DDP):
    splits_model = True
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
        self.replicate(apart=[parameter for layer in self._dense for parameter in layer.parameters()])
