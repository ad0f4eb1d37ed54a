"""Trials that settle how each layer is probed, and which parameters need weight noise instead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from es.activity import full as credit
from es.activity.full import Route, Site
from es.activity.layers import Layer
from es.activity.probes import Probes
from es.activity.record import Trace
from es.activity.replay import Passes
from es.activity.sweep import Plan, make_plan
from es.activity.tape import memory_of
from es.core.errors import first_line, is_out_of_memory
from es.core.space.parameters import Space
from es.evaluation.precision import widened
from es.evaluation.vmap.batched import audit
from es.evaluation.vmap.chunk import Unbatchable

_MIXED = "its output reaches other examples' losses, being shared by all or mixed by a batch norm"
_AGREEMENT = 0.02  # of the largest change, between a fast route and the plain one


@dataclass
class Routes:
    """They decide the estimate, so workers share them and checkpoints keep them."""

    calls: list[list[int]]  # the parameters of each step of the pass that they were found on
    examples: int
    by_step: dict[int, Route]
    loose: dict[int, str]  # parameters that get weight noise, and why
    mixed: list[int] = field(default_factory=list)  # for a plan: the steps that cannot be tops
    length: int = 0  # of that pass

    def fit(self, passes: Passes, plan: Plan | None, generation: int) -> bool:
        """The same layers may come to reach other losses, so their layouts are tried in turn.

        That takes a pass. It is done in every second generation, and in any whose pass has another length.
        """
        space, trace, examples = passes.space, passes.trace, len(passes.clean)
        if self.calls != _calls(trace) or examples >= 2 * self.examples:
            return False
        if plan is not None and plan.tops.keys() != self.by_step.keys():
            return False
        if not all(route.layout.suits(_rows(trace, index), passes.clean) for index, route in self.by_step.items()):
            return False
        if not _unreached(space, trace, plan).keys() <= self.loose.keys():
            return False
        if not self.by_step or (generation % 2 and trace.length == self.length):
            return True
        index = sorted(self.by_step)[generation // 2 % len(self.by_step)]
        return _trial(passes, index, generation).bears_out(self.by_step[index].layout)

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"by_step": {i: [*route.layout, *route[1:]] for i, route in self.by_step.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Routes:
        by_step = {i: Route(credit.Layout(*values[:2]), *values[2:]) for i, values in state["by_step"].items()}
        fields: dict[str, Any] = state | {"by_step": by_step}
        return cls(**fields)


def _calls(trace: Trace) -> list[list[int]]:
    return [[part.parameter for part in step.parts] for step in trace.steps]


def _rows(trace: Trace, index: int) -> int:
    step = trace.steps[index]
    assert isinstance(step.call, Layer)
    return step.output.numel() // step.output.shape[step.call.channel]


def _unreached(space: Space, trace: Trace, plan: Plan | None) -> dict[int, str]:
    """The parameters for some of whose uses there is no credit, and why."""
    found = {index: f"read by {name}" for index, name in trace.stray.items()}
    if plan is None:
        return found
    found = {index: why for index, why in found.items() if memory_of(space.tensors[index]) not in plan.reached}
    return {part.parameter: _MIXED for index in plan.uncredited for part in trace.steps[index].parts} | found


def find(passes: Passes, probes: Probes) -> Routes:
    space, trace = passes.space, passes.trace
    layouts: dict[int, credit.Layout] = {}
    mixed: list[int] = []
    plan = None if trace.tape is None else _settled_plan(passes, probes, layouts, mixed)
    loose = _unreached(space, trace, plan)
    used = {parameter for call in _calls(trace) for parameter in call} | trace.stray.keys()
    loose = dict.fromkeys(sorted(set(range(len(space.tensors))) - used), "no layer was seen to use it") | loose
    if watched := sorted(used - loose.keys()):
        try:
            audit(space.subset(watched), passes.loss())
        except Unbatchable as error:
            loose |= dict.fromkeys(watched, first_line(error))
    if plan is None:
        layouts = _layouts_of_all(passes, loose, probes.generation)
    by_step = {
        index: _fastest(passes, index, layouts[index], probes) for index in sorted(plan.tops if plan else layouts)
    }
    return Routes(_calls(trace), len(passes.clean), by_step, loose, mixed, trace.length)


def _settled_plan(passes: Passes, probes: Probes, layouts: dict[int, credit.Layout], mixed: list[int]) -> Plan:
    """Fills in the tops' `layouts`, and the steps that are `mixed`. Each of those bars the way to further layers."""
    while True:
        plan = make_plan(passes.trace, probes, passes.clean.numel(), mixed)
        if plan.tops.keys() <= layouts.keys():
            return plan
        for index in sorted(plan.tops.keys() - layouts.keys()):
            if (layout := _trial(passes, index, probes.generation).layout()) is None:
                mixed.append(index)
            else:
                layouts[index] = layout


