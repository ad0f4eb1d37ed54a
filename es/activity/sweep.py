"""One walk down the tape, which takes the gradient from the loss to each layer.

Under the local estimator, a call that has no rule is a *black box*, and blocks the way. The nearest layers before it
get their gradients from full probes, and the rules go on from there. The full estimator uses no rules at all.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from es.activity.layers import Estimate, Layer, Node, Operand, ParameterView
from es.activity.probes import MOST_PROBES, Probes
from es.activity.products import product_rule_for
from es.activity.rules import LocalRule, rule_for
from es.activity.scores import Scorer
from es.activity.tape import Tape, aten
from es.core.space.parameters import working_dtype
from es.evaluation.vmap.batched import memory_of

_OVERLAPPING_VIEWS = {aten.unfold.default, aten.as_strided.default}
_MIXED = "its output reaches other examples' losses, being shared by all or mixed by a batch norm"
_NOISE_MARGIN = 2.0  # Full probes cost more than a rule, so they must be this much less noisy.


class BackwardSweep:
    """Plans the walk. `losses` is their number, and the layers in `mixed` cannot have full probes.

    A gradient's *signal* is roughly the share of its variance that is not noise. Tensors go by their memory, and
    layers by their index.
    """

    def __init__(self, tape: Tape, probes: Probes, losses: int, mixed: Container[int]) -> None:
        self.full: dict[int, str | None] = {}  # the layers that need full probes, and the black box after each, if any
        self.unreached: dict[int, str] = {}  # the parameters for some of whose uses there is no gradient, and why
        self._tape = tape
        self._probes = probes
        self._losses = losses
        self._mixed = mixed
        self._blocked: dict[int, str | None] = {}  # with the black box, if there is one to name
        self._signals = {} if tape.result is None else {tape.result.memory: 1.0}  # of each tensor's least noisy path
        self._waiting: set[int] = set()  # tensors that have a gradient, and whose makers are still to come
        # From the loss down: a call, its rule, and the signal of what it passes to each operand.
        self._path: list[tuple[Node, LocalRule | None, dict[Operand, float]]] = []
        if probes.is_local:
            self._plan_rules()
        else:
            self._plan_full_probes()
        reached = self._signals.keys() - self._blocked.keys() - tape.written if probes.is_local else ()  # by rules
        for index, name in tape.other_uses.items():
            if memory_of(tape.space.tensors[index]) not in reached:
                self.unreached[index] = f"read by {name}"

    def _plan_full_probes(self) -> None:
        for layer in self._tape.layers:
            if layer.index in self._mixed:
                self.unreached |= dict.fromkeys(layer.parameters, _MIXED)
        for layer in self._tape.layers:
            if layer.output.numel() and layer.parameters - self.unreached.keys() - self._tape.other_uses.keys():
                self.full[layer.index] = None
                self._path.append((layer, None, {}))

    def _plan_rules(self) -> None:
        tape = self._tape
        for node in tape.nodes:
            if not node.outputs or (node.is_view and _confuses_elements(node)):
                self._block(node.sources, node.name)
        if tape.result is not None and not tape.result.tensor.is_floating_point():
            self._block([tape.result], "the loss")
        for node in reversed(tape.nodes):
            if not node.is_view and any(output.tensor.numel() for output in node.outputs):
                self._visit(node)

    def _visit(self, node: Node) -> None:
        layer, memory = node if isinstance(node, Layer) else None, node.outputs[0].memory
        if not node.writes:
            self._waiting.discard(memory)
        blocked = [output for output in node.outputs if output.memory in self._blocked]
        box = self._blocked[blocked[0].memory] if blocked else None
        if layer is not None and layer.index not in self._mixed and (blocked or self._needs_full_probes(layer, memory)):
            if self._is_a_wide_head(layer):
                self._block(node.sources, box)
                if layer.parameters:
                    self.full[layer.index] = box
                    self._path.append((node, None, {}))
                return
            self.full[layer.index] = box
            self._signals[memory] = self._signal_of_full_probes(layer)
        elif blocked or not any(output.memory in self._signals for output in node.outputs):
            if blocked:  # A call that makes whole numbers or truth values is itself the black box.
                is_real = any(output.tensor.is_floating_point() for output in blocked)
                self._block(node.sources, box if is_real else node.name)
            if layer is not None:
                self.unreached |= dict.fromkeys(layer.parameters, _MIXED)
            return
        self._cross(node)

    def _cross(self, node: Node) -> None:
        kind = product_rule_for(node) or rule_for(node)
        rule = kind(node, self._probes) if kind and node.sources else None
        above = self._signals.get(node.outputs[0].memory, 1)
        signals = {source: rule.signal * above for source in node.sources if rule and rule.reaches(source)}
        self._block([source for source in node.sources if source not in signals], node.name)
        for source, signal in signals.items():
            self._signals[source.memory] = max(signal, self._signals.get(source.memory, 0))
            if source.memory not in self._tape.parameters:
                self._waiting.add(source.memory)
        if rule is not None or isinstance(node, Layer):
            self._path.append((node, rule, signals))

    def _block(self, operands: list[Operand], box: str | None) -> None:
        for operand in operands:
            self._blocked.setdefault(operand.memory, box)

    def _needs_full_probes(self, layer: Layer, memory: int) -> bool:
        if memory not in self._signals:  # Nothing seems to read its output, but an extension's kernel may.
            return bool(layer.parameters)
        # Noise grows with every rule. That matters where no residual connection leads around the layer.
        return not self._waiting and _NOISE_MARGIN * self._signals[memory] < self._signal_of_full_probes(layer)

    def _signal_of_full_probes(self, layer: Layer) -> float:
        units = max(layer.units, layer.output.numel() // self._losses, 1)
        return min(1.0, MOST_PROBES * self._probes.number / units)

    def _is_a_wide_head(self, layer: Layer) -> bool:
        """Whether full probes do better on the layer before, as on the final norm of a language model."""
        if not layer.dense or not isinstance(layer.after, Layer) or layer.after.index in self._mixed:
            return False
        return layer.units > max(layer.fan_in, MOST_PROBES * self._probes.number)

    def before_black_boxes(self) -> dict[str, list[int]]:
        """The parameters that get full probes because of each. Those of the last layers are cheap, and are left out."""
        layers = self._tape.layers
        found: dict[str, list[int]] = {}
        for index, box in sorted(self.full.items()):
            if box is not None and layers[-1:] not in ([layers[index]], self._tape.readers[layers[index]]):
                found.setdefault(box, []).extend(layers[index].parameters)
        return found

    def estimates(self, full: dict[Any, Tensor], scorer: Scorer, is_finite: bool) -> Iterator[Estimate]:
        """Makes the walk, given the layers' gradients from `full` probes. Every worker must call."""
        gradients = _Gradients()
        if (result := self._tape.result) is not None:
            losses = result.tensor
            gradients.add(result, torch.full_like(losses, 1 / losses.numel(), dtype=working_dtype(losses.dtype)), 1)
        for node, rule, signals in self._path:
            gradient = full.pop(node) if node in full else gradients.take(node)
            if isinstance(node, Layer):
                yield from node.estimates(gradient, is_finite)
            wanted = [each for each in signals if each.memory not in self._blocked or each.memory in self._tape.written]
            if rule is not None and wanted:
                for source, found in rule.backward(gradient, wanted, scorer):
                    # Where paths meet, a noisier one counts for less.
                    weight = signals[source] / self._signals[source.memory]
                    gradients.add(source, found if is_finite else found.nan_to_num(0, 0, 0), weight)
        for index in sorted(self._tape.other_uses.keys() - self.unreached.keys()):
            parameter = self._tape.space.tensors[index]
            yield Estimate(ParameterView.whole(index, parameter), gradients.of(Operand(parameter)).clone())


