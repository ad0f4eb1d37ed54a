"""Which losses answer for which rows of a layer's output. This is measured, since shapes alone cannot tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.core.noise.philox import Key, Stream

_UNMOVED = 1e-4  # of the largest change
_LAG_COST = 4.0  # see `Layout.spread`


class Layout(NamedTuple):
    """The rows of an output are its vectors of units, in row-major order."""

    interleaved: bool  # rows cycle through the examples, as in [tokens, examples, units]; else each has a run of them
    tokens: str  # a row reaches only its "own" token's loss, those of "later" tokens too, or "all" of its example's

    def suits(self, rows: int, clean: Tensor) -> bool:
        """Whether so many rows in all can be laid out so, for the losses `clean` [examples, tokens]."""
        examples, tokens = clean.shape
        if self.tokens == "all":
            return rows % examples == 0
        return tokens > 2 and rows in (examples * tokens, examples * (tokens + 1))  # The last token may have no loss.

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


class Trial:
    """Shakes some rows of a layer's output `z` hard, to see which of the losses `clean` [examples, tokens] move."""

    def __init__(
        self, z: Tensor, channel: int, clean: Tensor, losses_with: Callable[[Tensor], Tensor], generation: int
    ) -> None:
        self._z, self._channel, self._clean, self._losses_with = z, channel, clean, losses_with
        self._key = Key(0, Stream.PROBES, generation, parameter=2**32)  # One choice of examples may hide a mixing.
        self._all_rows = z.numel() // z.shape[channel]
        self._rows = self._all_rows // len(clean)  # of an example
        self._chosen = torch.from_numpy(self._key.permutation(len(clean)) % 2 == 0).to(clean.device)
        self._middle = clean.shape[1] // 2

    def layout(self) -> Layout | None:
        """None if other examples' losses move, as they will behind a batch norm or if all examples share the output."""
        for layout in (Layout(False, "all"), Layout(True, "all"))[: 1 + (self._rows > 1)]:
            if not (layout.suits(self._all_rows, self._clean) and self.bears_out(layout)):
                continue
            if (by_token := layout._replace(tokens="own")).suits(self._all_rows, self._clean):
                reached = self._moved(by_token).any(0)
                if reached.any() and not reached[: self._middle].any():
                    return layout._replace(tokens="later") if reached[self._middle + 1 :].any() else by_token
            return layout
        return None

    def bears_out(self, layout: Layout) -> bool:
        """Whether only those losses move that the layout allows. It takes one pass."""
        moved = self._moved(layout)
        allowed = {"all": slice(None), "later": slice(self._middle, None), "own": slice(self._middle, self._middle + 1)}
        moved[:, allowed[layout.tokens]] &= ~self._chosen[:, None]
        return not moved.any()

    def _moved(self, layout: Layout) -> Tensor:
        """Shakes half of the examples: all their rows, or if the layout is by token, the middle one."""
        z, clean = self._z, self._clean
        size = float(z.nan_to_num(0, 0, 0).square_().mean()) ** 0.5 or 1.0
        by_unit = (self._key.words(0, self._rows * z.shape[self._channel]) / 2.0**63 - 1).reshape(self._rows, -1)
        if layout.tokens != "all":
            by_unit[np.arange(self._rows) != self._middle] = 0
        noise = self._chosen[:, None, None].to(z) * torch.from_numpy(2 * size * by_unit).to(z)
        shaken = z.clone().add_(layout.scatter(noise, self._channel, z))
        change = (self._losses_with(shaken).view_as(clean) - clean).abs().nan_to_num(1e30, 1e30) * clean.isfinite()
        return change > _UNMOVED * change.max()
