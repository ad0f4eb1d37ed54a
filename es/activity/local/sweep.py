"""Following a plan: from the credit of the tops to an estimate for every parameter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from es.activity.local.credits import Credits
from es.activity.local.plan import Plan
from es.activity.local.team import Team
from es.activity.probes import Estimate, Part
from es.activity.tape import Operand, memory_of
from es.activity.trace import Trace
from es.core.space.parameters import Space, working_dtype


def sweep(
    space: Space, trace: Trace, plan: Plan, measured: Iterable[tuple[int, Tensor]], team: Team, finite: bool
) -> Iterator[Estimate]:
    """`measured` has each top's step and credit. Unless all is `finite`, what is not counts as zero."""
    assert trace.tape is not None
    tops = dict(measured)
    credits = Credits()
    if (result := trace.tape.result) is not None:
        losses = result.tensor
        credits.add(result, torch.full_like(losses, 1 / losses.numel(), dtype=working_dtype(losses.dtype)))
    for node, hop, weights in plan.legs:
        credit = tops.pop(node.step) if node.step in tops else credits.take(node)
        if node.step is not None:
            yield from trace.steps[node.step].estimates(credit, finite)
        if hop is not None and weights:
            for source, carried in hop.carry(credit, weights, team):
                credits.add(source, carried if finite else carried.nan_to_num(0, 0, 0), weights[source])
    for index in trace.stray:
        parameter = space.tensors[index]
        if memory_of(parameter) in plan.reached:
            yield Estimate(Part.whole(index, parameter), credits.of(Operand(parameter)).clone())
