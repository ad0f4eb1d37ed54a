"""Finding out whether a batch may be cut up: the loss is tried on some rows, and on their two halves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from backprop_baseline import splitting as means
from backprop_baseline.sharded import local
from backprop_baseline.snapshot import Snapshot
from es.core.errors import InputError, first_line

_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 2e-2  # relative
# A noisy gap is dismissed once it is within a standard error of zero, and believed once it is far beyond.
_FEW_TRIALS, _MANY_TRIALS, _MOST_TRIALS = 4, 24, 200
_STANDARD_ERRORS = 6
_NO_MEAN = "the loss is no mean over examples along the batch's first dimension"


@contextmanager
def steadied(model: nn.Module) -> Iterator[None]:
    """Without torch's own dropout, and leaving no trace in the modules."""
    parts = list(model.modules())
    snapshot = Snapshot(parts)
    for part in parts:
        if isinstance(part, _DropoutNd | nn.SyncBatchNorm):
            part.eval()
        elif isinstance(part, nn.RNNBase | nn.MultiheadAttention):
            part.dropout = 0.0
    try:
        yield
    finally:
        snapshot.restore()


class _Trial(NamedTuple):
    whole: float
    joined: float  # the halves' mean
    size: float  # of the larger half's loss
    shares: list[float]  # of the halves in that mean


class Probe:
    """`agreed` makes one list of the workers' numbers, where they must all take the same passes."""

    def __init__(self, model: nn.Module, agreed: Callable[[list[float]], list[float]], size: float) -> None:
        self._model = model
        self._agreed = agreed
        self._rounding = 8 * torch.finfo(next(p.dtype for p in model.parameters() if p.is_floating_point())).eps
        self.size = size  # of the largest loss so far. What is left of one that has fallen far may be rounding.

    def objection(self, loss_of: Callable[[slice], Tensor], part: int, count: int, is_first: bool) -> str | None:
        """Why a batch of `count` rows must not be cut into parts of `part`. Else None.

        An untrained model gives nearly one loss for any input, so in the first step the gradients are compared too.
        """
        for half in (max(1, part // 2), part):  # A loss may need groups of rows that only a whole part has.
            try:
                return self._try_halves(loss_of, half, is_first)
            except InputError:
                raise
            except Exception as error:
                cause = first_line(error)
        try:
            with torch.no_grad():
                loss_of(slice(0, count))
        except Exception:  # It needs a part's number of rows, or else the step will raise this again.
            return None
        return f"the loss fails on some of a batch's rows ({cause:.100})"

    def _try_halves(self, loss_of: Callable[[slice], Tensor], half: int, is_first: bool) -> str | None:
        cuts = slice(0, 2 * half), slice(0, half), slice(half, 2 * half)
        gaps: list[float] = []
        while len(gaps) < _MOST_TRIALS:
            if (trial := self._trial(loss_of, cuts)) is None:
                return None
            if not math.isfinite(trial.joined):
                return f"the loss of {half} of a batch's rows is {trial.joined}"
            self.size = max(self.size, trial.size)
            gaps.append(trial.whole - trial.joined)
            gap = abs(statistics.fmean(gaps))
            if gap <= max(_VALUE_TOLERANCE, self._rounding) * self.size + 1e-6:
                break
            error = statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0
            if len(gaps) >= (_MANY_TRIALS if is_first else _FEW_TRIALS) and gap < error:
                break
            if len(gaps) >= _MANY_TRIALS and gap > _STANDARD_ERRORS * error:
                return f"{_NO_MEAN}: {2 * half} rows give {trial.whole:.5g}, and their halves {trial.joined:.5g}"
        assert trial is not None
        if is_first and self._trial(loss_of, cuts) == trial and self._gradients_differ(loss_of, cuts, trial.shares):
            return f"{_NO_MEAN}: {2 * half} rows give another gradient than their halves"
        return None

    def _trial(self, loss_of: Callable[[slice], Tensor], cuts: tuple[slice, ...]) -> _Trial | None:
        """None if there is nothing to compare. The step itself looks at counts, and at what is not finite."""
        whole = loss_of(cuts[0]).item()
        halves = [means.Part(loss_of(cut)) for cut in cuts[1:]]
        both = means.tally(halves)
        if both.total == 0 or (both.uneven and both.mixed):
            return None
        size = max(abs(half.loss.item()) for half in halves if half.count())
        whole, joined, size = self._agreed([whole, both.weighted / both.total, size])
        shares = [half.count() / both.total for half in halves]
        return _Trial(whole, joined, size, shares) if math.isfinite(whole) else None

    def _gradients_differ(
        self, loss_of: Callable[[slice], Tensor], cuts: tuple[slice, ...], shares: list[float]
    ) -> bool:
        """The halves' gradients are taken off the whole's in place, so this needs no more memory than a step."""
        norms = []
        for cut, factor in zip(cuts, [1.0, *(-share for share in shares)], strict=True):
            if factor and (loss := loss_of(cut)).requires_grad:
                (factor * loss).backward()
            squares = [0.0 if p.grad is None else local(p.grad).norm().item() ** 2 for p in self._model.parameters()]
            norms.append(torch.tensor(self._agreed(squares), dtype=torch.float64).sqrt())
        tolerance = max(_GRADIENT_TOLERANCE, self._rounding)
        sizes = torch.maximum(norms[0], norms[1])
        floor = tolerance * sizes.norm()  # One tensor's gradient, or all, may be zero but for rounding.
        return bool((norms[2] > tolerance * sizes.clamp(min=floor) + 1e-5).any())