def _layouts_of_all(passes: Passes, loose: dict[int, str], generation: int) -> dict[int, credit.Layout]:
    """For the layers that have a parameter to probe for. Those that turn out to be mixed are added to `loose`."""
    steps = passes.trace.steps

    def is_wanted(index: int) -> bool:
        return any(part.parameter not in loose for part in steps[index].parts)

    layouts = {}
    for index, step in enumerate(steps):
        if step.output.numel() and is_wanted(index):
            if (layout := _trial(passes, index, generation).layout()) is not None:
                layouts[index] = layout
            else:
                loose |= {part.parameter: _MIXED for part in step.parts if part.parameter not in loose}
    return {index: layout for index, layout in layouts.items() if is_wanted(index)}


def _trial(passes: Passes, index: int, generation: int) -> credit.Trial:
    step = passes.trace.steps[index]
    assert isinstance(step.call, Layer)

    def losses_with(z: Tensor) -> Tensor:
        return passes.losses(index, z.unsqueeze(0))

    return credit.Trial(widened(step.output), step.call.channel, passes.clean, losses_with, generation)


def _fastest(passes: Passes, index: int, layout: credit.Layout, probes: Probes) -> Route:
    """The first route whose losses are those of writing the same probe into the layer's own output."""
    tape = passes.trace.tape
    probes = probes._replace(number=1, sigma=max(probes.sigma, 0.1))  # well clear of rounding
    for shortcut in (True, False):
        site = Site(passes.trace, index, Route(layout, shortcut, True), probes, len(passes.clean))
        agrees = partial(_agrees, passes, site, expected=passes.losses(index, site.unrouted()))
        for batched in (True, False):
            if agrees(batched=batched, taped=False):
                taped = tape is not None and not tape.escaped and agrees(batched=batched, taped=True)
                return Route(layout, shortcut, batched, taped)
    return Route(layout, False, False)


def _agrees(passes: Passes, site: Site, expected: Tensor, batched: bool, taped: bool) -> bool:
    try:
        found = passes.losses(site.entry, site.probed(0, range(1)), batched, taped)
    except Exception as error:  # vmap cannot run this loss. Its own errors were raised by the plain pass.
        if is_out_of_memory(error):
            raise
        return False
    bound = _AGREEMENT * (expected - passes.clean).nan_to_num(0, 0, 0).abs().max()
    return torch.allclose(found, expected, 1e-5, float(bound), equal_nan=True)


_NAMED = 4  # parameters in a notice


def of_routes(space: Space, routes: Routes) -> Iterator[str]:
    for why in dict.fromkeys(routes.loose.values()):
        names = _listed(space, sorted(index for index in routes.loose if routes.loose[index] == why))
        yield f"weight noise, which learns more slowly, is used for {names}: {why}"
    if not all(route.batched or route.taped for route in routes.by_step.values()):
        yield "some layers are probed one probe at a time, as vmap cannot run what follows them"


def of_bars(space: Space, trace: Trace, plan: Plan) -> Iterator[str]:
    """The last layer, and one that only it reads, are cheap to probe. So they are no news."""
    steps = trace.steps
    last = max((index for index, step in enumerate(steps) if isinstance(step.call, Layer)), default=0)
    barred: dict[str, list[int]] = {}
    for index, cause in sorted(plan.tops.items()):
        if cause is not None and last not in (index, steps[index].only_reader):
            barred.setdefault(cause, []).extend(part.parameter for part in steps[index].parts)
    for cause, parameters in barred.items():
        names = _listed(space, dict.fromkeys(parameters)) or "a frozen layer"
        yield f"slower probes that run on to the loss are used for {names}, as no hop crosses {cause}"


def _listed(space: Space, parameters: Iterable[int]) -> str:
    names = [space.names[index] for index in parameters]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
