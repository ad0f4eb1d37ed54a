"""One worker alone, and what the parallel schemes change of that."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from backprop_baseline import precision
from backprop_baseline import splitting as means
from backprop_baseline.messages import gather_json
from backprop_baseline.probe import Probe, steadied
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.sharded import is_sharded
from es.core import protocols
from es.core.batches import copy_of, row_count, rows_of
from es.core.errors import InputError, first_line
from es.core.noise.philox import Key, Stream
from es.core.protocols import Occasion, Transport
from es.core.scopes import seeded

Loss = Callable[[Any, Any], Any]
_OF_ABSENT_WEIGHTS = re.compile(r"DTensor|\bmeta\b")  # in torch's errors


def divisors(number: int) -> str:
    return ", ".join(str(value) for value in range(1, number + 1) if number % value == 0)


class Objective(nn.Module):
    """The whole loss as one forward pass. Torch's engines hook into `forward`, which a loss need not call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Scheme:
    """`check` must refuse whatever cannot work. It runs on every worker, before any of them has changed the model."""

    partitions_state = False  # whether the optimizer's state is dealt out by whole tensors
    whole_gradients = True  # whether every worker holds the whole gradient that it steps with
    runs_on_a_shared_gpu = True  # whether gloo has all its messages for tensors on a GPU
    whole_model = True  # whether the module can be used as it is, on any one worker
    has_equal_weights = True  # whether all workers compute one function in every step
    probes_a_copy = False  # whether no worker can run the loss, so that rank 0 must be given the whole model

    def __init__(
        self, model: nn.Module, loss: Loss, options: BaselineSettings, group: Transport, device: torch.device
    ) -> None:
        self.model, self.loss, self.options, self.group, self.device = model, loss, options, group, device
        self.objective = Objective(model)
        self.engine: nn.Module = self.objective  # or what wraps it
        self.modules = list(model.modules())
        self._norms = {name: part for name, part in model.named_modules() if isinstance(part, _BatchNorm)}
        self.by_count = False  # whether each part's loss is multiplied by its count
        self.objection: str | None = None  # to sharing out this loss's batches.
        self._loss_size = 0.0
        self.unreached: set[Tensor] = set()  # the parameters to which this worker's loss gave no gradient
        self.data_rank, self.data_size = group.rank, group.size  # `plan` may lower the size for a step.
        self.microbatches = options.microbatches or 1
        self.occasion = Occasion(seed=0, step=0)  # The trainer sets it for each step.
        self.check()
        self._most_shares, self._usual_microbatches = self.data_size, self.microbatches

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

    @property
    def is_shared_out(self) -> bool:
        """Whether a batch may be. Else every worker takes all its rows."""
        return self.objection is None and self.batch_norm() is None

    @property
    def parts(self) -> int:
        """Into how many a global batch is cut."""
        return self.data_size * self.microbatches

    def cutting(self) -> tuple[str, str] | None:
        """What cuts up a worker's own rows, if anything does, and the way to do without it."""
        if self._usual_microbatches == 1:
            return None
        return f"microbatches={self._usual_microbatches}", "save memory with recompute instead"

    def batch_norm(self) -> str | None:
        """The name of one that would take its statistics from a part of the batch."""
        for name, norm in self._norms.items():
            spans_workers = isinstance(norm, nn.SyncBatchNorm) and not self.cutting()
            if (norm.training and not spans_workers) or norm.running_mean is None:
                return name
        return None

    def plan(self, batch: Any, is_first: bool) -> None:
        """Decide how a batch is cut. A later one that does not divide, such as an epoch's last, is cut as it can be."""
        if (cutting := self.cutting()) and (name := self.batch_norm()) is not None:
            cause, way_out = cutting
            raise InputError(
                f"{cause} would change the statistics of the batch norm {name!r}: "
                f"put it in eval mode, use a group norm, or {way_out}"
            )
        self.data_size = self._most_shares if self.is_shared_out else 1
        self.microbatches = self._usual_microbatches
        if is_first or self.parts == 1 or (count := self._count(batch)) % self.parts == 0:
            return
        self.data_size = 1 if count % self.data_size else self.data_size
        rows = count // self.data_size
        self.microbatches = next((number for number in range(self.microbatches, rows) if rows % number == 0), rows)

    def lists_examples(self, batch: Any) -> bool:
        """Whether it is a list of dicts, for an objective that gives each of them one value."""
        if not isinstance(self.loss, protocols.Objective) or not self.loss.has_example_losses:
            return False
        return isinstance(batch, list) and all(isinstance(row, Mapping) for row in batch)

    def _count(self, batch: Any) -> int:
        count = len(batch) if self.lists_examples(batch) else row_count(batch)
        if count is None:
            raise InputError("to be shared out or cut into microbatches, a batch needs tensors with a row an example")
        return count

    def _cut(self, batch: Any, place: int, size: int, count: int) -> Any:
        """One of the runs of `size` rows, in a batch of `count`."""
        rows = slice(place * size, (place + 1) * size)
        return batch[rows] if self.lists_examples(batch) else rows_of(batch, rows, count)

    def own_rows(self, batch: Any, data_rank: int | None = None) -> tuple[Any, int | None]:
        """This worker's part of the global batch, or another's, and its length if the batch is cut at all."""
        parts = self.parts
        if parts == 1:
            return batch, None
        count = self._count(batch)
        if count % parts:
            nearest = sorted({max(parts, count - count % parts), count - count % parts + parts})
            raise InputError(
                f"a batch of {count} does not divide into {self.data_size} shares of {self.microbatches} microbatches: "
                f"use {' or '.join(map(str, nearest))}"
            )
        size = count // self.data_size
        place = self.data_rank % self.data_size if data_rank is None else data_rank
        return self._cut(batch, place, size, count), size

    def microbatch(self, batch: Any, index: int, data_rank: int | None = None) -> Any:
        """Of the global `batch`."""
        rows, count = self.own_rows(batch, data_rank)
        if count is None or self.microbatches == 1:
            return rows
        return self._cut(rows, index, count // self.microbatches, count)

    def prepared(self, rows: Any) -> Any:
        """As the loss takes them. An objective may run the model's frozen part now, unless that is sharded."""
        if not isinstance(self.loss, protocols.Objective):
            return rows
        rows = self.loss.prepare(rows)
        if not self.whole_gradients:
            return rows
        with torch.no_grad():
            return self.loss.precompute(self.model, rows, self.occasion)

    def forward_pass(self, batch: Any, index: int) -> Callable[[], Tensor]:
        """What gives the loss of this worker's microbatch `index`, when the engine calls it."""
        return partial(self.mean_loss, self.model, self.prepared(self.microbatch(batch, index)))

    def mean_loss(self, model: Any, batch: Any) -> Tensor:
        try:
            value = self.loss(model, batch)
        except (RuntimeError, AssertionError) as error:
            if not self.whole_model and _OF_ABSENT_WEIGHTS.search(str(error)):
                raise self.out_of_reach(f"a parameter ({first_line(error):.80})") from error
            raise
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise InputError(f"backprop needs a loss that is a real tensor, not {value!r:.60}: use es for this one")
        if is_sharded(value) or value.is_meta:
            raise self.out_of_reach("a parameter")
        return value.mean()

    def out_of_reach(self, what: str) -> InputError:
        return InputError(
            f"{self.options.parallel} splits the model among workers, and the loss uses {what} outside the forward "
            "pass that puts it together: call the enclosing module, or use ddp or zero1"
        )

    def keep_within(self, outer: nn.Module, inner: dict[str, nn.Module]) -> None:
        """Refuse calls of the `inner` modules that do not come from `outer`."""
        forward = outer.forward
        inside = False

        def entered(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            inside = True
            try:
                return forward(*args, **kwargs)
            finally:
                inside = False

        def check(name: str, *_: Any) -> None:
            if not inside:
                raise self.out_of_reach(name)

        outer.forward = entered
        for name, part in inner.items():
            part.register_forward_pre_hook(partial(check, name), prepend=True)

    def probe(self, batch: Any, model: nn.Module | None) -> str | None:
        """Why this batch must not be cut as planned, if so. It leaves no trace. A collective.

        `model` is a whole copy, on rank 0, if the scheme `probes_a_copy`.
        """
        _, size = self.own_rows(batch)
        if size is None or self.lists_examples(batch):
            return None
        count, step = size * self.data_size, self.occasion.step
        objective = self.objective if model is None else Objective(model)
        is_collective = model is None and not self.whole_gradients

        def loss_of(rows: slice) -> Tensor:
            part = copy_of(rows_of(batch, rows, count))
            return objective(partial(self.mean_loss, objective.model, self.prepared(part)))

        def agreed(numbers: list[float]) -> list[float]:
            everyone = gather_json(self.group, numbers) if is_collective else [numbers]
            return [sum(column) / len(column) for column in zip(*everyone, strict=True)]

        probe = Probe(objective.model, agreed, self._loss_size)
        try:
            with steadied(objective.model), seeded(Key(0, Stream.HELD_OUT, step), self.device):
                return probe.objection(loss_of, size // self.microbatches, count, is_first=step == 0)
        finally:
            self._loss_size = probe.size
            self.forget_passes()

    def forget_passes(self) -> None:
        """Undo what forward and backward passes have left behind."""
        self.model.zero_grad()

    def autocast(self) -> AbstractContextManager[Any]:
        return precision.autocast(self.options.precision, self.device)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Around all microbatches but the last."""
        return nullcontext()

    def differentiate(self, batch: Any, after_forward: Callable[[], None]) -> list[means.Part]:
        """Leave in the parameters the mean gradient of all workers' parts. Returns this worker's parts."""
        parts = []
        for index in range(self.microbatches):
            forward_pass = self.forward_pass(batch, index)
            last = index == self.microbatches - 1
            with nullcontext() if last else self.accumulating():
                with self.autocast():
                    loss = self.engine(forward_pass)
                if not loss.requires_grad:
                    raise InputError("the loss has no gradient with respect to the model: use es for this one")
                after_forward()
                parts.append(means.Part(loss, alone=self.parts == 1))
                if self.by_count:
                    loss = loss * parts[-1].count()
                if self.microbatches > 1:
                    loss = loss / self.microbatches
                self.backward(loss, last)
        return parts

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def discard(self) -> None:
        """Forget the gradient of a step that is not taken."""
        self.forget_passes()

    def after_step(self, steps: int) -> int:
        """Returns the bytes that it sent, as computed."""
        return 0

    def measurements(self) -> dict[str, Any]:
        """What this worker has measured that is particular to the scheme."""
        return {}
