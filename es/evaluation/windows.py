"""The engine for an `Unrolled`. Members' states stay on the worker that evaluates them."""

from __future__ import annotations

from typing import Any

import torch

from es.core.errors import InputError
from es.core.mirrored import MirroredPopulation
from es.core.noise.philox import Key, Stream
from es.core.population import Population
from es.core.protocols import Share, Work
from es.evaluation.calls import Caller
from es.evaluation.engine import PopulationEngine
from es.evaluation.unrolled import WINDOW, States, Window
from es.strategies.base import Strategy
from es.strategies.openes import OpenES


class WindowEngine(PopulationEngine):
    is_pinned = True

    def __init__(self, strategy: Strategy[Any], caller: Caller) -> None:
        if not isinstance(strategy, OpenES) or strategy.settings()["baseline"] != "pairs":
            raise InputError(
                "windows of an unroll need es.OpenES, with pairs: for any other search, set truncation to the horizon"
            )
        if caller.options.audit or caller.options.centre:
            raise InputError("an Unrolled allows no audit, as one worker has each state, and no centre: leave them out")
        super().__init__(strategy, caller)
        self._held: dict[int, States] = {}  # by the generation that starts from them: this one, and the next
        self._placement: tuple[int, int] | None = None

    def work(self, trials: Population, batch: Any) -> Work:
        assert isinstance(trials, MirroredPopulation)
        trials.reuse_noise(self._caller.objective.windows)
        work, generation, workers = super().work(trials, batch), trials.generation, self._caller.workers()
        size = self.chunk_size or 1

        def run(jobs: range) -> Share:
            self._settle_placement((workers, size if workers > 1 else 0), generation)
            before, share = self._held.get(generation), range(len(trials))[jobs.start * size : jobs.stop * size]
            is_new = trials.begins_anew() | (before is None)
            window = Window(before, is_new, Key(trials.seed, Stream.LOSS, generation, parameter=1), {})
            token = WINDOW.set(window)
            try:
                found = work.run(jobs)
            finally:
                WINDOW.reset(token)
            parts = zip(*(window.after[first] for first in sorted(window.after)), strict=True)
            self._held = {generation: before} if before is not None else {}
            self._held[generation + 1] = States(share, [torch.cat(part) for part in parts])
            return found

        return work._replace(run=run, is_pinned=True)

    def _settle_placement(self, placement: tuple[int, int], generation: int) -> None:
        """The members are dealt anew if the workers or the chunks change. All workers see that alike."""
        if self._placement not in (None, placement):
            self._held = {}
        if generation and generation not in self._held:
            self._caller.notify(
                f"all unrolls begin again at step {generation + 1}, as their states are not at hand: a worker was "
                "lost, the chunks have changed, or the checkpoint is of another loss"
            )
        self._placement = placement

    def _advance(self, population: Population, batch: Any, observed: bytes) -> None:
        """Running statistics move on a glimpse, and not on a whole unroll."""
        short = batch if batch is ... else self._caller.objective.shortened(population.space.module, batch).for_sizing
        super()._advance(population, short, observed)

    def entry(self) -> dict[str, Any]:
        return super().entry() | {"windows": self._caller.objective.windows}

    def own_states(self) -> list[Any] | None:
        """This worker's first member, and the tensors of its members' states."""
        held = self._held.get(self._strategy.generation)
        return None if held is None else [held.members.start, held.tensors]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._held, self._placement = {}, None
        if (stored := state.get("unrolls")) and stored["windows"] == self._caller.objective.windows:
            members, device = range(self._strategy.settings()["population"]), self._strategy.space.device
            self._held[self._strategy.generation] = States(members, [tensor.to(device) for tensor in stored["states"]])

    def joined(self, everyones: list[Any]) -> dict[str, Any] | None:
        """What a checkpoint holds of all workers' `own_states`. Each may have them all, or a lost worker's may lack."""
        if not all(everyones):
            return None
        parts = zip(*{first: tensors for first, tensors in everyones if tensors}.values(), strict=True)
        states = [torch.cat([tensor.cpu() for tensor in part]) for part in parts]
        is_whole = all(len(tensor) == self._strategy.settings()["population"] for tensor in states)
        return {"windows": self._caller.objective.windows, "states": states} if is_whole else None
