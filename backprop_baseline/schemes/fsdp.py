"""ZeRO stages 2 and 3 (Rajbhandari et al. 2020), through FSDP2."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from backprop_baseline.communication import mesh_of_all
from backprop_baseline.modules import blocks
from backprop_baseline.schemes import Scheme
from backprop_baseline.splitting import CannotSplit, Split
from es.core.batches import tensors_in
from es.core.errors import InputError
from es.distributed.transport import Transport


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
        if not parameter.is_floating_point() and torch.__version__ < "2.13":
            raise InputError(f"FSDP cannot shard the integer parameter {name} before torch 2.13: upgrade, or use zero1")


def _unshared(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A later write to a view would drop FSDP's hook on it, and with that the gradient."""
    return output.clone() if isinstance(output, Tensor) and output._is_view() else output


def shard(model: nn.Module, mesh: DeviceMesh, reshard: bool) -> None:
    """Each block is gathered when it is needed. With `reshard` it is dropped again until the backward pass."""
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    for module in [*blocks(model), model]:
        module.register_forward_hook(_unshared)
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=reshard and module is not model)
        if mesh.device_type == "cpu" or "nccl" not in dist.get_backend():
            sharded.set_custom_reduce_scatter(_ByAllToAll())


class FSDP(Scheme):
    """Stage 2 keeps all weights from the forward pass to the backward pass, and stage 3 gathers them twice."""

    splits_model = True

    def check(self) -> None:
        check_shardable(self.model)

    def spread(self) -> None:
        shard(self.root, mesh_of_all(self.device), self.options.parallel == "zero3")
        self._shards = list(self.model.parameters())
        self._lockstep = Lockstep(self.model, self.group)

    def forward(self, split: Split, index: int) -> Tensor:
        def loss_of(data_rank: int) -> Tensor:
            return self.mean_loss(self.model, self.prepared(split.microbatch(data_rank, index)))

        def in_step() -> Tensor | None:
            if (loss := self._lockstep.run(partial(loss_of, self.data_rank))) is not None or not split.is_list:
                return loss
            # How often a language objective calls the model depends on its rows. So each worker now takes all of
            # them, for a loss that is weighted as one part's.
            loss = torch.stack([loss_of(data_rank) for data_rank in range(split.shares)]).mean()
            return loss.expand(split.part_size).mean()

        with self.autocast():
            if (loss := self.root(in_step)) is None:  # Raised only now, so that FSDP has ended its pass.
                raise CannotSplit("the workers' rows use different parameters, which ddp and zero1 would allow")
        return loss

    def discard(self) -> None:
        """A forward pass with no backward pass leaves weights gathered."""
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        super().discard()
        for parameter in self._shards:
            parameter.grad = None


class Lockstep:
    """Sees that all workers use the same parameters in the same order.

    FSDP pairs messages by their order. If workers differed, it would wait for ever, or mix up tensors of one shape.
    Make this after sharding, so that its hooks run around FSDP's.
    """

    def __init__(self, model: nn.Module, group: Transport) -> None:
        self._model, self._group = model, group
        self._used: list[set[Any]] | None = None  # in a pass: parameters, and the nodes of blocks' inputs and outputs
        self._gathered = cache(lambda module: [{parameter} for parameter in module.parameters()])  # FSDP reuses them.
        for number, block in enumerate(blocks(model)):
            block.register_forward_pre_hook(partial(self._agree, b"call", number), prepend=True)
            block.register_forward_hook(self._note, prepend=True)

    def run(self, forward_pass: Callable[[], Tensor]) -> Tensor | None:
        """The loss, or None if the workers did not stay in step. A collective, within the root's forward pass."""
        self._used = list(self._gathered(self._model))
        try:
            loss = forward_pass()
            reached = _graph_of(loss)
            self._agree(b"last", zlib.crc32(bytes(reached.isdisjoint(used) for used in self._used)))
        except CannotSplit:
            return None
        finally:
            self._used = None
        return loss

    def _note(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._used is not None:
            self._used += self._gathered(block)
            self._used += [{tensor.grad_fn for tensor in tensors_in(values)} for values in (inputs, outputs)]

    def _agree(self, event: bytes, number: int, *_: Any) -> None:
        mine = event + number.to_bytes(4)
        if self._used is not None and self._group.gather(mine) != mine * self._group.size:
            raise CannotSplit


def _graph_of(loss: Tensor) -> set[Any]:
    """The autograd nodes that its backward pass would run, and the parameters that would get a gradient."""
    nodes: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            if sources := node.next_functions:
                waiting += [source for source, _ in sources]
            else:
                nodes.add(getattr(node, "variable", node))
    return nodes
