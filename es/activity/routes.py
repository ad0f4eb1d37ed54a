"""Trials that settle how each layer is probed, and which parameters need weight noise instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from es.activity import credit
from es.activity.layers import Layer
from es.activity.probes import Probes
from es.activity.site import Route, Site
from es.activity.trace import Trace, replay
from es.errors import first_line, is_out_of_memory
from es.evaluation.backends.vmap.audit import audit
from es.evaluation.backends.vmap.chunk import Unbatchable
from es.space.parameters import Space

Fresh = Callable[[], Callable[[], Any]]  # -> one call of the loss, from a clean slate
_AGREEMENT = 0.02  # of the largest change, between a fast route and the plain one


@dataclass
class Routes:
    """They decide the estimate, so workers share them and checkpoints keep them."""

    calls: list[list[int]]  # the parameters of each step of the pass that they were found on
    examples: int
    by_step: dict[int, Route]
    loose: dict[int, str]  # parameters that get weight noise, and why

    def fit(self, trace: Trace, examples: int) -> bool:
        return (
            self.calls == _calls(trace)
            and examples < 2 * self.examples
            and trace.stray.keys() <= self.loose.keys()
            and all(_rows(trace, index) % examples == 0 for index in self.by_step)
        )

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"by_step": {i: [*route.layout, *route[1:]] for i, route in self.by_step.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Routes:
        by_step = {i: Route(credit.Layout(*values[:2]), *values[2:]) for i, values in state["by_step"].items()}
        return cls(state["calls"], state["examples"], by_step, state["loose"])


def _calls(trace: Trace) -> list[list[int]]:
    return [[part.parameter for part in step.parts] for step in trace.steps]


def _rows(trace: Trace, index: int) -> int:
    step = trace.steps[index]
    assert isinstance(step.call, Layer)
    return step.output.numel() // step.output.shape[step.call.channel]


def find(space: Space, trace: Trace, clean: Tensor, probes: Probes, loss: Fresh) -> Routes:
    """`clean` are the pass's losses, [examples, tokens]."""
    loose = {index: f"read by {name}" for index, name in trace.stray.items()}
    used = {parameter for call in _calls(trace) for parameter in call}
    loose = dict.fromkeys(sorted(set(range(len(space.tensors))) - used), "no layer was seen to use it") | loose
    if watched := sorted(used - loose.keys()):
        try:
            audit(space.subset(watched), loss())
        except Unbatchable as error:
            loose |= dict.fromkeys(watched, first_line(error))

    layouts = {}
    for index, step in enumerate(trace.steps):
        if isinstance(step.call, Layer) and step.output.numel() and {p.parameter for p in step.parts} - loose.keys():

            def losses_with(z: Tensor, index: int = index) -> Tensor:
                return replay(space, trace, index, z.unsqueeze(0), loss, batched=False).to(clean)

            if (layout := credit.measure(step.output, step.call.channel, clean, losses_with)) is not None:
                layouts[index] = layout
            else:
                why = "its output reaches other examples' losses, being shared by all or mixed by a batch norm"
                loose |= {part.parameter: why for part in step.parts if part.parameter not in loose}
    by_step = {
        index: _fastest(space, trace, index, layout, clean, probes, loss)
        for index, layout in layouts.items()
        if {part.parameter for part in trace.steps[index].parts} - loose.keys()
    }
    return Routes(_calls(trace), len(clean), by_step, loose)


def _fastest(
    space: Space, trace: Trace, index: int, layout: credit.Layout, clean: Tensor, probes: Probes, loss: Fresh
) -> Route:
    """The first route whose losses are those of writing the same probe into the layer's own output."""
    probes = probes._replace(number=1, sigma=max(probes.sigma, 0.1))  # well clear of rounding
    for shortcut in (True, False):
        site = Site(trace, index, Route(layout, shortcut, True), probes, len(clean))
        expected = replay(space, trace, index, site.unrouted(), loss, batched=False).to(clean).view_as(clean)
        bound = _AGREEMENT * (expected - clean).nan_to_num(0, 0, 0).abs().max()
        for batched in (True, False):
            try:
                found = replay(space, trace, site.entry, site.probed(0, range(1)), loss, batched)
            except Exception as error:  # vmap cannot run this loss. Its own errors were raised above.
                if is_out_of_memory(error):
                    raise
                continue
            if torch.allclose(found.to(clean).view_as(clean), expected, 1e-5, float(bound), equal_nan=True):
                return Route(layout, shortcut, batched)
    return Route(layout, False, False)
