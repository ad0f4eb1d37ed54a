"""Tensor parallelism (Shoeybi et al. 2019): each worker has some heads and hidden units of every block."""

from __future__ import annotations

import math

from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from backprop_baseline.communication import mesh_of_all
from backprop_baseline.schemes import Scheme, divisors
from es.core.errors import InputError
from es.data.models import Block, Experts


class TensorParallel(Scheme):
    splits_model = True

    def check(self) -> None:
        self.data_rank, self.data_size = 0, 1
        self._blocks = [part for part in self.model.modules() if isinstance(part, Block)]
        if not self._blocks or any(isinstance(part, Experts) for part in self.model.modules()):
            raise InputError("tensor parallelism is for the built-in transformer: use that, or ddp or zero3")
        heads = math.gcd(*(block.heads for block in self._blocks))
        if heads % self.group.size:
            raise InputError(f"{heads} heads do not divide among {self.group.size} workers: use {divisors(heads)}")

    def spread(self) -> None:
        mesh = mesh_of_all(self.device)
        for block in self._blocks:
            plan = {"query_key_value": ColwiseParallel(), "mix": RowwiseParallel()}
            plan |= {"feedforward.1": ColwiseParallel(), "feedforward.3": RowwiseParallel()}
            parallelize_module(block, mesh, plan, src_data_rank=None)
            self.keep_within(block, {name: block.get_submodule(name) for name in ("query_key_value", "mix")})
            self.keep_within(block.feedforward, {f"feedforward.{i}": block.feedforward[i] for i in (1, 3)})
