"""Full probes of one layer: each moves some of its output, and is scored by the change in the losses.

The layer's units are cut into groups. A probe moves one group's units, each by sigma with a sign of its own for every
example. The probes of a round are therefore orthogonal, need only one sign a unit between them, and are exact finite
differences once every unit has its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from es.activity.layers import LAYERS, Layer, Node
from es.activity.probes import Groups, Probes
from es.activity.rules import POOLS, is_elementwise
from es.activity.tape import Tape, aten, nll_loss
from es.core.batches import tensors_in
from es.evaluation.calls import outcome
from es.evaluation.precision import Widening, widened
from es.evaluation.vmap.batched import CallMode
from es.evaluation.vmap.chunk import Chunk, eagerly, without_vmap_warnings
from es.evaluation.vmap.rules.layers import scaled_dot_product_attention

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
            return F.pad(changes, (0, rows - tokens))
        lag = torch.arange(tokens).unsqueeze(1) - torch.arange(rows)
        return changes @ ((lag >= 0) * probes / (probes + _LAG_COST * lag.square())).to(changes)


@dataclass
class Passes:
    """Runs probes on to the loss, in float32. They enter the pass as the outputs `probed` [probes, ...] of a call.

    Either the tape is rerun for all probes at once, under vmap, or the user's loss is called in a loop.
    """

    tape: Tape
    clean: Tensor  # its losses: [examples, tokens]
    loss: Callable[[], Callable[[], Any]]  # gives one call of the loss from a clean slate
    _offsets: dict[tuple[Node, bool], Tensor] = field(default_factory=dict)

    def rerun(self, entry: Node, probed: Tensor) -> Tensor | None:
        """[probes, examples, tokens], or None if vmap cannot run what follows, or the tape does not show it all."""
        found = outcome(partial(self._losses, entry, probed, is_loop=False))
        return None if isinstance(found, Exception) else found

    def loop(self, entry: Node, probed: Tensor) -> Tensor:
        """[probes, examples, tokens], for any loss. `entry` must be a layer."""
        return self._losses(entry, probed, is_loop=True)

    def _losses(self, entry: Node, probed: Tensor, is_loop: bool) -> Tensor:
        def run(outputs: Tensor) -> Tensor:
            with in_float32(self.tape), eagerly(), without_vmap_warnings():
                if is_loop:
                    found = torch.stack([self._called(entry, output) for output in outputs])
                else:
                    found = torch.vmap(partial(self._from_the_tape, entry, len(outputs)), randomness="same")(outputs)
            return found.detach().to(self.clean).reshape(-1, *self.clean.shape)

        # The clean pass rounded in another way if it had half precision, or if its tape has decomposed a kernel.
        if not (self.tape.has_halves or (is_loop and self.tape.has_decomposed)):
            return run(probed)
        if (entry, is_loop) not in self._offsets:
            self._offsets[entry, is_loop] = self.clean - run(widened(entry.output).clone()[None])
        return run(probed) + self._offsets[entry, is_loop]

    def _from_the_tape(self, entry: Node, probes: int, output: Tensor) -> Tensor:
        """Only the calls that follow from the probe are made. One that reads a tensor in Python raises under vmap."""
        result, later = self.tape.result, self.tape.nodes[entry.place + 1 :]
        if result is None:
            raise TypeError("the loss returned no tensor")
        moved = {id(entry.outputs[0].tensor): output}
        last_reads = {id(operand.tensor): node for node in later for operand in node.operands}
        last_reads.pop(id(result.tensor), None)
        for node in later:
            keys = [id(operand.tensor) for operand in node.operands]
            if moved.keys().isdisjoint(keys):
                continue
            function = node.function
            if function in (aten.view.default, aten._unsafe_view.default):  # Under vmap, the strides may allow none.
                function = torch.reshape
            elif function is aten.nll_loss_forward.default and node.outputs[0].tensor.ndim == 1:
                function = nll_loss
            elif node.random_state is not None:
                torch.set_rng_state(node.random_state)
                function = partial(scaled_dot_product_attention, Chunk(None, range(probes)))
            made = node.again(lambda operand: moved.get(id(operand.tensor), operand.value), function)
            moved.update(zip((id(output.tensor) for output in node.outputs), tensors_in(made), strict=False))
            for key in keys:
                if last_reads.get(key) is node:
                    moved.pop(key, None)
        return moved.get(id(result.tensor), result.value)

    def _called(self, entry: Node, output: Tensor) -> Tensor:
        """The layers before `entry` give their recorded outputs, and all else runs as it is written."""
        assert isinstance(entry, Layer)
        waiting = self.tape.layers[entry.index :: -1]

        def on_call(func: Any, args: Any, kwargs: Any) -> Any:
            if not waiting or func is not waiting[-1].function or self.tape.as_layer(func, args, kwargs) is None:
                return func(*args, **kwargs)
            layer = waiting.pop()
            return output if layer is entry else widened(layer.output).clone()  # The user's code may write to it.

        loss = self.loss()
        with CallMode(on_call):
            value = loss()
        return torch.as_tensor(value).reshape(-1)


@contextmanager
def in_float32(tape: Tape) -> Iterator[None]:
    """Around passes whose differences are wanted, since half precision would round those away."""
    with tape.space.without_autocast(), ExitStack() as modes:
        if tape.has_halves:
            modes.enter_context(Widening())
            modes.enter_context(CallMode(_widen_layers))
        yield


def _widen_layers(func: Any, args: Any, kwargs: Any) -> Any:
    """A convolution, a batch norm and attention compare their operands' types before `Widening` sees them."""
    if func in LAYERS or func is F.scaled_dot_product_attention:
        args, kwargs = tree_map(widened, (args, kwargs))
    return func(*args, **kwargs)


