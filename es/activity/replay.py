"""The losses that follow when a probe changes the output of one step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from es.activity.layers import LAYERS, Layer, Step
from es.activity.record import StepMode, Trace
from es.core.errors import is_out_of_memory
from es.core.space.parameters import Space
from es.evaluation.precision import Widening, widened
from es.evaluation.vmap.chunk import Chunk, eagerly, without_vmap_warnings
from es.evaluation.vmap.rules.layers import RULES


class Passes:
    """Runs probes on to the loss, in float32, in one of three ways.

    "loop" calls the user's loss for each probe, and "vmap" once for all. "tape" runs none of the user's code, but only
    the recorded calls that follow from the probe. `clean` are the losses of the `trace`: [examples, tokens].
    `loss()` gives one call of the loss from a clean slate.
    """

    def __init__(self, space: Space, trace: Trace, clean: Tensor, loss: Callable[[], Callable[[], Any]]) -> None:
        self.space = space
        self.trace = trace
        self.clean = clean
        self.loss = loss
        self._offsets: dict[tuple[Step, str], Tensor] = {}

    def losses(self, entry: Step, probed: Tensor, way: str = "loop") -> Tensor:
        """For each of the outputs `probed` [probes, ...] of the step `entry`: [probes, examples, tokens]."""
        tape = self.trace.tape
        if way == "tape" and (tape is None or tape.escaped):
            way = "vmap"
        found = self._losses(entry, probed, way)
        # The clean pass rounded in another way if it had half precision, or if its tape has decomposed a kernel.
        if not (self.trace.has_halves or (tape is not None and tape.has_decomposed and way != "tape")):
            return found
        if (entry, way) not in self._offsets:
            self._offsets[entry, way] = self.clean - self._losses(entry, widened(entry.output).clone()[None], way)
        return found + self._offsets[entry, way]

    def attempt(self, entry: Step, probed: Tensor, way: str) -> Tensor | None:
        """The same, or None if this way cannot run the loss. The loop will raise any error that is the loss's own."""
        try:
            return self.losses(entry, probed, way)
        except Exception as error:
            if way == "loop" or is_out_of_memory(error):
                raise
            return None

    def _losses(self, entry: Step, probed: Tensor, way: str) -> Tensor:
        def replay(loss: Callable[[], Any], output: Tensor) -> Tensor:
            chunk = Chunk(None, range(len(probed))) if way == "vmap" else None
            with _Replay(self.space, self.trace, entry, output, chunk):
                value = loss()
            return torch.as_tensor(value).reshape(-1)

        with in_float32(self.space, self.trace), eagerly(), without_vmap_warnings():
            if way == "tape" and self.trace.tape is not None:
                found = torch.vmap(partial(self.trace.tape.rerun, entry), randomness="error")(probed)
            elif way == "vmap":
                found = torch.vmap(partial(replay, self.loss()), randomness="same")(probed)
            else:
                found = torch.stack([replay(self.loss(), output) for output in probed])
        return found.detach().to(self.clean).reshape(-1, *self.clean.shape)


class _Replay(StepMode):
    """Steps before `entry` give their recorded outputs, and `entry` gives `probed`. The rest runs as written."""

    def __init__(self, space: Space, trace: Trace, entry: Step, probed: Tensor, chunk: Chunk | None) -> None:
        super().__init__(space, trace)
        self._entry, self._probed, self._chunk = entry.index, probed, chunk

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._count <= self._entry:
            return super()._call(func, args, kwargs)
        if self._chunk is not None and func in RULES and self._chunk.is_innermost():
            result = RULES[func](self._chunk, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _as_step(self, func: Any, args: Any, kwargs: Any) -> Step | None:
        """In float32 a cast may copy where it did not, or the reverse, and so hide an activation or reveal one."""
        step = super()._as_step(func, args, kwargs)
        while isinstance(step, Layer) and self._count < self._entry and self._count not in self._trace.layers:
            self._count += 1
        return step if type(step) is type(self._trace.steps[self._count]) else None

    def _step(self, step: Step, func: Any, args: Any, kwargs: Any) -> Tensor:
        if self._count == self._entry:
            return self._probed
        recorded = self._trace.steps[self._count]
        if recorded.in_place:
            return args[0].copy_(recorded.output)
        reader = recorded.only_reader
        is_unread = reader is not None and reader.index <= self._entry and not reader.in_place
        output = widened(recorded.output)
        return output if is_unread else output.clone()  # The user's code may write to it.


@contextmanager
def in_float32(space: Space, trace: Trace) -> Iterator[None]:
    """Around passes whose differences are wanted, since half precision would round those away."""
    with space.without_autocast(), ExitStack() as modes:
        if trace.has_halves:
            modes.enter_context(Widening())
            modes.enter_context(_WidenedLayers())
        yield


class _WidenedLayers(TorchFunctionMode):
    """A convolution and a batch norm compare their operands' types before `Widening` sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LAYERS:
            args, kwargs = tree_map(widened, (args, kwargs))
        return func(*args, **(kwargs or {}))
