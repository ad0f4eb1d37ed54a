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

from es.activity.layers import LAYERS
from es.activity.replay import replay
from es.activity.trace import Trace
from es.core.space.parameters import Space
from es.evaluation.precision import Widening, widened
from es.evaluation.vmap.chunk import without_vmap_warnings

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
