"""Cutting a traced pass at the borders of repeated blocks, so that blocks that do the same are compiled once."""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from es.evaluation.compile.tape import Kernel, Value, replaced


class Segment:
    """Consecutive kernels, as a function from `inputs` to `outputs`."""

    def __init__(self, kernels: list[Kernel], needed_later: Sequence[Value] | set[Value]) -> None:
        self.kernels = kernels
        self.inputs = _inputs_of(kernels)
        made = [value for kernel in kernels for value in kernel.outputs()]
        self.outputs = [value for value in made if value in needed_later]

    def text(self) -> str:
        """All that its compiled code depends on. It is the same for like blocks, and in every process."""
        made = (value for kernel in self.kernels for value in kernel.outputs())
        numbers = {value: _Name(f"v{number}") for number, value in enumerate([*self.inputs, *made])}
        lines = [repr(value.form) for value in self.inputs]
        for kernel in self.kernels:
            arguments = replaced((*kernel.args, *kernel.kwargs.items()), Value, numbers.__getitem__)
            lines.append(f"{kernel.function}{arguments}")
        lines.append(repr([numbers[value] for value in self.outputs]))
        return re.sub(r", index=\d+\)", ")", "\n".join(lines))

    def graph(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes: dict[Value, Any] = {value: graph.placeholder(f"x{place}") for place, value in enumerate(self.inputs)}
        for kernel in self.kernels:
            args = replaced(kernel.args, Value, nodes.__getitem__)
            kwargs = {name: replaced(item, Value, nodes.__getitem__) for name, item in kernel.kwargs.items()}
            node = graph.call_function(kernel.function, args, kwargs)
            if isinstance(kernel.result, Value):
                nodes[kernel.result] = node
                continue
            for place, value in enumerate(kernel.result or ()):
                if isinstance(value, Value):
                    nodes[value] = graph.call_function(operator.getitem, (node, place))
        graph.output(tuple(nodes[value] for value in self.outputs))
        return fx.GraphModule(torch.nn.Module(), graph)


class _Name(str):
    def __repr__(self) -> str:
        return self


def cut(kernels: list[Kernel], results: Sequence[Value]) -> list[Segment]:
    runs: list[list[Kernel]] = []
    for _, block in itertools.groupby(kernels, lambda kernel: kernel.block):
        run = list(block)
        while runs and _writes_to_an_alias(run):
            run = runs.pop() + run
        runs.append(run)
    segments = []
    needed = set(results)
    for run in reversed(runs):
        segments.append(Segment(run, needed))
        needed.update(segments[-1].inputs)
    return segments[::-1]


def _inputs_of(kernels: list[Kernel]) -> list[Value]:
    made = {value for kernel in kernels for value in kernel.outputs()}
    return list(dict.fromkeys(value for kernel in kernels for value in kernel.inputs() if value not in made))


def _writes_to_an_alias(kernels: list[Kernel]) -> bool:
    """A compiled function takes its inputs for separate tensors, so it must not write to one that another views."""
    views = Counter(value.memory for value in _inputs_of(kernels))
    return any(views[memory] > 1 for kernel in kernels for memory in kernel.writes)
