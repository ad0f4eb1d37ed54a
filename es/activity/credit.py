"""Which losses answer for which rows of a layer's output. This is measured, since shapes alone cannot tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from es.noise.philox import Key, Stream

_UNMOVED = 1e-4  # of the largest change
_LAG_COST = 4.0  # see `Layout.spread`


class Layout(NamedTuple):
    """The rows of an output are its vectors of units, in row-major order."""

    interleaved: bool  # rows cycle through the examples, as in [tokens, examples, units]; else each has a run of them
    tokens: str  # a row reaches only its "own" token's loss, those of "later" tokens too, or "all" of its example's

    def gather(self, z: Tensor, channel: int, examples: int) -> Tensor:
        """[examples, rows, units]."""
        z = z.movedim(channel, -1)
        units = z.shape[-1]
        return z.reshape(-1, examples, units).transpose(0, 1) if self.interleaved else z.reshape(examples, -1, units)

    def scatter(self, rows: Tensor, channel: int, like: Tensor) -> Tensor:
        """The inverse of `gather`."""
        rows = rows.transpose(0, 1) if self.interleaved else rows
        return rows.reshape(like.movedim(channel, -1).shape).movedim(-1, channel)

    def spread(self, changes: Tensor, rows: int, probes: int) -> Tensor:
        """From changes in loss [..., tokens] to each row's credit [..., rows], or [..., 1] if all have the same.

        A later token's loss moves mostly for reasons of its own, so it counts for `probes / (probes + c lag^2)`.
        That gives up some of the gradient for far less noise, and the bias vanishes as probes grow.
        """
        tokens = changes.shape[-1]
        if self.tokens == "all":
            return changes
        if self.tokens == "own":
            return torch.nn.functional.pad(changes, (0, rows - tokens))
        lag = torch.arange(tokens).unsqueeze(1) - torch.arange(rows)
        return changes @ ((lag >= 0) * probes / (probes + _LAG_COST * lag.square())).to(changes)


def measure(z: Tensor, channel: int, clean: Tensor, losses_with: Callable[[Tensor], Tensor]) -> Layout | None:
    """Shake some examples' rows hard, and see which of the losses `clean` [examples, tokens] move.

    None if other examples' losses do, as they will behind a batch norm or if all examples share the output.
    """
    examples, tokens = clean.shape
    rows, rest = divmod(z.numel() // z.shape[channel], examples)
    if rest:
        return None
    key = Key(0, Stream.PROBES, parameter=2**32)
    chosen = torch.from_numpy(key.permutation(examples) % 2 == 0).to(clean.device)
    size = float(z.nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    noise = torch.from_numpy(key.words(0, z.numel()) / 2.0**63 - 1).to(z).view(examples, rows, -1) * 2 * size

    def moved(layout: Layout, where: Tensor) -> Tensor:
        shaken = z.clone().add_(layout.scatter(noise * where.to(z.device), channel, z))
        change = (losses_with(shaken).view_as(clean) - clean).abs().nan_to_num(1e30, 1e30) * clean.isfinite()
        return change > _UNMOVED * change.max()

    for layout in (Layout(False, "all"), Layout(True, "all"))[: 1 + (rows > 1)]:
        if moved(layout, chosen[:, None, None])[~chosen].any():
            continue
        if tokens > 2 and rows in (tokens, tokens + 1):  # a language model's last token may have no loss
            middle = tokens // 2
            reached = moved(layout, (torch.arange(rows) == middle)[:, None]).any(0)
            if reached.any() and not reached[:middle].any():
                return layout._replace(tokens="later" if reached[middle + 1 :].any() else "own")
        return layout
    return None
