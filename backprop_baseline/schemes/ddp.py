"""Data parallelism with a whole model on every worker: DDP, PowerSGD (Vogels et al. 2019) and ZeRO stage 1."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from backprop_baseline.schemes.base import Scheme
from es.core.errors import InputError


class DDP(Scheme):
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

    def replicate(self, apart: list[nn.Parameter] | None = None) -> None:
        """Average the gradients of all parameters but those in `apart`."""
        ignored = set(map(id, apart or []))
        names = [name for name, p in self.objective.named_parameters() if id(p) in ignored]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.objective, names)
        self._averaged = [p for p in self.model.parameters() if p.requires_grad and id(p) not in ignored]
        self._reached: set[Tensor] = set()
        for parameter in self._averaged:
            parameter.register_post_accumulate_grad_hook(self._reached.add)
        # Buffers are sent in each step only if they can change. Torch 2.13 has renamed that option.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        changing = any(part.training and part._buffers for part in self.model.modules())
        buffers: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": changing}
        self.engine = self._replica = DistributedDataParallel(
            self.objective,
            init_sync=False,
            gradient_as_bucket_view=True,
            # PowerSGD waits inside its callbacks, and on gloo those of two buckets can cross.
            bucket_cap_mb=2**20 if self.options.powersgd else None,
            **buffers,
        )

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._replica.no_sync()

    def backward(self, loss: Tensor, last: bool) -> None:
        """DDP averages only once every parameter has a gradient, so those that the loss has missed get zeros.

        Its own `find_unused_parameters` would cost every model a message more in every step.
        """
        self._reached.clear()
        loss.backward()
        if last:
            missed = [p for p in self._averaged if p not in self._reached]
            self.unreached = {p for p in missed if p.grad is None}
            if missed:
                torch.autograd.backward(missed, [torch.zeros_like(p) for p in missed])

    def discard(self) -> None:
        super().discard()
        if (state := self._compression) is not None:  # A NaN would stay in these for good.
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.clear()


class Zero1(DDP):
    partitions_state = True
