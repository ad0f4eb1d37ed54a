"""The losses that follow when a probe changes the output of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from es.activity.layers import LAYERS, Layer, Node
from es.activity.tape import Tape, aten
from es.core.batches import tensors_in
from es.core.errors import is_out_of_memory
from es.evaluation.precision import Widening, widened
from es.evaluation.vmap.batched import CallMode
from es.evaluation.vmap.chunk import Chunk, eagerly, without_vmap_warnings
from es.evaluation.vmap.rules.layers import scaled_dot_product_attention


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
        try:
            return self._losses(entry, probed, is_loop=False)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None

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
    """A convolution and a batch norm compare their operands' types before `Widening` sees them."""
    if func in LAYERS:
        args, kwargs = tree_map(widened, (args, kwargs))
    return func(*args, **kwargs)
