"""Data parallelism with a whole model on every worker: DDP with or without PowerSGD, ZeRO stage 1, and local SGD."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from backprop_baseline.schemes import Scheme
from backprop_baseline.shards import local
from es.core.errors import InputError


class DDP(Scheme):
    """Workers average their gradients, which PowerSGD (Vogels et al. 2019) may compress."""

    _compression: powerSGD_hook.PowerSGDState | None = None

    def check(self) -> None:
        if self.options.powersgd and self.group.size > 1 and self.device.type == "cpu" and torch.cuda.is_available():
            raise InputError(
                "torch's PowerSGD fails on the CPU while it can see a GPU: set CUDA_VISIBLE_DEVICES to nothing"
            )

    def spread(self) -> None:
        self.replicate()
        if self.options.powersgd:
            # Two plain steps first: DDP settles its buckets after one, and the error feedback is kept by bucket.
            self._compression = powerSGD_hook.PowerSGDState(None, self.options.powersgd, start_powerSGD_iter=2)
            self._replica.register_comm_hook(self._compression, powerSGD_hook.powerSGD_hook)

    def replicate(self, apart: Sequence[nn.Parameter] = ()) -> None:
        """Average the gradients of all parameters but those `apart`, which one worker holds for all workers' rows."""
        self._apart = set(apart)
        names = [name for name, parameter in self.root.named_parameters() if parameter in self._apart]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.root, names)
        self._averaged = [p for p in self.model.parameters() if p.requires_grad and p not in self._apart]
        self._reached: set[Tensor] = set()
        for parameter in self._averaged:
            parameter.register_post_accumulate_grad_hook(self._reached.add)
        # Buffers are sent in each step only if they can change. Torch 2.13 has renamed that option.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        changing = any(part.training and part._buffers for part in self.model.modules())
        buffers: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": changing}
        self.engine = self._replica = DistributedDataParallel(
            self.root,
            init_sync=False,
            gradient_as_bucket_view=True,
            # PowerSGD waits inside its callbacks, and on gloo those of two buckets can cross.
            bucket_cap_mb=2**20 if self.options.powersgd else None,
            **buffers,
        )

    def copies(self, parameter: Tensor) -> int:
        return 1 if parameter in self._apart else self.group.size

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._replica.no_sync()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """DDP averages only once every parameter has a gradient, so those that the loss has missed get zeros.

        Its own `find_unused_parameters` would cost every model a message more in every step.
        """
        self._reached.clear()
        loss.backward()
        if is_last:
            missed = [p for p in self._averaged if p not in self._reached]
            self.unreached = {p for p in missed if p.grad is None}
            if missed:
                torch.autograd.backward(missed, [torch.zeros_like(p) for p in missed])
            for parameter in self._apart:
                if parameter.grad is not None:  # It is the sum over the workers' rows, and not yet their mean.
                    local(parameter.grad).div_(self.group.size)

    def discard(self) -> None:
        super().discard()
        if (state := self._compression) is not None:  # A NaN would stay in these for good.
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.clear()


class Zero1(DDP):
    """Each tensor is stepped by one worker, which sends it to the others (Rajbhandari et al. 2020)."""

    def stepped(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        loads = [0] * self.group.size
        self._owners = {}
        for parameter in sorted(trained.values(), key=Tensor.numel, reverse=True):
            self._owners[parameter] = owner = loads.index(min(loads))
            loads[owner] += parameter.numel()
        return {name: parameter for name, parameter in trained.items() if self._owners[parameter] == self.group.rank}

    def after_step(self, steps: int) -> int:
        sendings = [dist.broadcast(p.detach(), owner, async_op=True) for p, owner in self._owners.items()]
        for sending in sendings:
            sending.wait()
        return sum(parameter.nbytes for parameter in self._owners) * (self.group.size - 1) // self.group.size


class LocalSGD(Scheme):
    """Workers step alone, and average their weights now and then (Stich 2019)."""

    def _averages(self) -> dict[str, Tensor]:
        trained = {name: p.detach() for name, p in self.model.named_parameters() if p.requires_grad}
        flat = torch.cat([tensor.flatten() for tensor in trained.values()]).div_(self.group.size)
        dist.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in trained.values()])
        return {name: part.view(t.shape).to(t.dtype) for (name, t), part in zip(trained.items(), parts, strict=True)}

    def after_step(self, steps: int) -> int:
        averages = {} if steps % (self.options.local_steps or 1) else self._averages()
        for name, average in averages.items():
            self.model.get_parameter(name).detach().copy_(average)
        return sum(average.nbytes for average in averages.values()) * 2 * (self.group.size - 1) // self.group.size

    def to_save(self) -> dict[str, Tensor]:
        return self.tensors() | self._averages()
