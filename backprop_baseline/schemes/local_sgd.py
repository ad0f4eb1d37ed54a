"""Local SGD (Stich 2019): workers step alone, and average their weights now and then."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from backprop_baseline.schemes.base import Scheme


class LocalSGD(Scheme):
    whole_model = False  # between averages it is this worker's own
    has_equal_weights = False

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
