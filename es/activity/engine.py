"""A generation of `ActivityES`, as the trainer sees it."""

from __future__ import annotations

from typing import Any

import numpy as np

from es.activity.prober import Prober
from es.activity.probes import Estimate, Probes
from es.activity.strategy import ActivityES
from es.core.errors import NonFiniteError
from es.core.protocols import Engine, Exchange, Gathered, Share, Work
from es.evaluation.calls import Caller


class ActivityEngine(Engine[Probes]):
    """Every worker makes the clean pass. A job is a chunk of probes, and the losses are those of the examples."""

    scores_every_example = False
    needs_example_losses = True
    keeps_numbers = False  # They are many, and an update reads the data too.

    def __init__(self, strategy: ActivityES, caller: Caller) -> None:
        self._strategy = strategy
        self._caller = caller
        self._prober = Prober(caller)
        self._clean_losses = np.empty(0)
        self._estimates: list[Estimate] = []
        self._has_tied = False

    def ask(self) -> Probes:
        return self._strategy.probes()

    def work(self, trials: Probes, batch: Any) -> Work:
        if self._caller.options.compile and not trials.is_local:
            self._caller.notify("the loss runs uncompiled, as the probes of the full estimator have no compiled path")
        self._clean_losses = self._prober.begin(trials, batch).mean(1).cpu().numpy()
        sizes = [job.size for job in self._prober.jobs]
        few = f"the probes make only {len(sizes)} chunks: raise probes, or lower the chunk size"
        return Work(
            run=lambda jobs: Share(self._prober.run(jobs)),
            edges=np.cumsum([0, *sizes]),
            costs=np.array([job.cost for job in self._prober.jobs]),
            plan=sizes,
            typical_losses=self._clean_losses,
            if_too_few=None if trials.is_local else few,
        )

    def follow_up(self, gathered: Gathered, exchange: Exchange | None) -> None:
        self._estimates = self._prober.estimates(gathered.numbers, exchange)
        self._has_tied = not gathered.numbers.any() and not any(each.gradient.any() for each in self._estimates)

    def settle(self, trials: Probes, batch: Any, gathered: Gathered) -> np.ndarray:
        if not np.isfinite(self._clean_losses).any():
            raise NonFiniteError(
                f"all {len(self._clean_losses)} losses of generation {trials.generation} are NaN or infinite, so the "
                "weights were left as they were: check the loss and the batch, or lower lr"
            )
        self._caller.advance_buffers(trials, batch)
        tally = self._prober.tally
        tally.absorb(tally.to_bytes())  # every worker has seen the same
        return self._clean_losses

    def tell(self, trials: Probes, losses: np.ndarray) -> int:
        estimates, self._estimates = self._estimates, []
        self._strategy.descend(estimates)
        return self._prober.evaluations

    def has_tied(self, losses: np.ndarray) -> bool:
        return self._has_tied

    def repair(self, trials: Probes, state: dict[str, Any]) -> None:
        self._strategy.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {"plan": None, "probing": self._prober.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prober.load_state_dict(state["probing"])
