"""A trainer as the host and the volunteers of a swarm see it: what they must have alike, and how they show that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from es.core import checkpoint, hardware, journal
from es.core.batches import fingerprint, quick_fingerprint
from es.core.protocols import Engine, Leader, Plan, Proof, Work
from es.core.space.parameters import layout
from es.evaluation.options import Options
from es.strategies.base import Strategy

SHARED_OPTIONS = ("chunk_size", "precision", "centre", "compile")
_SAMPLED_TENSORS, _SAMPLED_WEIGHTS = 8, 8


class Replica(Leader):
    """`unsearched` gives the module's other tensors, and `state(with_frozen)` what a checkpoint holds.

    `load` takes such a state, and `prepared` gets a batch ready for the present generation.
    """

    def __init__(
        self,
        strategy: Strategy[Any],
        engine: Engine[Any],
        options: Options,
        unsearched: Callable[[], dict[str, torch.Tensor]],
        state: Callable[[bool], dict[str, Any]],
        load: Callable[[dict[str, Any]], None],
        prepared: Callable[[Any], Any],
    ) -> None:
        self._strategy = strategy
        self._engine = engine
        self._options = options
        self._unsearched = unsearched
        self._state = state
        self._load = load
        self._prepared = prepared
        self.can_be_followed = engine.keeps_numbers
        self.least_state_bytes = sum(tensor.nbytes for tensor in strategy.space.tensors)

    @property
    def generation(self) -> int:
        return self._strategy.generation

    @cached_property
    def _machine(self) -> str:
        return ", ".join(map(str, hardware.describe(self._strategy.space.device).values()))

    def terms(self) -> dict[str, Any]:
        strategy = self._strategy
        return {
            "options": {name: getattr(self._options, name) for name in SHARED_OPTIONS},
            "settings": strategy.settings() | {"seed": strategy.seed},
            "shapes": fingerprint(list(layout(strategy.space.named() | self._unsearched()).items())),
            "unsearched": fingerprint(self._unsearched()),
        }

    def situation(self) -> tuple[dict[str, float], tuple[int, bool, int, bool], list[str]]:
        state = self._engine.state_dict()
        return self._strategy.controls(), tuple((state["plan"] or {}).values()), state.get("graphs", [])

    def proof(self) -> Proof:
        space = self._strategy.space
        places = np.unique(np.linspace(0, len(space.tensors) - 1, _SAMPLED_TENSORS).astype(int))
        rows = (space.tensors[place].detach().reshape(-1) for place in places)
        sample = [row[:: -(-len(row) // _SAMPLED_WEIGHTS)].to(space.device, torch.float64) for row in rows]
        return Proof(quick_fingerprint(space.tensors), torch.cat(sample).tolist(), self._machine)

    def checksum(self) -> int:
        space = self._strategy.space
        return fingerprint(space.tensors) if space.device.type == "cpu" else quick_fingerprint(space.tensors)

    def state(self, with_frozen: bool) -> bytes:
        return checkpoint.encode(self._state(with_frozen))

    def next_line(self) -> bytes:
        return journal.to_line({"step": self.generation + 1, **self._strategy.controls(), **self._engine.entry()})

    def load(self, state: bytes) -> None:
        self._load(checkpoint.decode(state))

    def set_controls(self, values: Mapping[str, Any]) -> None:
        for name in self._strategy.controls():
            setattr(self._strategy, name, values[name])

    def adopt(self, controls: Mapping[str, float], plan: Sequence[Any], graphs: list[str]) -> None:
        self.set_controls(controls)
        if self.situation()[1:] != (tuple(plan), graphs):
            self._engine.load_state_dict({"plan": vars(Plan(*plan)), "graphs": graphs})

    def work(self, batch: Any) -> Work:
        return self._engine.work(self._engine.ask(), self._prepared(batch))

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        self.set_controls(entry)
        self._engine.redo(entry, batch if batch is ... else self._prepared(batch))
