"""One layer's probes in one generation.

The layer's units are cut into groups. A probe moves one group's units, each by sigma with a sign of its own for every
example. The probes of a round are therefore orthogonal, need only one sign a unit between them, and are exact finite
differences once every unit has its own.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from es.activity import gates
from es.activity.credit import Layout
from es.activity.layers import Layer
from es.activity.probes import Groups, Probes
from es.activity.trace import Trace
from es.evaluation.precision import widened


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
