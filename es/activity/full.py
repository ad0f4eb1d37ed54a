"""Full probes of one layer: each moves some of its output, and is scored by the change in the losses.

The layer's units are cut into groups. A probe moves one group's units, each by sigma with a sign of its own for every
example. The probes of a round are therefore orthogonal, need only one sign a unit between them, and are exact finite
differences once every unit has its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from es.activity.layers import POOLS, Activation, Layer, Step
from es.activity.probes import Groups, Probes
from es.evaluation.precision import widened

_LAG_COST = 4.0  # see `RowLayout.spread`


class RowLayout(NamedTuple):
    """Which losses depend on which rows of a layer's output. The rows are its vectors of units, in row-major order."""

    interleaved: bool  # rows cycle through the examples, as in [tokens, examples, units]; else each has a run of them
    tokens: str  # a row reaches only its "own" token's loss, those of "later" tokens too, or "all" of its example's

    def suits(self, layer: Layer, clean: Tensor) -> bool:
        """Whether the layer's rows can be laid out so, for the losses `clean` [examples, tokens]."""
        rows, (examples, tokens) = layer.output.numel() // layer.units, clean.shape
        if self.tokens == "all":
            return rows % examples == 0
        return tokens > 2 and rows in (examples * tokens, examples * (tokens + 1))  # The last token may have no loss.

    def gather(self, z: Tensor, layer: Layer, examples: int) -> Tensor:
        """From the shape of the layer's output to [examples, rows, units]."""
        z, units = z.movedim(layer.channel, -1), layer.units
        return z.reshape(-1, examples, units).transpose(0, 1) if self.interleaved else z.reshape(examples, -1, units)

    def scatter(self, rows: Tensor, layer: Layer) -> Tensor:
        """The inverse of `gather`."""
        rows = rows.transpose(0, 1) if self.interleaved else rows
        return rows.reshape(layer.output.movedim(layer.channel, -1).shape).movedim(-1, layer.channel)

    def spread(self, changes: Tensor, rows: int, probes: int) -> Tensor:
        """From changes in loss [..., tokens] to each row's score [..., rows], or [..., 1] if all have the same.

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


class FullProbes:
    """One generation's probes of a layer. They enter the pass at the output of the step `entry`.

    With `shortcut`, that is after the activation functions that alone read the layer, and a dense layer after those.
    These are then run once for all probes.
    """

    def __init__(self, layer: Layer, layout: RowLayout, shortcut: bool, probes: Probes, clean: Tensor) -> None:
        self.layer = layer
        self.layout = layout
        self.entry: Step = layer
        self._probes = probes
        self._examples, self._tokens = len(clean), 1 if layout.tokens == "all" else clean.shape[1]
        self._losses = clean.numel()
        self._output = widened(layer.output)
        self._activations: list[Activation] = []
        self._dense: Layer | None = None
        self._directions: dict[int, Tensor] = {}  # of the latest round
        self._changes: dict[int, Tensor] = {}  # likewise
        while shortcut and self._dense is None:
            reader = self.entry.only_reader
            if isinstance(reader, Activation) and (reader.function not in POOLS or layer.channel == 1):
                self._activations.append(reader)
            elif isinstance(reader, Layer) and reader.dense and (layer.channel == -1 or reader.input.ndim == 2):
                self._dense = reader
            else:
                break
            self.entry = reader
        self.allot(1)

    def allot(self, count: int) -> None:
        """Use about `count` probes: as many groups as that allows, and then more rounds if they can add anything."""
        self.groups = Groups.of(self.layer.units, count)
        has_one_row = self._output.numel() == self._examples * self.layer.units or self.layout.tokens == "own"
        self.rounds = 1 if has_one_row else max(1, count // self.groups.number)
        self.shape = torch.Size((self.rounds, self.groups.number, self._examples, self._tokens))  # of all their scores

    def moved(self, round: int) -> Tensor:
        """The layer's own output, with every unit moved at once."""
        return torch.add(self._output, self._direction(round), alpha=self._probes.sigma)

    def probed(self, round: int, groups: range) -> Tensor:
        """The output of `entry` under each of some probes: [len(groups), *shape]."""
        if round not in self._changes:
            self._changes = {round: self._change(round)}
        change, picked = self._changes[round], slice(groups.start, groups.stop)
        clean = widened(self.entry.output)
        if self._dense is not None:  # Each probe touches only its own columns, so together they cost one product.
            columns = self._grouped(self._dense.matrix)[picked].mT.to(clean.dtype)
            with torch.autocast(clean.device.type, enabled=False):
                out = torch.baddbmm(clean.reshape(-1, clean.shape[-1]), change[picked], columns)
            return out.view(len(groups), *clean.shape)
        group = torch.arange(self.layer.units, device=clean.device) // self.groups.width
        mask = (group == torch.arange(groups.start, groups.stop, device=clean.device).unsqueeze(1)).to(clean.dtype)
        shape = [len(groups), *[1] * clean.ndim]
        shape[2 if self.layer.channel == 1 else -1] = self.layer.units
        out = clean.new_empty_strided((len(groups), *clean.shape), (clean.numel(), *clean.stride()))
        return torch.addcmul(clean, mask.view(shape), change, out=out)

    def gradient(self, changes: Tensor) -> Tensor:
        """Of the mean loss at the layer's output, from the probes' `changes` in the losses, which have `shape`."""
        layer, layout = self.layer, self.layout
        rows = self._output.numel() // (self._examples * layer.units)
        slopes = changes.to(self._output) / (self._probes.sigma * self.rounds * self._losses)
        scores = layout.spread(slopes, rows, self._probes.number)

        def term(round: int) -> Tensor:
            by_unit = scores[round].permute(1, 2, 0).unsqueeze(3).expand(-1, -1, -1, self.groups.width).flatten(2)
            return layout.gather(self._direction(round), layer, self._examples) * by_unit[..., : layer.units]

        return layout.scatter(reduce(Tensor.add_, map(term, reversed(range(self.rounds)))), layer)

    def _direction(self, round: int) -> Tensor:
        """The signs, with 0 for units that cannot matter."""
        if round not in self._directions:
            channel = self.layer.channel
            signs = self._probes.signs(self.layer.index, round, self._output.movedim(channel, -1)).movedim(-1, channel)
            self._directions = {round: signs.mul_(self._live) if self._activations else signs}
        return self._directions[round]

    @cached_property
    def _live(self) -> Tensor:
        """1 for the units that win their pools, and that end differently when moved up and down; else 0.

        The others' estimates would be noise and nothing else.
        """
        z, sigma = self._output, self._probes.sigma
        winners, high, low = [], z + sigma, z - sigma
        for place, activation in enumerate(self._activations):
            if activation.function in POOLS:
                pooled, index = activation(_through(self._activations[:place], z), return_indices=True)
                winners.append((high, index.flatten(2)))
                high, low = (side.flatten(2).gather(2, winners[-1][1]).view(pooled.shape) for side in (high, low))
            else:
                high, low = activation(high), activation(low)
        mask = high.sub_(low).abs_().sign_()
        for like, index in reversed(winners):
            mask = torch.zeros_like(like).flatten(2).scatter_(2, index, mask.flatten(2)).view(like.shape)
        return mask

    def _change(self, round: int) -> Tensor:
        """What moving every unit at once does to the last activation's output."""
        if self._activations:
            clean = self._activations[-1].output
            if clean.dtype != self._output.dtype:  # Its rounding would hide the change.
                clean = _through(self._activations, self._output)
            change = _through(self._activations, self.moved(round)).sub_(clean)
        else:
            change = self._direction(round) * self._probes.sigma
        return change if self._dense is None else self._grouped(change).contiguous()

    def _grouped(self, values: Tensor) -> Tensor:
        """[..., units] as [groups, rows, units of a group]."""
        return self.groups.split(values).reshape(-1, *self.groups).transpose(0, 1)


def _through(activations: Sequence[Activation], x: Tensor) -> Tensor:
    for activation in activations:
        x = activation(x)
    return x
