"""A generation of a strategy that asks for a population, and is told one loss for each member."""

from __future__ import annotations

import base64
import dataclasses
from functools import partial
from typing import Any

import numpy as np
import torch

from es.core.batches import row_count
from es.core.errors import InputError
from es.core.observations import Tally, pool
from es.core.population import Population
from es.core.protocols import Engine, Gathered, Plan, Share, Work
from es.evaluation.calls import Caller, Calls
from es.evaluation.evaluator import Evaluator
from es.strategies.base import Strategy
from es.strategies.shaping import centred_by_example


class PopulationEngine(Engine[Population]):
    """A job is a chunk of consecutive members."""

    has_members = True

    def __init__(self, strategy: Strategy[Any], caller: Caller) -> None:
        self._strategy = strategy
        self._caller = caller
        self._evaluator = Evaluator(caller)
        self._losses = np.empty(0)  # of the last generation
        self._reported = np.empty(0)  # likewise, if the objective only ranks
        self._observed = b""
        self._generation = -1  # that was settled last
        self._journalled: list[str] = []  # the signatures of compiled graphs, as the journal last had them
        self._has_new_graphs = False  # in the last generation

    def ask(self) -> Population:
        return self._for_an_update(self._strategy.ask())

    def _for_an_update(self, population: Population) -> Population:
        population.may_be_read_later = False
        population.team = self.team
        return population

    def work(self, trials: Population, batch: Any) -> Work:
        plan = self._plan(trials, batch)
        edges = np.append(np.arange(0, len(trials), plan.chunk_size), len(trials))
        chunks = len(edges) - 1
        numbers_per_member = self._examples(batch) if self._caller.options.centre else 1
        numbers_per_member += self._caller.objective.only_ranks

        def run(jobs: range) -> Share:
            share = range(edges[jobs.start], edges[jobs.stop])
            with self._evaluator.sharing(trials) as calls:
                losses = torch.empty(0, dtype=trials.space.loss_dtype)
                if share:
                    trials.focus(share)
                    losses = self._share_losses(calls, trials, share, batch)
                return Share(losses.numpy().reshape(-1), calls.tally.to_digits(), self._evaluator.refusal)

        remedy = "raise the population" + (" or lower the chunk size" if plan.chunk_size > 1 else "")
        advice = f"{len(trials)} members make only {chunks} chunks of {plan.chunk_size}: {remedy}"
        tally = Tally(trials.space.parts())
        return Work(
            run,
            edges * numbers_per_member,
            np.ones(chunks),
            plan,
            if_too_few=advice,
            observed_bytes=tally.digit_bytes,
            as_sums=tally.as_sums,
        )

    def _plan(self, population: Population, batch: Any) -> Plan:
        return self._evaluator.prepare(population, batch)

    def _share_losses(self, calls: Calls, population: Population, share: range, batch: Any) -> torch.Tensor:
        reduce: Any = self._caller.mean
        if self._caller.options.centre:
            reduce = partial(self._caller.example_means, self._examples(batch))
        losses = self._evaluator.losses(calls, population, share, batch, reduce)
        if not self._caller.objective.only_ranks:
            return losses
        reported = losses.new_tensor([self._caller.objective.reported(member) for member in share])
        return torch.column_stack([losses, reported])

    def losses_of(self, gathered: Gathered) -> np.ndarray:
        if not self._caller.objective.only_ranks:
            return gathered.numbers
        return gathered.numbers.reshape(self._strategy.settings()["population"], -1)[:, :-1].flatten()

    def reported(self, losses: np.ndarray) -> np.ndarray:
        return self._reported if self._caller.objective.only_ranks else losses

    def _examples(self, batch: Any) -> int:
        listed = len(batch) if isinstance(batch, list | tuple) else 0
        count = self._caller.objective.count_examples(batch) or row_count(batch) or listed
        if count < 2:
            raise InputError("centre needs a batch of two or more examples, or several episodes a member")
        return count

    def settle(self, trials: Population, batch: Any, gathered: Gathered) -> np.ndarray:
        if gathered.refusal is not None:
            self._evaluator.stop_batching(gathered.refusal)
        if self._caller.objective.only_ranks:
            self._reported = gathered.numbers.reshape(len(trials), -1)[:, -1]
        losses = self.losses_of(gathered)
        if self._caller.options.centre:
            losses = centred_by_example(losses.reshape(len(trials), -1))
        self._losses, self._generation = losses, trials.generation
        self._has_new_graphs = self._evaluator.settled != self._journalled
        self._journalled = self._evaluator.settled
        self._observed = b"" if gathered.observed is None else pool(gathered.observed)
        # With no finite loss the batch may be the cause, and must not reach the running statistics.
        if np.isfinite(losses).any():
            self._advance(trials, batch, self._observed)
        return losses

    def _advance(self, population: Population, batch: Any, observed: bytes) -> None:
        if batch is not ...:
            self._caller.advance_buffers(population, batch)
        if observed:
            Tally(population.space.parts()).absorb(observed)

    def tell(self, trials: Population, losses: np.ndarray) -> int:
        self._strategy.tell(trials, losses)
        return len(losses) * self._caller.objective.evaluations_per_member

    def repair(self, trials: Population, state: dict[str, Any]) -> None:
        self._strategy.repair(state, trials)

    @property
    def chunk_size(self) -> int | None:
        plan = self._evaluator.plan
        return None if plan is None else plan.chunk_size

    def state_dict(self) -> dict[str, Any]:
        plan = self._evaluator.plan
        state: dict[str, Any] = {"plan": None if plan is None else dataclasses.asdict(plan), "probing": None}
        if graphs := self._evaluator.settled:
            state["graphs"] = graphs
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._evaluator.adopt(None if state["plan"] is None else Plan(**state["plan"]))
        self._evaluator.settled = self._journalled = state.get("graphs", [])

    def entry(self) -> dict[str, Any]:
        """See docs/formats.md. Only the worker that writes the journal turns these bytes into base64."""
        assert self._evaluator.plan is not None
        little_endian = self._losses.astype(self._losses.dtype.newbyteorder("<"))
        entry = {
            self._losses.dtype.name: little_endian.tobytes(),
            "plan": list(vars(self._evaluator.plan).values()),
        }
        if self._observed:
            entry["observed"] = self._observed
        if self._has_new_graphs:
            entry["graphs"] = self._journalled
        if self._strategy.revised_at == self._generation:
            entry |= self._strategy.space.rules()
        return entry

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        if "revision" in entry:
            self._strategy.space.follow_rules(entry)
        population = self._for_an_update(self._strategy.ask_as_stored())
        kind = "float32" if "float32" in entry else "float64"
        losses = np.frombuffer(base64.b64decode(entry[kind]), np.dtype(kind).newbyteorder("<"))
        self._evaluator.adopt(Plan(*entry["plan"]))
        if "graphs" in entry:
            self._evaluator.settled = self._journalled = entry["graphs"]
        self._advance(population, batch, base64.b64decode(entry.get("observed", "")))
        self.tell(population, losses)
