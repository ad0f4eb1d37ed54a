"""Cutting a batch into parts, for workers and microbatches, so that the step stays that of the whole batch.

That works if the loss is a mean. Parts with equal rows can be means over unequal counts, such as of tokens that are
not padding, so each part is weighted by its count. `Splitter` decides how a batch is cut, `PartLoss` reads the count
from the autograd graph, and `MeanProbe` tests that the loss is a mean at all.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from backprop_baseline.shards import local
from es.core.batches import row_count, rows_of
from es.core.errors import InputError, first_line
from es.core.protocols import Loss, Objective
from es.distributed.transport import Transport

_MEAN_REDUCTION = 1  # in torch's numbering
_SCALINGS = ("NegBackward0", "MulBackward0", "MulBackward1", "ToCopyBackward0", "CloneBackward0")

_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 2e-2  # relative
# A noisy gap is dismissed once it is within a standard error of zero, and believed once it is far beyond.
_FEW_TRIALS, _MANY_TRIALS, _MOST_TRIALS = 4, 24, 200
_STANDARD_ERRORS = 6
_NO_MEAN = "the loss is no mean over examples along the batch's first dimension"


class CannotSplit(BaseException):
    """Says why the cut changes the step. All workers raise it together. It is no Exception, which a loss may catch."""


@dataclass(frozen=True)
class Split:
    """A global batch, cut into `shares` for the workers, and each share into `microbatches`."""

    batch: Any
    shares: int = 1
    microbatches: int = 1
    size: int = 1  # its rows, which are counted only if it is to be cut
    is_list: bool = False  # of dicts, for an objective that gives each of them one value

    @property
    def parts(self) -> int:
        return self.shares * self.microbatches

    @property
    def part_size(self) -> int:
        return self.size // self.parts

    def rows(self, start: int, length: int) -> Any:
        if self.parts == 1:
            return self.batch
        cut = slice(start, start + length)
        return self.batch[cut] if self.is_list else rows_of(self.batch, cut, self.size)

    def microbatch(self, data_rank: int, index: int) -> Any:
        place = data_rank % self.shares * self.microbatches + index
        return self.rows(place * self.part_size, self.part_size)


class Splitter:
    """Cuts each batch into `shares` of `microbatches`, where it may. Its methods decide alike on all workers.

    If a cut would change the step, every worker takes the whole batch. Microbatches and pipelines are there to save
    memory, so they are refused instead.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, group: Transport, shares: int, microbatches: int, is_pipeline: bool
    ) -> None:
        self._norms = {name: part for name, part in model.named_modules() if isinstance(part, _BatchNorm)}
        self._takes_lists = isinstance(loss, Objective) and loss.has_example_losses
        self._group = group
        self._shares, self._microbatches, self._is_pipeline = shares, microbatches, is_pipeline
        # What cuts up a worker's own rows, if anything does. Even a pipeline with one microbatch runs its layers twice.
        self._cutter = "a pipeline" if is_pipeline else f"microbatches={microbatches}" if microbatches > 1 else None
        self._said: set[str] = set()
        self.fallback_reason: str | None = None  # why no batch is shared out any more

    @property
    def shares_out(self) -> bool:
        return self.fallback_reason is None and self._batch_norm() is None

    def split(self, batch: Any, is_first: bool) -> Split:
        """The first batch must divide. A later one, such as an epoch's last, is cut as it can be."""
        if (name := self._batch_norm()) is not None:
            self._refuse_or_warn(
                f"the batch norm {name!r} needs all rows, unlike a group norm or one in eval mode"
                + ("" if self._cutter else ". On GPUs, nn.SyncBatchNorm would work too")
            )
        shares, microbatches = self._shares if self.shares_out else 1, self._microbatches
        if (parts := shares * microbatches) == 1:
            return Split(batch)
        is_list = self._takes_lists and isinstance(batch, list) and all(isinstance(row, Mapping) for row in batch)
        if (size := len(batch) if is_list else row_count(batch)) is None:
            raise InputError("to be shared out or cut into microbatches, a batch needs tensors with a row an example")
        if size % parts and (is_first or self._is_pipeline):
            nearest = sorted({max(parts, size - size % parts), size - size % parts + parts})
            raise InputError(
                f"a batch of {size} does not divide into {shares} shares of {microbatches} microbatches: "
                f"use {' or '.join(map(str, nearest))}"
            )
        if size % parts:
            shares = 1 if size % shares else shares
            rows = size // shares
            microbatches = next((number for number in range(microbatches, rows) if rows % number == 0), rows)
        return Split(batch, shares, microbatches, size, is_list)

    def fall_back(self, reason: str) -> None:
        """From now on every worker takes the whole batch."""
        if self.fallback_reason is not None and not self._cutter:
            raise InputError("the workers' losses use different parameters for the same rows: use ddp or zero1")
        self._refuse_or_warn(reason)
        self.fallback_reason = reason

    def review(self, changed: dict[str, list[int]], has_drawn: bool, must_agree: bool) -> None:
        """Look at what the passes of a step did besides gradients, and raise `CannotSplit` if need be. A collective.

        `changed` has the checksums of the buffers that they changed, in which the workers perhaps `must_agree`.
        """
        buffers, draws = zip(*self._group.gather_values([changed, has_drawn]), strict=True)
        for name in sorted(set().union(*buffers)):
            if self._cutter:
                raise CannotSplit(f"each forward pass changes the buffer {name}")
            if must_agree and any(own.get(name) != changed.get(name) for own in buffers):
                raise CannotSplit(f"the buffer {name} follows the rows that it sees")
        if self._cutter and any(draws):
            self._warn(f"with {self._cutter}, dropout and other noise have the same distribution but other values")

    def _batch_norm(self) -> str | None:
        """The name of one that would take its statistics from a part of the batch."""
        for name, norm in self._norms.items():
            spans_workers = isinstance(norm, nn.SyncBatchNorm) and not self._cutter
            if (norm.training and not spans_workers) or norm.running_mean is None:
                return name
        return None

    def _refuse_or_warn(self, reason: str) -> None:
        if self._cutter:
            way_out = "use zero3" if self._is_pipeline else "save memory with recompute"
            raise InputError(f"{self._cutter} would change the result, as {reason}. Change that, or {way_out} instead")
        if self._shares > 1:
            self._warn(f"every worker takes the whole batch, so more workers are no faster, as {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._group.notify(message)


def _divisors(node: Any, depth: int = 32) -> list[Any]:
    """What each term of a scalar was divided by, looking `depth` operations back from its node in the graph."""
    if node is None or depth == 0:
        return [1]
    name = node.name()
    inputs = [source for source, _ in node.next_functions if source is not None]
    if name == "MeanBackward0" and node._saved_self_sym_sizes:
        return [math.prod(node._saved_self_sym_sizes)]
    if name in ("NllLossBackward0", "NllLoss2DBackward0") and node._saved_reduction == _MEAN_REDUCTION:
        return [node._saved_total_weight.detach()]
    if name in ("DivBackward0", "DivBackward1") and inputs == [node.next_functions[0][0]]:
        return [abs(divisor * node._saved_other) for divisor in _divisors(inputs[0], depth - 1)]
    if name in ("AddBackward0", "SubBackward0", "MeanBackward0") or (name in _SCALINGS and len(inputs) == 1):
        return [divisor for source in inputs for divisor in _divisors(source, depth - 1)]
    return [1]


class PartLoss(NamedTuple):
    """The loss of one part. Its fields may be tensors, as reading them before the backward pass would stall a GPU."""

    value: Any
    weight: Any  # the count that it is a mean over
    is_mixed: Any = False  # whether it adds terms with different counts

    @classmethod
    def of(cls, loss: Tensor) -> PartLoss:
        """Call it before the backward pass, which frees what it reads."""
        first, *others = _divisors(loss.grad_fn)
        weight = sum(others, first) / (len(others) + 1) if others else first
        return cls(loss.detach(), weight, sum(other != first for other in others))


def joined_loss(parts: Sequence[PartLoss]) -> float:
    """The loss of all the parts' rows. A part may be all padding, with a weight of 0 and a loss of NaN."""
    if any(part.is_mixed for part in parts) and len({part.weight for part in parts}) > 1:
        raise CannotSplit("the loss adds terms that are means over different counts, which vary within the batch")
    total = sum(part.weight for part in parts)
    return sum(part.value * part.weight for part in parts if part.weight) / total if total else math.nan


@dataclass
class MeanProbe:
    """Tests that a loss is a mean over examples, by comparing some rows with their two halves."""

    model: nn.Module
    loss_of: Callable[[int, int], Tensor]  # of some rows, given the first one and their number
    agreed: Callable[[list[float]], list[float]]  # one list for all workers, if they must take the same passes
    is_first: bool  # An untrained model gives nearly one loss for any input, so then the gradients are compared too.
    scale: float  # the largest loss so far. What is left of one that has fallen far may be rounding.

    def failure(self, split: Split) -> str | None:
        """Why the batch must not be cut so, or None."""
        for half in (max(1, split.part_size // 2), split.part_size):  # A loss may need all the rows of a part.
            try:
                return self._compare(half)
            except InputError:
                raise
            except CannotSplit:  # Each step looks at the counts itself.
                return None
            except Exception as error:
                cause = first_line(error)
        try:
            with torch.no_grad():
                self.loss_of(0, split.size)
        except Exception:  # It needs exactly a part's number of rows, or else the step will raise this again.
            return None
        return f"the loss fails on some of a batch's rows ({cause:.100})"

    def _compare(self, half: int) -> str | None:
        rounding = 8 * torch.finfo(next(p.dtype for p in self.model.parameters() if p.is_floating_point())).eps
        gaps: list[float] = []
        while len(gaps) < _MOST_TRIALS:
            whole, joined, larger, share = trial = self._trial(half)
            if not math.isfinite(whole):  # The step will say so, unless these rows are only padding.
                return None
            if not math.isfinite(joined):
                return f"the loss of {half} of a batch's rows is {joined}"
            self.scale = max(self.scale, larger)
            gaps.append(whole - joined)
            gap = abs(statistics.fmean(gaps))
            error = statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0
            if gap <= max(_VALUE_TOLERANCE, rounding) * self.scale + 1e-6:
                break
            if len(gaps) >= (_MANY_TRIALS if self.is_first else _FEW_TRIALS) and gap < error:
                break
            if len(gaps) >= _MANY_TRIALS and gap > _STANDARD_ERRORS * error:
                return f"{_NO_MEAN}: {2 * half} rows give {whole:.5g}, and their halves {joined:.5g}"
        if self.is_first and self._trial(half) == trial and self._gradients_differ(half, share, rounding):
            return f"{_NO_MEAN}: {2 * half} rows give another gradient than their halves"
        return None

    def _trial(self, half: int) -> list[float]:
        """The loss of twice `half` rows, the halves' joined loss, the size of their larger, and the first's share."""
        whole = self.loss_of(0, 2 * half).item()
        halves = [PartLoss(*map(float, PartLoss.of(self.loss_of(start, half)))) for start in (0, half)]
        larger = max((abs(one.value) for one in halves if one.weight), default=0)
        share = halves[0].weight / (sum(one.weight for one in halves) or 1)
        return self.agreed([whole, joined_loss(halves), larger, share])

    def _gradients_differ(self, half: int, share: float, rounding: float) -> bool:
        """The halves' gradients are taken off the whole's in place, so this needs no more memory than a step."""
        norms = []
        for start, length, factor in ((0, 2 * half, 1.0), (0, half, -share), (half, half, share - 1)):
            if factor and (loss := self.loss_of(start, length)).requires_grad:
                (factor * loss).backward()
            squares = [0.0 if p.grad is None else local(p.grad).norm().item() ** 2 for p in self.model.parameters()]
            norms.append(torch.tensor(self.agreed(squares), dtype=torch.float64).sqrt())
        tolerance = max(_GRADIENT_TOLERANCE, rounding)
        sizes = torch.maximum(norms[0], norms[1])
        floor = tolerance * sizes.norm()  # One tensor's gradient, or all, may be zero but for rounding.
        return bool((norms[2] > tolerance * sizes.clamp(min=floor) + 1e-5).any())
