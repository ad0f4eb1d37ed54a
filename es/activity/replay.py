"""Passes that run the user's loss again, with the recorded outputs up to a probe."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from es.activity.layers import LAYERS, Layer
from es.activity.record import Trace, Walk
from es.core.batches import tensors_in
from es.core.space.parameters import Space
from es.evaluation.precision import Widening, widened
from es.evaluation.vmap.chunk import Chunk, eagerly, without_vmap_warnings
from es.evaluation.vmap.rules import layers as attention
from es.evaluation.vmap.rules import layers as losses
from es.evaluation.vmap.rules import layers as normalisation


def _shared_linear(chunk: Chunk, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """vmap's own rule would add the bias in a second pass."""
    x, batched = chunk.physical(input)
    if not batched or any(chunk.physical(tensor)[1] for tensor in tensors_in((weight, bias))):
        return NotImplemented
    return chunk.hidden(F.linear(x, weight, bias))


_AFTER_THE_PROBE = attention.RULES | losses.RULES | normalisation.RULES | {F.linear: _shared_linear}


class _Replay(Walk):
    """Steps before `entry` give their recorded outputs, and `entry` gives `probed`. The rest runs as written."""

    def __init__(self, space: Space, trace: Trace, entry: int, probed: Tensor, chunk: Chunk | None) -> None:
        super().__init__(space, trace.tape)
        self._steps, self._entry, self._probed, self._chunk = trace.steps, entry, probed, chunk

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._count <= self._entry:
            return super()._call(func, args, kwargs)
        if self._chunk is not None and func in _AFTER_THE_PROBE and self._chunk.is_innermost():
            result = _AFTER_THE_PROBE[func](self._chunk, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _step(self, func: Any, args: Any, kwargs: Any, layer: Layer | None) -> Tensor:
        if self._count == self._entry:
            return self._probed
        step = self._steps[self._count]
        if step.in_place:
            return args[0].copy_(step.output)
        reader = step.only_reader
        unread = reader is not None and reader <= self._entry and not self._steps[reader].in_place
        output = widened(step.output)  # A probe may be added to it in place.
        return output if unread else output.clone()


def replay(
    space: Space, trace: Trace, entry: int, probed: Tensor, loss: Callable[[], Callable[[], Any]], batched: bool
) -> Tensor:
    """The loss for each of the outputs `probed` [probes, ...] of step `entry`: [probes, values].

    `loss()` gives one call of the loss from a clean slate.
    """

    def call(fresh: Callable[[], Any], output: Tensor, chunk: Chunk | None) -> Tensor:
        with _Replay(space, trace, entry, output, chunk):
            value = fresh()
        return torch.as_tensor(value).reshape(-1)

    with eagerly(), without_vmap_warnings():
        if batched:
            fresh, span = loss(), range(len(probed))
            return torch.vmap(lambda output: call(fresh, output, Chunk(None, span)), randomness="same")(probed)
        return torch.stack([call(loss(), output, None) for output in probed])


Fresh = Callable[[], Callable[[], Any]]  # -> one call of the loss, from a clean slate


class _WidenedLayers(TorchFunctionMode):
    """A convolution and a batch norm compare their operands' types before `Widening` sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LAYERS:
            args, kwargs = tree_map(widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def in_float32(space: Space, trace: Trace) -> Iterator[None]:
    """Around passes whose differences are wanted, since half precision would round those away."""
    with space.without_autocast(), ExitStack() as modes:
        if trace.has_halves:
            modes.enter_context(Widening())
            modes.enter_context(_WidenedLayers())
        yield


class Passes:
    """`clean` are the losses of the `trace`: [examples, tokens]. Use it within the calls that `loss` belongs to.

    What follows a probe runs in float32, and is compared with such a pass.
    A tape rounds a softmax in its own way, so its losses too are not quite those of the user's code.
    """

    def __init__(self, space: Space, trace: Trace, clean: Tensor, loss: Fresh) -> None:
        self.space = space
        self.trace = trace
        self.clean = clean
        self.loss = loss
        self._roundings: dict[tuple[int, bool, bool], Tensor] = {}  # how far the clean losses are from such a pass's

    def losses(self, entry: int, probed: Tensor, batched: bool = False, taped: bool = False) -> Tensor:
        """For each of the outputs `probed` [probes, ...] of step `entry`: [probes, examples, tokens].

        With `taped` none of the user's code is run again, but only the calls that follow from that step.
        """
        found = self._losses(entry, probed, batched, taped)
        tape = self.trace.tape
        if not self.trace.has_halves and (tape is None or not tape.has_written_out or (taped and not tape.escaped)):
            return found
        if (way := (entry, batched, taped)) not in self._roundings:
            unmoved = widened(self.trace.steps[entry].output).clone().unsqueeze(0)
            self._roundings[way] = self.clean - self._losses(entry, unmoved, batched, taped)
        return found + self._roundings[way]

    def _losses(self, entry: int, probed: Tensor, batched: bool, taped: bool) -> Tensor:
        tape = self.trace.tape
        with in_float32(self.space, self.trace):
            if taped and tape is not None and not tape.escaped:
                with without_vmap_warnings():
                    found = torch.vmap(partial(tape.rerun, entry), randomness="error")(probed)
            else:
                found = replay(self.space, self.trace, entry, probed, self.loss, batched)
        return found.detach().to(self.clean).reshape(-1, *self.clean.shape)
