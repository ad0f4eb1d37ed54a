"""ZeRO stages 2 and 3 (Rajbhandari et al. 2020), through FSDP2."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from backprop_baseline import modules as anatomy
from backprop_baseline.communication import mesh_of_all
from backprop_baseline.lockstep import Lockstep
from backprop_baseline.schemes.base import Scheme
from es.core.errors import InputError


class _ByAllToAll:
    """gloo's reduce-scatter is an all-reduce, which sends twice the bytes."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        torch.sum(received.view(group.size(), -1), 0, out=output_tensor)
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(group.size())


def check_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise InputError(f"FSDP cannot shard the scalar parameter {name}: give it the shape [1], or use zero1")


def _unshared(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A later write to a view would drop FSDP's hook on it, and with that the gradient."""
    return output.clone() if isinstance(output, Tensor) and output._is_view() else output


def shard(model: nn.Module, mesh: DeviceMesh, reshard: bool) -> None:
    """Each block is gathered when it is needed. With `reshard` it is dropped again until the backward pass."""
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    for module in [*anatomy.blocks(model), model]:
        module.register_forward_hook(_unshared)
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=reshard and module is not model)
        if mesh.device_type == "cpu" or "nccl" not in dist.get_backend():
            sharded.set_custom_reduce_scatter(_ByAllToAll())


class FSDP(Scheme):
    """Stage 2 keeps all weights from the forward pass to the backward pass, and stage 3 gathers them twice."""

    whole_gradients = whole_model = False

    def check(self) -> None:
        check_shardable(self.model)

    def spread(self) -> None:
        shard(self.objective, mesh_of_all(self.device), self.options.parallel == "zero3")
        self._shards = list(self.model.parameters())
        self._lockstep = Lockstep(self.objective, anatomy.blocks(self.model), self.group)

    def forward_pass(self, batch: Any, index: int) -> Callable[[], Any]:
        """How often a language objective calls the model depends on its rows. If that differs, each takes all rows."""
        own = super().forward_pass(batch, index)

        def in_step() -> Tensor | None:
            if (loss := self._lockstep.run(own)) is not None or not self.lists_examples(batch):
                return loss
            shares = [self.microbatch(batch, index, rank) for rank in range(self.data_size)]
            return torch.stack([self.mean_loss(self.model, self.prepared(rows)) for rows in shares]).mean()

        return in_step

    def forget_passes(self) -> None:
        """A forward pass with no backward pass leaves weights gathered."""
        for module in self.objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        super().forget_passes()
        for parameter in self._shards:
            parameter.grad = None
