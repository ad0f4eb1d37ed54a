"""One worker alone, and what the parallel schemes change of that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from backprop_baseline import precision
from backprop_baseline.options import Options
from es.batches import row_count, rows_of
from es.cluster.group import Group
from es.errors import InputError

Loss = Callable[[Any, Any], Any]


def divisors(number: int) -> str:
    return ", ".join(str(value) for value in range(1, number + 1) if number % value == 0)


class Scheme:
    """`check` must refuse whatever cannot work. It runs on every worker, before any of them has changed the model."""

    partitions_state = False  # whether the optimizer's state is dealt out by whole tensors
    whole_gradients = True  # whether every worker holds the whole gradient that it steps with
    runs_on_a_shared_gpu = True  # whether gloo has all its messages for tensors on a GPU
    whole_model = True  # whether the module can be used as it is, on any one worker

    def __init__(self, model: nn.Module, loss: Loss, options: Options, group: Group, device: torch.device) -> None:
        self.model, self.loss, self.options, self.group, self.device = model, loss, options, group, device
        self.caller: Callable[..., Any] = model  # what the loss gets
        self.data_rank, self.data_size = group.rank, group.size  # which part of a batch is this worker's
        self.microbatches = options.microbatches or 1
        self.check()

    def check(self) -> None:
        pass

    def spread(self) -> None:
        """Shard or wrap the model, in place. A collective."""

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers that this worker holds, whole or as DTensors, under the model's own names."""
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}

    def to_save(self) -> dict[str, Tensor]:
        """`tensors`, as all workers agree on them. A collective."""
        return self.tensors()

    def copies(self, tensor: Tensor) -> int:
        """How many workers hold the same numbers as this one does of `tensor`."""
        sharded = any(placement.is_shard() for placement in getattr(tensor, "placements", ()))
        return 1 if sharded else self.group.size

    def own_rows(self, batch: Any) -> tuple[Any, int | None]:
        """This worker's part of the global batch, and its length."""
        count, parts = row_count(batch), self.data_size * self.microbatches
        if parts == 1:
            return batch, count
        if count is None:
            raise InputError("to be shared out or cut into microbatches, a batch needs tensors with a row an example")
        if count % parts:
            nearest = sorted({max(parts, count - count % parts), count - count % parts + parts})
            raise InputError(
                f"a batch of {count} does not divide into {self.data_size} shares of {self.microbatches} microbatches: "
                f"use {' or '.join(map(str, nearest))}"
            )
        size = count // self.data_size
        return rows_of(batch, slice(self.data_rank * size, (self.data_rank + 1) * size), count), size

    def mean_loss(self, caller: Any, batch: Any) -> Tensor:
        value = self.loss(caller, batch)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise InputError(f"backprop needs a loss that is a real tensor, not {value!r:.60}: use es for this one")
        return value.mean()

    def autocast(self) -> AbstractContextManager[Any]:
        return precision.autocast(self.options.precision, self.device)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Around all microbatches but the last."""
        return nullcontext()

    def differentiate(self, batch: Any, after_forward: Callable[[], None]) -> Tensor | None:
        """Leave the gradient of the global mean loss in the parameters. Returns this worker's mean loss, if any."""
        (batch, count), losses = self.own_rows(batch), []
        for index in range(self.microbatches):
            part = batch
            if count is not None and self.microbatches > 1:
                size = count // self.microbatches
                part = rows_of(batch, slice(index * size, (index + 1) * size), count)
            with self.accumulating() if index < self.microbatches - 1 else nullcontext():
                with self.autocast():
                    loss = self.mean_loss(self.caller, part)
                if not loss.requires_grad:
                    raise InputError("the loss has no gradient with respect to the model: use es for this one")
                after_forward()
                (loss / self.microbatches if self.microbatches > 1 else loss).backward()
            losses.append(loss.detach())
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def after_step(self, steps: int) -> int:
        """Returns the bytes that it sent, as computed."""
        return 0

    def measurements(self) -> dict[str, Any]:
        """What this worker has measured that is particular to the scheme."""
        return {}
