"""Following a plan: from the credit of the tops to an estimate for every parameter."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from es.activity.probes import MOST_PROBES, Estimate, Part, Probes
from es.activity.products import Attention, Convolution, Dense, Product
from es.activity.record import Trace
from es.activity.rules import Credits, Hop, Move, Norm, Plain, Pointwise, Pool, Total
from es.activity.scores import Team
from es.activity.tape import Node, Operand, memory_of, plain_name
from es.core.space.parameters import Space, working_dtype

_HOPS = (Plain, Dense, Convolution, Norm, Attention, Pointwise, Total, Move, Pool, Product)
_NOISE_MARGIN = 2.0  # A top costs more than a hop, so it must be this much less noisy.


class Leg(NamedTuple):
    """A call whose output gets credit."""

    node: Node
    hop: Hop | None
    weights: dict[Operand, float]  # the operands that it hands credit on to, and how far they trust it


@dataclass
class Plan:
    legs: list[Leg] = field(default_factory=list)  # from the loss down
    tops: dict[int, str | None] = field(default_factory=dict)  # steps, and the call that bars the way to each
    reached: set[int] = field(default_factory=set)  # the memory of the parameters that hops alone lead to
    uncredited: set[int] = field(default_factory=set)  # steps that no hop reaches, and that cannot be tops


def make_plan(trace: Trace, probes: Probes, losses: int, unprobed: Container[int]) -> Plan:
    """The steps in `unprobed` cannot be tops."""
    return _Walk(trace, probes, losses, unprobed).plan


class _Walk:
    def __init__(self, trace: Trace, probes: Probes, losses: int, unprobed: Container[int]) -> None:
        assert trace.tape is not None
        self.plan = Plan()
        self._trace = trace
        self._tape = tape = trace.tape
        self._probes = probes
        self._losses = losses
        self._unprobed = unprobed
        self._barred: dict[int, str | None] = dict(tape.escaped)  # by memory, with the cause if the user can mend it
        self._shares: dict[int, float] = {}  # by memory: of its least noisy credit
        self._waiting: set[int] = set()  # memory that has credit, and whose maker is still to come
        self._hops: dict[Node, Hop] = {}
        if tape.result is not None:
            self._shares[tape.result.memory] = 1.0
        for place in reversed(range(len(tape.nodes))):
            node = tape.nodes[place]
            if not node.is_view and any(output.tensor.numel() for output in node.outputs):
                self._visit(node, place)
        self._weigh()
        self.plan.reached = (self._shares.keys() & tape.parameters) - self._barred.keys()

    def _visit(self, node: Node, place: int) -> None:
        memory = node.outputs[0].memory
        if not node.writes:
            self._waiting.discard(memory)
        barred = [output.memory for output in node.outputs if output.memory in self._barred]
        cause = self._barred[barred[0]] if barred else None
        if node.step is not None and node.step not in self._unprobed and (barred or self._needs_a_top(node)):
            is_head = self._is_a_wide_head(node)
            if self._trace.steps[node.step].parts or not is_head:
                self.plan.tops[node.step] = cause
            if is_head:
                self._bar(node.sources, cause)
                if node.step in self.plan.tops:
                    self.plan.legs.append(Leg(node, None, {}))
                return
            self._shares[memory] = self._share_as_a_top(node)
        elif barred:
            if not any(output.tensor.is_floating_point() for output in node.outputs if output.memory in barred):
                cause = _name(node)  # It has made whole numbers, or truth values, out of what can be probed.
            self._bar(node.sources, cause)
            if node.step is not None:
                self.plan.uncredited.add(node.step)
            return
        if any(output.memory in self._shares for output in node.outputs):
            self._cross(node, place)
        elif node.step is not None:
            self.plan.uncredited.add(node.step)

    def _cross(self, node: Node, place: int) -> None:
        kind = next((kind for kind in _HOPS if kind.suits(node)), None) if node.sources else None
        output = node.outputs[0]
        hop = kind(node, place, self._probes) if kind else None
        reached = {} if hop is None else hop.shares
        self._bar([source for source in node.sources if source not in reached], _name(node))
        shares = {source: share * self._shares.get(output.memory, 1) for source, share in reached.items()}
        for source, share in shares.items():
            self._shares[source.memory] = max(share, self._shares.get(source.memory, 0))
            if source.memory not in self._tape.parameters:
                self._waiting.add(source.memory)
        if hop is not None:
            self._hops[node] = hop
        if hop is not None or node.step is not None:
            self.plan.legs.append(Leg(node, hop, shares))

    def _bar(self, operands: list[Operand], cause: str | None) -> None:
        for operand in operands:
            self._barred.setdefault(operand.memory, cause)

    def _needs_a_top(self, node: Node) -> bool:
        assert node.step is not None
        share = self._shares.get(node.outputs[0].memory)
        if share is None:  # Nothing seems to read its output, but an extension's kernel may.
            return bool(self._trace.steps[node.step].parts)
        # Noise grows with every hop. That matters where no residual stream leads around the layer.
        return not self._waiting and _NOISE_MARGIN * share < self._share_as_a_top(node)

    def _share_as_a_top(self, node: Node) -> float:
        assert node.layer is not None
        output = node.outputs[0].tensor
        units = max(output.shape[node.layer.channel], output.numel() // self._losses, 1)
        return min(1.0, MOST_PROBES * self._probes.number / units)

    def _is_a_wide_head(self, node: Node) -> bool:
        """Whether probes do better on the layer before, as on the final norm of a language model."""
        if node.layer is None or not node.layer.dense or node.after is None or node.after.step is None:
            return False
        outputs, inputs = node.layer.matrix.shape
        return outputs > max(inputs, MOST_PROBES * self._probes.number) and node.after.step not in self._unprobed

    def _weigh(self) -> None:
        """Where ways meet, a noisier one counts for less. So with few probes a stream keeps the credit of its top."""
        for node, hop, weights in self.plan.legs:
            for source in list(weights):
                if source.memory in self._barred and source.memory not in self._tape.written:
                    del weights[source]
                else:
                    weights[source] /= self._shares[source.memory]
            if isinstance(hop, Dense) and node.after is not None and node.after.step is None:
                gate = self._hops.get(node.after)
                hop.gate = gate if isinstance(gate, Pointwise) else None


def _name(node: Node) -> str:
    return plain_name(node.function).lstrip("_")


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
