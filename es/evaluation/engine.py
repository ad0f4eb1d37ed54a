"""A generation of a strategy that asks for a population, and is told one loss for each member."""

from __future__ import annotations

import base64
import dataclasses
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from es.core.batches import row_count, rows_of
from es.core.errors import InputError
from es.core.mirrored import MirroredPopulation
from es.core.noise.signs import upload
from es.core.observations import Tally
from es.core.population import Candidates, Population, spans
from es.core.protocols import Engine, Gathered, Objective, Options, Share, Work
from es.core.space.parameters import Space, Tie
from es.evaluation.calls import Caller, Calls
from es.evaluation.dispatcher import Dispatcher, Plan
from es.evaluation.halves import Halves, first_half
from es.strategies.base import Strategy
from es.strategies.diagnostics import UNKNOWN, compare_members
from es.strategies.shaping import centred_by_example

_FIRST_LAP = 16  # examples; each later lap doubles those seen


class PopulationEngine(Engine[Population]):
    """A job is a chunk of consecutive members. A member's result is a row: its loss, and then its columns.

    Those are what the objective has `measured`, and the loss's further named values. With the option `centre`, the row
    that is gathered begins with a loss for each example. Otherwise, with `diagnose`, those of the first members end
    with their `Halves`.
    """

    def __init__(self, strategy: Strategy[Any], caller: Caller) -> None:
        self._strategy = strategy
        self._caller = caller
        self._dispatcher = Dispatcher(caller)
        has_halves = caller.options.diagnose and self.scores_every_example and not caller.options.centre
        self._halves = Halves(caller) if has_halves else None
        self._rows = np.empty((0, 1))  # of the generation that was settled last
        self._observed = b""

    @property
    def _columns(self) -> list[str]:
        return [*self._caller.objective.columns, *self._caller.further_names]

    def ask(self) -> Population:
        population = self._strategy.ask()
        population.keeps_mean = False  # No user ever sees it.
        population.team = self.team
        return population

    def work(self, trials: Population, batch: Any) -> Work:
        plan = self._plan(trials, batch)
        edges = np.append(np.arange(0, len(trials), plan.chunk_size), len(trials))
        chunks = len(edges) - 1
        width = (self._examples(batch) if self._caller.options.centre else 1) + len(self._columns)
        halved, more, _ = size = self._halved(trials, batch)
        edge = edges[edges.searchsorted(halved)]

        def run(jobs: range) -> Share:
            share = range(edges[jobs.start], edges[jobs.stop])
            with self._dispatcher.sharing(trials) as calls:
                rows = [torch.empty(0, dtype=trials.space.loss_dtype).numpy()]
                if share:
                    trials.focus(share)
                if first := range(share.start, min(share.stop, edge)):
                    rows += self._with_halves(calls, trials, first, batch, *size)
                if rest := range(max(share.start, edge), share.stop):
                    rows.append(self._with_columns(self._losses(calls, trials, rest, batch), rest).numpy())
                return Share(np.concatenate(rows, None), calls.tally.to_digits(), self._dispatcher.fallback_reason)

        remedy = "raise the population" + (" or lower the chunk size" if plan.chunk_size > 1 else "")
        advice = f"{len(trials)} members make only {chunks} chunks of {plan.chunk_size}: {remedy}"
        tally = Tally(trials.space.parts())
        return Work(
            run,
            edges * width + edges.clip(max=halved) * more,
            np.ones(chunks),
            plan,
            if_too_few=advice,
            observed_bytes=tally.digit_bytes,
            as_sums=tally.as_sums,
        )

    def _plan(self, population: Population, batch: Any) -> Plan:
        return self._dispatcher.prepare(population, batch)

    def _losses(self, calls: Calls, population: Population, share: range, batch: Any) -> torch.Tensor:
        reduce: Any = self._caller.mean
        if self._caller.options.centre:
            reduce = partial(self._caller.example_means, self._examples(batch))
        return self._dispatcher.losses(calls, population, share, batch, reduce)

    def _halved(self, population: Population, batch: Any) -> tuple[int, int, int]:
        return (0, 0, 0) if self._halves is None else self._halves.size(population, batch)

    def _with_halves(
        self, calls: Calls, population: Population, span: range, batch: Any, halved: int, width: int, examples: int
    ) -> list[np.ndarray]:
        """The rows of the members that have halves, and those of the rest of their last chunk."""
        assert self._halves is not None
        assert self._dispatcher.plan is not None
        reduced = self._dispatcher.losses(calls, population, span, batch, partial(self._halves.reduce, examples))
        rows, count = self._with_columns(reduced[:, 0], span).numpy(), halved - span.start
        halves = self._halves.of(reduced.numpy(), width, population, span, batch, self._dispatcher.plan)
        return [np.column_stack([rows[:count], halves[:count]]), rows[count:]]

    def _with_columns(self, losses: torch.Tensor, share: range) -> torch.Tensor:
        objective, parts = self._caller.objective, [losses]
        if columns := list(objective.columns):
            parts.append(torch.from_numpy(np.array([*map(objective.measured, share)], float)).to(losses.dtype))
            if parts[-1].shape != (len(share), len(columns)):
                raise InputError(f"measured(member) must give one number for each of the columns {columns}")
        if self._caller.further_names:
            parts.append(self._dispatcher.further)
        return torch.column_stack(parts) if len(parts) > 1 else losses

    def _examples(self, batch: Any) -> int:
        listed = len(batch) if isinstance(batch, list | tuple) else 0
        count = self._caller.objective.count_examples(batch) or row_count(batch) or listed
        if count < 2:
            raise InputError("centre needs a batch of two or more examples, or several episodes a member")
        return count

    def settle(self, trials: Population, batch: Any, gathered: Gathered) -> np.ndarray:
        if gathered.fallback_reason is not None:
            self._dispatcher.stop_batching(gathered.fallback_reason)
        self._rows, first, mean = self._parted(gathered.numbers, trials, batch)
        if self._caller.options.diagnose:
            self.reading = compare_members(self._rows[:, 0], first, mean, trials.is_mirrored)
        self._observed = b"" if gathered.observed is None else Tally(trials.space.parts()).pool(gathered.observed)
        self._count_steps(self._rows, self._columns)
        losses = self._rows[:, 0].copy()
        # With no finite loss the batch may be the cause, and must not reach the running statistics.
        if np.isfinite(losses).any():
            self._advance(trials, batch, self._observed)
        return losses

    def _parted(self, numbers: np.ndarray, trials: Population, batch: Any) -> tuple[np.ndarray, ...]:
        """All members' rows. And for those that have halves, the loss on the first, and the mean over both."""
        if self._caller.options.centre:
            by_example, measured = np.hsplit(numbers.reshape(len(trials), -1), [examples := self._examples(batch)])
            with np.errstate(all="ignore"):
                first, total = (
                    (by_example * by).cumsum(1)[:, -1] for by in (first_half(examples, examples), np.ones(1))
                )
            return np.column_stack([centred_by_example(by_example), measured]), first, total / examples
        (halved, more, _), width = self._halved(trials, batch), 1 + len(self._columns)
        longer = numbers[: halved * (width + more)].reshape(halved, width + more)
        rows = np.concatenate([longer[:, :width], numbers[longer.size :].reshape(-1, width)])
        return rows, longer[:, -max(more, 1)], longer[:, -1 if more == 2 else 0]

    def _count_steps(self, rows: np.ndarray, columns: list[str]) -> None:
        if "env_steps" in columns:
            counts = rows[:, 1 + columns.index("env_steps")]
            self.env_steps += int(counts[np.isfinite(counts)].sum(dtype=np.float64))

    def _advance(self, population: Population, batch: Any, observed: bytes) -> None:
        if batch is not ... and not self._dispatcher.leaves_buffers:
            self._caller.advance_buffers(population, batch)
        if observed:
            Tally(population.space.parts()).absorb(observed)

    def tell(self, trials: Population, losses: np.ndarray) -> int:
        self._strategy.tell(trials, losses)
        return len(losses) * self._caller.objective.evaluations_per_member

    def reported(self, losses: np.ndarray) -> np.ndarray:
        return self._rows[:, 1 + self._columns.index("reported")] if "reported" in self._columns else losses

    def measures(self) -> dict[str, np.ndarray]:
        own = {"env_steps", "reported"}.intersection(self._caller.objective.columns)
        return {name: self._rows[:, at] for at, name in enumerate(self._columns, 1) if name not in own}

    @property
    def chunk_size(self) -> int | None:
        plan = self._dispatcher.plan
        return None if plan is None else plan.chunk_size

    def state_dict(self) -> dict[str, Any]:
        plan = self._dispatcher.plan
        return {"plan": plan and dataclasses.asdict(plan), "graphs": self._dispatcher.signatures}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dispatcher.adopt(state["plan"] and Plan(**state["plan"]))
        self._dispatcher.signatures = state["graphs"]

    def entry(self) -> dict[str, Any]:
        """See docs/formats.md. Only the worker that writes the journal turns these bytes into base64."""
        assert self._dispatcher.plan is not None
        rows, space = self._rows, self._strategy.space
        entry = {
            rows.dtype.name: rows.astype(rows.dtype.newbyteorder("<")).tobytes(),
            "plan": list(vars(self._dispatcher.plan).values()),
            "graphs": self._dispatcher.signatures,
            "views": list(space.ties.items()),
            "padding_rows": list(space.padding_rows.items()),
            "guarded": self._strategy.guards_losses,
        }
        if self._columns:
            entry["columns"] = self._columns
        if self.reading is not None:
            entry |= {name: self.reading[name] for name in ("signal", "ties")}
        if self._observed:
            entry["observed"] = self._observed
        return entry

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        """The step follows the line's rules. A replay's module is only a stand-in, which shows no ties of its own."""
        strategy, space = self._strategy, self._strategy.space
        kind = "float32" if "float32" in entry else "float64"
        numbers = np.frombuffer(base64.b64decode(entry[kind]), np.dtype(kind).newbyteorder("<"))
        self._dispatcher.adopt(Plan(*entry["plan"]))
        self._dispatcher.signatures = entry["graphs"]
        self.reading = {name: entry.get(name) for name in UNKNOWN}
        own_rules = space.ties, space.padding_rows, strategy.guards_losses
        try:
            space.ties = {index: Tie(*tie) for index, tie in entry["views"]}
            space.padding_rows = dict(entry["padding_rows"])
            strategy.guards_losses = entry["guarded"]
            population = self.ask()
            population.is_from_philox = entry.get("philox", False)
            if isinstance(population, MirroredPopulation):
                population.reuse_noise(entry.get("windows", 1))
            self._advance(population, batch, base64.b64decode(entry.get("observed", "")))
            rows = numbers.reshape(len(population), -1)
            self._count_steps(rows, entry.get("columns", []))
            self.tell(population, rows[:, 0])
        finally:
            space.ties, space.padding_rows, strategy.guards_losses = own_rules


