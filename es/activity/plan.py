"""Trials that settle which layers get full probes and how, and which parameters need weight noise instead."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from es.activity.full import FullProbes, LayerPlan, Passes, RowLayout
from es.activity.layers import Layer
from es.activity.probes import Probes
from es.activity.sweep import BackwardSweep
from es.core.noise.philox import Key, Stream
from es.core.space.parameters import Space
from es.evaluation.precision import widened

_AGREEMENT = 0.02  # of the largest change, between a fast way and the loop
_AGREEMENT_OF_HALVES = 0.1  # The tape has rounded values beside the probe's, where the loop computes them anew.
_UNMOVED = 1e-4  # of the largest change
_NAMED = 4  # parameters in a notice


@dataclass
class ProbePlan:
    """It decides the estimate, so workers share it and checkpoints keep it. Layers go by their index on the tape."""

    calls: dict[int, list[int]]  # the parameters of each layer, in the pass that it was made for
    length: int  # of that pass
    examples: int
    layers: dict[int, LayerPlan] = field(default_factory=dict)  # those that get full probes
    mixed: list[int] = field(default_factory=list)  # those that cannot, as they reach other examples' losses
    weight_noise: dict[int, str] = field(default_factory=dict)  # the parameters that get it, and why

    @classmethod
    def make(cls, passes: Passes, probes: Probes) -> ProbePlan:
        tape = passes.tape
        plan = cls(_calls(passes), tape.length, len(passes.clean))
        layouts: dict[int, RowLayout] = {}
        while True:  # A layer that proves to be mixed changes which others need full probes.
            sweep = plan.sweep(passes, probes)
            if not (untried := sorted(sweep.full.keys() - layouts.keys() - set(plan.mixed))):
                break
            for index in untried:
                if (layout := _layout(passes, tape.layers[index], probes.generation)) is None:
                    plan.mixed.append(index)
                else:
                    layouts[index] = layout

        used = {*itertools.chain(*plan.calls.values()), *tape.other_uses}
        unused = [index for index in range(len(tape.space.tensors)) if index not in used]
        plan.weight_noise = sweep.unreached | dict.fromkeys(unused, "no layer was seen to use it")
        for index in sorted(sweep.full):
            plan.layers[index] = _fastest(passes, tape.layers[index], layouts[index], probes)
        return plan

    def sweep(self, passes: Passes, probes: Probes) -> BackwardSweep:
        return BackwardSweep(passes.tape, probes, passes.clean.numel(), self.mixed)

    def fits(self, passes: Passes, sweep: BackwardSweep, generation: int) -> bool:
        """Whether it holds for another pass. The same layers may come to reach other losses, so they are tried in turn.

        That takes a pass. It is done in every second generation, and in any whose pass has another length.
        """
        tape = passes.tape
        if self.calls != _calls(passes) or len(passes.clean) >= 2 * self.examples:
            return False
        if sweep.full.keys() != self.layers.keys() or not sweep.unreached.keys() <= self.weight_noise.keys():
            return False
        if not all(plan.layout.suits(tape.layers[index], passes.clean) for index, plan in self.layers.items()):
            return False
        if not self.layers or (generation % 2 and tape.length == self.length):
            return True
        index = sorted(self.layers)[generation // 2 % len(self.layers)]
        return _holds(passes, tape.layers[index], self.layers[index].layout, generation)

    def notices(self, space: Space, sweep: BackwardSweep) -> Iterator[str]:
        """About the parts of the model that learn in a slower way."""
        for why in dict.fromkeys(self.weight_noise.values()):
            names = _listed(space, sorted(index for index, own in self.weight_noise.items() if own == why))
            yield f"weight noise, which learns more slowly, is used for {names}: {why}"
        if any(plan.is_loop for plan in self.layers.values()):
            yield "some layers are probed one probe at a time, as vmap cannot run what follows them"
        for box, parameters in sweep.before_black_boxes().items():
            names = _listed(space, dict.fromkeys(parameters)) or "a frozen layer"
            yield f"slower probes that run on to the loss are used for {names}, as there is no local rule for {box}"

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"layers": {index: [*plan.layout, *plan[1:]] for index, plan in self.layers.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> ProbePlan:
        plan = cls(**state)
        plan.layers = {index: LayerPlan(RowLayout(*row[:2]), *row[2:]) for index, row in state["layers"].items()}
        return plan


def _calls(passes: Passes) -> dict[int, list[int]]:
    return {layer.index: layer.parameters for layer in passes.tape.layers}


def _listed(space: Space, parameters: Iterable[int]) -> str:
    names = [space.names[index] for index in parameters]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _layout(passes: Passes, layer: Layer, generation: int) -> RowLayout | None:
    """It is measured, since shapes alone cannot tell. None if the layer reaches other examples' losses."""
    examples, tokens = passes.clean.shape
    has_rows = layer.output.numel() // layer.units // examples > 1
    for interleaved in (False, True) if has_rows else (False,):
        layout, by_token = RowLayout(interleaved, "all"), RowLayout(interleaved, "own")
        if layout.suits(layer, passes.clean) and _holds(passes, layer, layout, generation):
            if by_token.suits(layer, passes.clean):
                reached = _shake(passes, layer, by_token, generation)[1].any(0)
                if reached.any() and not reached[: tokens // 2].any():
                    return RowLayout(interleaved, "later") if reached[tokens // 2 + 1 :].any() else by_token
            return layout
    return None


def _holds(passes: Passes, layer: Layer, layout: RowLayout, generation: int) -> bool:
    """Whether only those losses move that the layout allows."""
    shaken, moved = _shake(passes, layer, layout, generation)
    middle = passes.clean.shape[1] // 2
    allowed = {"all": slice(None), "later": slice(middle, None), "own": slice(middle, middle + 1)}
    moved[:, allowed[layout.tokens]] &= ~shaken[:, None]
    return not moved.any()


def _shake(passes: Passes, layer: Layer, layout: RowLayout, generation: int) -> tuple[Tensor, Tensor]:
    """Adds much noise to half of the examples: to all their rows, or if the layout is by token, to the middle one.

    Returns which examples those were, and which losses moved: [examples] and [examples, tokens]. It takes one pass.
    """
    z, clean = widened(layer.output), passes.clean
    key = Key(0, Stream.PROBES, generation, parameter=2**32)  # One choice of examples may hide a mixing.
    shaken = torch.from_numpy(key.permutation(len(clean)) % 2 == 0).to(clean.device)
    size = float(z.nan_to_num(0, 0, 0).square_().mean()) ** 0.5 or 1.0
    by_unit = (key.words(0, z.numel() // len(clean)) / 2.0**63 - 1).reshape(-1, layer.units)
    if layout.tokens != "all":
        by_unit[np.arange(len(by_unit)) != clean.shape[1] // 2] = 0
    noise = shaken[:, None, None].to(z) * torch.from_numpy(2 * size * by_unit).to(z)
    (losses,) = passes.loop(layer, z.clone().add_(layout.scatter(noise, layer))[None])
    change = (losses - clean).abs().nan_to_num(1e30, 1e30) * clean.isfinite()
    return shaken, change > _UNMOVED * change.max()


def _fastest(passes: Passes, layer: Layer, layout: RowLayout, probes: Probes) -> LayerPlan:
    """The first plan whose losses are those of writing the same probe into the layer's own output, in the loop."""
    probes = replace(probes, sigma=max(probes.sigma, 0.1))  # well clear of rounding
    agreement = _AGREEMENT_OF_HALVES if passes.tape.has_halves else _AGREEMENT
    for shortcut in (True, False):
        full = FullProbes(layer, LayerPlan(layout, shortcut, False), probes, passes)
        expected = passes.loop(layer, full.moved(0)[None])
        bound = agreement * float((expected - passes.clean).nan_to_num(0, 0, 0).abs().max())
        agrees = partial(torch.allclose, other=expected, rtol=1e-5, atol=bound, equal_nan=True)
        if (found := passes.rerun(full.entry, full.probed(0, range(1), full.entry))) is not None and agrees(found):
            return full.plan
        if agrees(full.looped(0, range(1), passes)):
            return LayerPlan(layout, shortcut, True)
    return LayerPlan(layout, False, True)