class LayerPlan(NamedTuple):
    """How a layer's probes are run and scored."""

    layout: RowLayout
    shortcut: bool  # whether they skip the calls that alone read the layer, which then run once for all probes
    is_loop: bool  # whether the tape cannot be rerun for them


class FullProbes:
    """One generation's probes of a layer. They enter the pass at the output of the call `entry`."""

    def __init__(self, layer: Layer, plan: LayerPlan, probes: Probes, passes: Passes) -> None:
        clean = passes.clean
        self.layer = layer
        self.plan = plan
        self._probes = probes
        self._examples, self._tokens = len(clean), 1 if plan.layout.tokens == "all" else clean.shape[1]
        self._losses = clean.numel()
        self._output = widened(layer.output)
        self._activations, self._dense = _skippable(layer, passes.tape) if plan.shortcut else ([], None)
        self.entry = self._dense or [layer, *self._activations][-1]
        self._directions: dict[int, Tensor] = {}  # of the latest round
        self._changes: dict[int, Tensor] = {}  # likewise
        self.allot(1)

    def allot(self, count: int) -> None:
        """Use about `count` probes: as many groups as that allows, and then more rounds if they can add anything."""
        self.groups = Groups.of(self.layer.units, count)
        has_one_row = self._output.numel() == self._examples * self.layer.units or self.plan.layout.tokens == "own"
        self.rounds = 1 if has_one_row else max(1, count // self.groups.number)
        self.shape = torch.Size((self.rounds, self.groups.number, self._examples, self._tokens))  # of all their scores

    def moved(self, round: int) -> Tensor:
        """The layer's own output, with every unit moved at once."""
        return torch.add(self._output, self._direction(round), alpha=self._probes.sigma)

    def changes(self, round: int, groups: range, passes: Passes) -> Tensor:
        """In the losses, under some probes. This batch may take the loss down a path that only the loop can run."""
        found = None if self.plan.is_loop else passes.rerun(self.entry, self.probed(round, groups, self.entry))
        changes = (self.looped(round, groups, passes) if found is None else found) - passes.clean
        return changes.sum(2) if self.plan.layout.tokens == "all" else changes

    def looped(self, round: int, groups: range, passes: Passes) -> Tensor:
        """The losses under some probes, from a call of the loss for each."""
        entry = self._dense or self.layer
        return passes.loop(entry, self.probed(round, groups, entry))

    def probed(self, round: int, groups: range, entry: Node) -> Tensor:
        """The output of `entry`, which is that of the probes or else the layer, under each: [len(groups), *shape]."""
        if round not in self._changes:
            self._changes = {round: self._change(round)}
        change = self._changes[round] if entry is self.entry else self._direction(round) * self._probes.sigma
        clean, picked = widened(entry.output), slice(groups.start, groups.stop)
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
        """Of the mean loss at the layer's output, from the probes' `changes` in the losses, which fill `shape`."""
        layer, layout = self.layer, self.plan.layout
        rows = self._output.numel() // (self._examples * layer.units)
        slopes = changes.view(self.shape).to(self._output) / (self._probes.sigma * self.rounds * self._losses)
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
                pooled, index = activation.moved(activation.operands[0], _through(self._activations[:place], z))
                winners.append((high, index.flatten(2)))
                high, low = (side.flatten(2).gather(2, winners[-1][1]).view(pooled.shape) for side in (high, low))
            else:
                high, low = _through([activation], high), _through([activation], low)
        mask = high.sub_(low).abs_().sign_()
        for like, index in reversed(winners):
            mask = torch.zeros_like(like).flatten(2).scatter_(2, index, mask.flatten(2)).view(like.shape)
        return mask.view(z.shape)

    def _change(self, round: int) -> Tensor:
        """What moving every unit at once does to the last activation's output."""
        if self._activations:
            last = self._activations[-1]
            clean = last.output
            # Its rounding would hide the change, and the tape keeps no values of a view.
            if clean.dtype != self._output.dtype or last.is_view:
                clean = _through(self._activations, self._output)
            change = _through(self._activations, self.moved(round)).sub_(clean)
        else:
            change = self._direction(round) * self._probes.sigma
        return change if self._dense is None else self._grouped(change).contiguous()

    def _grouped(self, values: Tensor) -> Tensor:
        """[..., units] as [groups, rows, units of a group]."""
        return self.groups.split(values).reshape(-1, *self.groups).transpose(0, 1)


def _skippable(layer: Layer, tape: Tape) -> tuple[list[Node], Layer | None]:
    """The activation functions and max-pools that alone read the layer, and the dense layer after those, if any."""
    activations: list[Node] = []
    last: Node = layer
    while len(tape.readers[last]) == 1:
        reader, x = tape.readers[last][0], last.outputs[0].tensor
        if isinstance(reader, Layer) and reader.dense and reader.input is x and (layer.channel == -1 or x.ndim == 2):
            return activations, reader
        if [operand.tensor is x for operand in reader.operands] != [True] or not _keeps_units_apart(reader, layer):
            break
        activations.append(last := reader)
    while activations and activations[-1].is_view:  # The tape keeps no view's values.
        activations.pop()
    return activations, None


def _keeps_units_apart(node: Node, layer: Layer) -> bool:
    if not node.outputs or not node.output.is_floating_point():
        return False
    x = node.operands[0].tensor
    if node.function in POOLS or node.function in (aten.unsqueeze.default, aten.squeeze.dim):  # as around a 1-d pool
        return layer.channel == 1 and node.output.shape[:2] == x.shape[:2]
    return node.output.is_set_to(x) if node.is_view else is_elementwise(node)


def _through(activations: Sequence[Node], x: Tensor) -> Tensor:
    for node in activations:
        found = node.moved(node.operands[0], x.clone() if node.writes else x)
        x = found[0] if node.function in POOLS else found
    return x