class RaceEngine(PopulationEngine):
    """Racing: a pair of members is scored on more of the batch only while neither is clearly ahead."""

    scores_every_example = False

    def _plan(self, population: Population, batch: Any) -> Plan:
        plan = super()._plan(population, batch)
        plan.chunk_size += plan.chunk_size % 2  # a pair must stay together
        return plan

    def _losses(self, calls: Calls, population: Population, share: range, batch: Any) -> torch.Tensor:
        assert self.chunk_size is not None
        races = [self._race(calls, population, chunk, batch) for chunk in spans(share, self.chunk_size)]
        means, further = zip(*races, strict=True)
        self._dispatcher.further = torch.cat(further)
        return torch.from_numpy(np.concatenate(means)).to(population.space.loss_dtype)

    def _race(self, calls: Calls, population: Any, span: range, batch: Any) -> tuple[np.ndarray, torch.Tensor]:
        """Each member's mean loss on the examples that its pair needed, and its further values on the first lap.

        The test is a paired t-test on the examples so far. It is made after each lap with no correction for the
        repeats, so the population's `confidence` holds for each look and not for the whole race.
        """
        from scipy.special import stdtrit

        count = row_count(batch)
        if count is None:
            raise InputError("racing needs tensors with a row for each example: pass those, or drop confidence")
        laps = itertools.takewhile(lambda edge: edge < count, (_FIRST_LAP << lap for lap in itertools.count()))
        members = population.rows(span)  # Those that are still running. They are made once, for all laps.
        running, seen = np.arange(len(span)), np.empty((len(span), 0))
        means = np.empty(len(span))
        for start, stop in itertools.pairwise([0, *laps, count]):
            field = Candidates(population.space, members, population.seed, population.generation)
            lap = rows_of(batch, slice(start, stop), count)
            values = self._dispatcher.losses(calls, field, range(len(field)), lap, torch.clone).double().numpy()
            if start == 0:
                further = self._dispatcher.further
            if values.shape[1] % (stop - start):
                raise InputError("racing needs one value an example from the loss: return those, or drop confidence")
            with np.errstate(invalid="ignore", over="ignore"):  # a failed member loses at once
                seen = np.concatenate([seen, values.reshape(len(values), stop - start, -1).mean(2)], axis=1)
                means[running] = seen.mean(1)
                if stop == count:
                    break
                gaps = seen[0::2] - seen[1::2]
                bar = stdtrit(stop - 1, population.confidence) * gaps.std(1, ddof=1) / np.sqrt(stop)
                close = np.repeat(np.abs(gaps.mean(1)) <= bar, 2)
            if not close.any():
                break
            running, seen = running[close], seen[close]
            members = members[upload(np.flatnonzero(close), members.device)]
        return means, further


def scorer(space: Space, objective: Objective, options: Options, batch: Callable[[], Any]) -> Callable[..., np.ndarray]:
    """A function that gives the losses of any population, or of its first `count` members, on this worker alone.

    No strategy need be behind the population, and no notice is given. `batch` is called once, for a prepared batch.
    """
    caller, prepared = Caller(space, objective, options, lambda _: None), cache(batch)
    dispatcher_for = cache(lambda size: Dispatcher(caller))  # A chunk size suits one size of population.

    def losses_of(population: Population, count: int | None = None) -> np.ndarray:
        dispatcher, members = dispatcher_for(len(population)), range(len(population))[:count]
        dispatcher.prepare(population, prepared())
        with dispatcher.sharing(population) as calls:
            population.focus(members)
            return dispatcher.losses(calls, population, members, prepared(), caller.mean).numpy()

    return losses_of
