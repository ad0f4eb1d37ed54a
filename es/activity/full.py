"""One layer's probes in one generation.

The layer's units are cut into groups. A probe moves one group's units, each by sigma with a sign of its own for every
example. The probes of a round are therefore orthogonal, need only one sign a unit between them, and are exact finite
differences once every unit has its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.activity import layers as gates
from es.activity.layers import Layer
from es.activity.probes import Groups, Probes
from es.activity.record import Trace
from es.core.noise.philox import Key, Stream
from es.evaluation.precision import widened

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


class Route(NamedTuple):
    """How a layer is probed, as trials have found."""

    layout: Layout
    shortcut: bool  # past its gates, and the dense layer after them
    batched: bool
    taped: bool = False  # its passes follow the tape, and run none of the user's code


class Site:
    """The layer of step `index`. Probes enter the pass at step `entry`, which may be later."""

    def __init__(self, trace: Trace, index: int, route: Route, probes: Probes, examples: int) -> None:
        self.index, self.route, self.entry = index, route, index
        self._steps, self._probes, self._examples = trace.steps, probes, examples
        self._step = step = trace.steps[index]
        assert isinstance(step.call, Layer)
        self._layer = step.call
        self._output = widened(step.output)
        self._units = step.output.shape[self._layer.channel]
        self._gates: list[gates.Gate] = []
        self._dense: Layer | None = None
        self._kept: dict[int, Tensor] = {}
        self._live: Tensor | None = None
        self._change: tuple[int, Tensor] | None = None
        if route.shortcut:
            self._follow()
        self.allot(probes.number)

    def _follow(self) -> None:
        """Go on while one call alone reads the output, and it keeps the groups apart or is linear in them."""
        while (reader := self._steps[self.entry].only_reader) is not None and self._dense is None:
            call = self._steps[reader].call
            if isinstance(call, gates.Gate) and (call.function not in gates.POOLS or self._layer.channel == 1):
                self._gates.append(call)
            elif isinstance(call, Layer) and call.dense and (self._layer.channel == -1 or call.input.ndim == 2):
                self._dense = call
            else:
                return
            self.entry = reader

    def allot(self, count: int) -> None:
        """Use about `count` probes: as many groups as that allows, and then more rounds if they can add anything."""
        self._groups = Groups.of(self._units, count)
        self.groups = self._groups.number
        alone = self._step.output.numel() == self._examples * self._units or self.route.layout.tokens == "own"
        self.rounds = 1 if alone else max(1, count // self.groups)

    def _direction(self, round: int) -> Tensor:
        """The signs, with 0 for units that cannot matter."""
        if round not in self._kept:
            z, channel = self._output, self._layer.channel
            signs = self._probes.signs(self.index, round, z.movedim(channel, -1)).movedim(-1, channel)
            if self._gates:
                self._live = gates.live(self._gates, z, self._probes.sigma) if self._live is None else self._live
                signs = signs.mul_(self._live)
            self._kept = {round: signs}
        return self._kept[round]

    def probed(self, round: int, groups: range) -> Tensor:
        """The output of step `entry` under each of some probes: [len(groups), *shape]."""
        if self._change is None or self._change[0] != round:
            self._change = round, self._gated_change(round)
        change, picked = self._change[1], slice(groups.start, groups.stop)
        clean = widened(self._steps[self.entry].output)
        if self._dense is not None:  # Each probe touches only its own columns, so together they cost one product.
            columns = self._grouped(self._dense.matrix)[picked].mT.to(clean.dtype)
            with torch.autocast(clean.device.type, enabled=False):
                out = torch.baddbmm(clean.reshape(-1, clean.shape[-1]), change[picked], columns)
            return out.view(len(groups), *clean.shape)
        group = torch.arange(self._units, device=clean.device) // self._groups.width
        mask = (group == torch.arange(groups.start, groups.stop, device=clean.device).unsqueeze(1)).to(clean.dtype)
        shape = [len(groups), *[1] * clean.ndim]
        shape[2 if self._layer.channel == 1 else -1] = self._units
        out = clean.new_empty_strided((len(groups), *clean.shape), (clean.numel(), *clean.stride()))
        return torch.addcmul(clean, mask.view(shape), change, out=out)

    def unrouted(self) -> Tensor:
        """The reference for `probed` when there is one group: the layer's own output, moved. [1, *shape]."""
        return self._output.clone().add_(self._direction(0), alpha=self._probes.sigma).unsqueeze(0)

    def _gated_change(self, round: int) -> Tensor:
        """What moving every unit at once does to the last gate's output."""
        z, sigma = self._output, self._probes.sigma
        if self._gates:
            clean = self._steps[self.entry].output if self._dense is None else self._dense.input
            if clean.dtype != z.dtype:  # Its rounding would hide the change.
                clean = gates.through(self._gates, z)
            change = gates.through(self._gates, torch.add(z, self._direction(round), alpha=sigma)).sub_(clean)
        else:
            change = self._direction(round) * sigma
        return change if self._dense is None else self._grouped(change).contiguous()

    def _grouped(self, values: Tensor) -> Tensor:
        """[..., units] as [groups, rows, units of a group]."""
        return self._groups.split(values).reshape(-1, *self._groups).transpose(0, 1)

    def credit(self, changes: Tensor, losses: int) -> Tensor:
        """For the mean of `losses` values, from the changes in them: [rounds, groups, examples, tokens]."""
        layer, layout, z = self._layer, self.route.layout, self._output
        changes = changes.to(z)
        rows = z.numel() // (self._examples * self._units)
        credit = layout.spread(changes / (self._probes.sigma * self.rounds * losses), rows, self._probes.number)
        total = None
        for round in reversed(range(self.rounds)):
            each = credit[round].permute(1, 2, 0).unsqueeze(3).expand(-1, -1, -1, self._groups.width).flatten(2)
            term = layout.gather(self._direction(round), layer.channel, self._examples) * each[..., : self._units]
            total = term if total is None else total.add_(term)
        assert total is not None
        return layout.scatter(total, layer.channel, z)
