"""`Scheme` is one worker's plain loop. Each module here changes it into one way of sharing the work."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from backprop_baseline.modules import Snapshot, named_tensors
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.shards import is_sharded
from backprop_baseline.splitting import MeanProbe, PartLoss, Split
from es.core.batches import copy_of
from es.core.errors import InputError, first_line
from es.core.noise.philox import Key, Stream
from es.core.protocols import Loss, StepContext, as_objective, loss_in
from es.core.scopes import seeded
from es.distributed.transport import Transport

_OF_ABSENT_WEIGHTS = re.compile(r"DTensor|\bmeta\b")  # in torch's errors


class LossModule(nn.Module):
    """The whole loss as one forward pass. Torch's engines hook into `forward`, which a loss need not call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Scheme:
    """All workers make the same calls, so any method but `check` may be a collective."""

    splits_model = False  # whether a worker holds only a part of the weights and of the gradient
    runs_on_a_shared_gpu = True  # whether gloo has all its messages for tensors on a GPU

    def __init__(
        self, model: nn.Module, loss: Loss, options: BaselineSettings, group: Transport, device: torch.device
    ) -> None:
        self.model, self.loss = model, as_objective(loss)
        self.options, self.group, self.device = options, group, device
        self.root = LossModule(model)
        self.engine: nn.Module = self.root  # or what wraps it
        self.data_rank, self.data_size = group.rank, group.size  # among the shares of a batch
        self.microbatches = options.microbatches or 1
        self.context = StepContext(seed=0, step=0)  # The trainer sets it for each step.
        self.unreached: set[Tensor] = set()  # the parameters to which this worker's loss gave no gradient
        self._loss_scale = 0.0
        self.check()

    def check(self) -> None:
        """Refuse whatever cannot work, before the model is changed."""

    def spread(self) -> None:
        """Shard or wrap the model, in place."""

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers that this worker holds, whole or as DTensors, under the model's own names."""
        return {name: tensor for name, tensor in named_tensors(self.model).items() if not tensor.is_meta}

    def to_save(self) -> dict[str, Tensor]:
        """`tensors`, as all workers agree on them."""
        return self.tensors()

    def stepped(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of its parameters that this worker steps, and keeps the optimizer's state for."""
        return trained

    def copies(self, parameter: Tensor) -> int:
        """How many workers hold the same numbers of it as this one."""
        is_split = any(placement.is_shard() for placement in getattr(parameter, "placements", ()))
        return 1 if is_split else self.group.size

    def differentiate(self, split: Split, after_forward: Callable[[], None]) -> list[PartLoss]:
        """Leave in the parameters the mean gradient of all workers' parts, and return this worker's losses.

        Each part's gradient is multiplied by its weight and divided by its rows. For a plain mean over examples those
        cancel, and the trainer need not scale the gradient again.
        """
        parts = []
        for index in range(split.microbatches):
            is_last = index == split.microbatches - 1
            with nullcontext() if is_last else self.accumulating():
                loss = self.forward(split, index)
                if not loss.requires_grad:
                    raise InputError("the loss has no gradient with respect to the model: use es for this one")
                after_forward()
                parts.append(PartLoss.of(loss) if split.parts > 1 else PartLoss(loss.detach(), split.size))
                if split.parts > 1:
                    loss = loss / (split.part_size * split.microbatches) * parts[-1].weight
                self.backward(loss, is_last)
        return parts

    def accumulating(self) -> AbstractContextManager[Any]:
        """Around all microbatches but the last."""
        return nullcontext()

    def forward(self, split: Split, index: int) -> Tensor:
        """The loss of this worker's microbatch `index`."""
        rows = self.prepared(split.microbatch(self.data_rank, index))
        with self.autocast():
            return self.engine(partial(self.mean_loss, self.model, rows))

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def after_step(self, steps: int) -> int:
        """Exchange the new weights, if need be. Returns the bytes that a ring would send for that."""
        return 0

    def discard(self) -> None:
        """Forget what passes have left behind for a step that is not taken."""
        self.model.zero_grad()

    def measurements(self) -> dict[str, Any]:
        """What this worker has measured that is particular to the scheme."""
        return {}

    def prepared(self, rows: Any) -> Any:
        """As the loss takes them. An objective may run the model's frozen part now, unless that is sharded."""
        rows = self.loss.prepare(rows)
        with torch.no_grad():
            return rows if self.splits_model else self.loss.precompute(self.model, rows, self.context)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.options.precision == "float32":
            return nullcontext()
        if self.device.type == "cuda":
            _widen_cross_entropy()
        return torch.autocast(self.device.type, torch.bfloat16)

    def mean_loss(self, model: Any, rows: Any) -> Tensor:
        try:
            value = loss_in(self.loss(model, rows))
        except (RuntimeError, AssertionError) as error:
            if self.splits_model and _OF_ABSENT_WEIGHTS.search(str(error)):
                raise self._out_of_reach(f"a parameter ({first_line(error):.80})") from error
            raise
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise InputError(f"backprop needs a loss that is a real tensor, not {value!r:.60}: use es for this one")
        if is_sharded(value) or value.is_meta:
            raise self._out_of_reach("a parameter")
        return value.mean()

    def keep_within(self, outer: nn.Module, inner: dict[str, nn.Module]) -> None:
        """Refuse calls of the `inner` modules that do not come from `outer`. Recomputing would bypass hooks on that."""
        forward, is_inside = outer.forward, False

        def entered(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            is_inside = True
            try:
                return forward(*args, **kwargs)
            finally:
                is_inside = False

        def check(name: str, *_: Any) -> None:
            if not is_inside:
                raise self._out_of_reach(name)

        outer.forward = entered
        for name, part in inner.items():
            part.register_forward_pre_hook(partial(check, name), prepend=True)

    def _out_of_reach(self, what: str) -> InputError:
        return InputError(
            f"{self.options.parallel} splits the model among workers, and the loss uses {what} outside the forward "
            "pass that puts it together: call the enclosing module, or use ddp or zero1"
        )

    def probe(self, split: Split, whole_model: Callable[[], nn.Module | None]) -> str | None:
        """Why this worker finds that the batch must not be cut so, if it does. It leaves no trace."""
        return self.probe_mean(split, self.root, is_collective=self.splits_model)

    def probe_mean(self, split: Split, root: LossModule, is_collective: bool) -> str | None:
        if split.parts == 1 or split.is_list:
            return None

        def loss_of(start: int, length: int) -> Tensor:
            return root(partial(self.mean_loss, root.model, self.prepared(copy_of(split.rows(start, length)))))

        def agreed(numbers: list[float]) -> list[float]:
            everyone = self.group.gather_values(numbers) if is_collective else [numbers]
            return [sum(column) / len(column) for column in zip(*everyone, strict=True)]

        snapshot = Snapshot(list(root.model.modules()))
        for part in root.model.modules():  # Without dropout, most losses need only one trial.
            if isinstance(part, _DropoutNd | nn.SyncBatchNorm):
                part.eval()
            elif isinstance(part, nn.RNNBase | nn.MultiheadAttention):
                part.dropout = 0.0
        probe = MeanProbe(root.model, loss_of, agreed, self.context.step == 0, self._loss_scale)
        try:
            with seeded(Key(0, Stream.HELD_OUT, self.context.step), self.device):
                return probe.failure(split)
        finally:
            self._loss_scale = probe.scale
            snapshot.restore()
            self.discard()


def divisors(number: int) -> str:
    """The numbers of workers that would do, for an error."""
    return ", ".join(str(value) for value in range(1, number + 1) if number % value == 0)


@cache
def _widen_cross_entropy() -> None:
    """CUDA's autocast rounds the log-probabilities to the logits' type. The host's computes them in float32."""

    def kernel(*args: Any) -> Tensor:
        halves = (torch.float16, torch.bfloat16)
        widened = [item.float() if isinstance(item, Tensor) and item.dtype in halves else item for item in args]
        with torch.autocast("cuda", enabled=False):
            return torch.ops.aten.cross_entropy_loss.default(*widened)

    # In torch 2.11, `register_autocast` fails on torch's own operators.
    torch.library.impl("aten::cross_entropy_loss", "AutocastCUDA", kernel)