class _Gradients:
    """They are laid out as the tensors' own memory is. So a view's gradient is the same view of its memory's."""

    def __init__(self) -> None:
        self._memories: dict[int, Tensor] = {}

    def of(self, operand: Operand) -> Tensor:
        tensor = operand.tensor
        if operand.memory not in self._memories:
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._memories[operand.memory] = tensor.new_zeros(size, dtype=working_dtype(tensor.dtype))
        return self._memories[operand.memory].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def add(self, operand: Operand, gradient: Tensor, weight: float) -> None:
        total = self.of(operand)
        for axis, stride in enumerate(total.stride()):
            if stride == 0 and total.shape[axis] > 1:  # An expanded tensor has each element many times.
                total, gradient = total.narrow(axis, 0, 1), gradient.sum(axis, keepdim=True)
        total.add_(gradient.to(total.device), alpha=weight)

    def take(self, node: Node) -> Tensor:
        """The gradient of a call's output. What the memory held before the call has no share in it."""
        gradient = self.of(node.outputs[0])
        if not node.writes:
            del self._memories[node.outputs[0].memory]
            return gradient
        taken = gradient.clone()
        gradient.zero_()
        return taken


def _confuses_elements(view: Node) -> bool:
    """Whether a view's elements overlap, or are of another type than its memory's."""
    dtype = view.operands[0].tensor.dtype
    return view.function in _OVERLAPPING_VIEWS or any(output.tensor.dtype != dtype for output in view.outputs)
