"""Seeing that all workers call the same blocks in the same order. If they did not, FSDP would wait for ever."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from es.protocols import Transport

_END = -1  # in place of a block's number


class _OutOfStep(BaseException):
    """All workers raise it together. It is no Exception, so that no loss catches it."""


class Lockstep:
    """Make it after the blocks are sharded, so that its hooks run before their weights are gathered."""

    def __init__(self, blocks: Sequence[nn.Module], group: Transport) -> None:
        self._group = group
        self._is_watching = False
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._agree, number), prepend=True)

    def run(self, own: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        """`own()` if the workers stay in step, and else `otherwise()`, which must be the same on all. A collective."""
        self._is_watching = True
        try:
            loss = own()
            self._agree(_END)
            return loss
        except _OutOfStep:
            pass
        finally:
            self._is_watching = False
        return otherwise()

    def _agree(self, number: int, *_: Any) -> None:
        if not self._is_watching:
            return
        mine = number.to_bytes(4, signed=True)
        if self._group.gather(mine) != mine * self._group.size:
            raise _OutOfStep
