"""Data parallelism with a whole model on every worker: DDP, PowerSGD (Vogels et al. 2019) and ZeRO stage 1."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from backprop_baseline.schemes.base import Scheme
from es.errors import InputError


class _Replica(DistributedDataParallel):
    """A loss may also read the model's own attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


class DDP(Scheme):
    def check(self) -> None:
        if self.options.powersgd and self.group.size > 1 and self.device.type == "cpu" and torch.cuda.is_available():
            raise InputError(
                "torch's PowerSGD fails on the CPU while it can see a GPU: set CUDA_VISIBLE_DEVICES to nothing"
            )

    def spread(self) -> None:
        self.replicate()
        if self.options.powersgd:
            # Two plain steps first: DDP settles its buckets after one, and the error feedback is kept by bucket.
            state = powerSGD_hook.PowerSGDState(None, self.options.powersgd, start_powerSGD_iter=2)
            self._replica.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def replicate(self, apart: list[nn.Parameter] | None = None) -> None:
        """Average the gradients of all parameters but those in `apart`."""
        ignored = set(map(id, apart or []))
        names = [name for name, p in self.model.named_parameters() if id(p) in ignored]
        _Replica._set_params_and_buffers_to_ignore_for_model(self.model, names)
        # Buffers are sent in each step only if they can change. Torch 2.13 has renamed that option.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        changing = any(part.training and part._buffers for part in self.model.modules())
        buffers: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": changing}
        self.caller = self._replica = _Replica(
            self.model,
            init_sync=False,
            gradient_as_bucket_view=True,
            # PowerSGD waits inside its callbacks, and on gloo those of two buckets can cross.
            bucket_cap_mb=2**20 if self.options.powersgd else None,
            **buffers,
        )

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._replica.no_sync()


class Zero1(DDP):
    partitions_state = True
