"""Seeing that all workers use the same parameters in the same order.

FSDP pairs messages by their order. If workers differed, it would wait for ever, or mix up tensors of one shape.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from es.core.batches import tensors_in
from es.core.protocols import Transport

_CALL = b"c"  # of a block, with its number
_END = b"e"  # of the pass, with a checksum of what the backward pass will reach


class OutOfStep(BaseException):
    """All workers raise it together. It is no Exception, so that no loss catches it."""


class Lockstep:
    """Make it after sharding, so that its hooks run around FSDP's. If `root` gives None, it raises `OutOfStep`."""

    def __init__(self, root: nn.Module, blocks: Sequence[nn.Module], group: Transport) -> None:
        self._root = root
        self._group = group
        self._is_watching = False
        self._used: list[set[Any]] = []  # parameters, and the autograd nodes of the blocks' inputs and outputs
        root.register_forward_hook(_require_loss)
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._agree, _CALL, number), prepend=True)
            block.register_forward_hook(self._note, prepend=True)

    def run(self, forward_pass: Callable[[], Tensor]) -> Tensor | None:
        """The loss, or None if the workers did not stay in step. A collective, within the root's forward pass."""
        self._is_watching = True
        self._used = [{parameter} for parameter in self._root.parameters()]
        try:
            loss = forward_pass()
            reached = _graph_of(loss)
            self._agree(_END, zlib.crc32(bytes(reached.isdisjoint(used) for used in self._used)))
        except OutOfStep:
            return None
        finally:
            self._is_watching = False
            self._used = []
        return loss

    def _note(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._is_watching:
            self._used += [{parameter} for parameter in block.parameters()]
            self._used += [{tensor.grad_fn for tensor in tensors_in(values)} for values in (inputs, outputs)]

    def _agree(self, event: bytes, number: int, *_: Any) -> None:
        mine = event + number.to_bytes(4)
        if self._is_watching and self._group.gather(mine) != mine * self._group.size:
            raise OutOfStep


def _require_loss(root: nn.Module, inputs: Any, loss: Tensor | None) -> None:
    if loss is None:  # Only now, so that FSDP has ended its pass.
        raise OutOfStep


def _graph_of(loss: Tensor) -> set[Any]:
    """The autograd nodes that its backward pass would run, and the parameters that would get a gradient."""
    nodes: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            if sources := node.next_functions:
                waiting += [source for source, _ in sources]
            else:
                nodes.add(getattr(node, "variable", node))
    return nodes
