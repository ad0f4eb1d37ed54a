"""The loop of every search."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from es.core import checkpoint
from es.core.batches import fingerprint
from es.core.errors import NonFiniteError, TrainingError
from es.core.noise.philox import MAX_SEED
from es.core.population import as_rows
from es.distributed.transport import Transport, differing_ranks
from es.search.folder import Evaluate, SearchFolder, StoredSearch, read_checkpoint
from es.search.lagrangian import Lagrangian
from es.search.log import EvaluationLog
from es.search.plan import Callback, Points, Result, SearchPlan, Standing, around
from es.search.pools import Pool, Ranks
from es.search.restarts import Restarts
from es.strategies.base import Strategy
from es.strategies.cmaes import CMAES
from es.strategies.compact_ga import CompactGA
from es.strategies.gaussian import GaussianStrategy

_HOPELESS = 1e-3  # A run ends when its costs vary by less than this share of its distance from the best.
_DRIFT_CHECK_EVERY = 32  # generations
_CHECKPOINT_SHARE = 0.02  # of a search's time, at the most


class SearchLoop:
    """Runs a strategy on a function, and starts a new *run* of it whenever it stops.

    Every worker runs the same loop with a strategy of its own, and the evaluation log shares the points among them.
    `NoisySearch` and `SurrogateSearch` change how a generation is measured, and `FrontSearch` how it is told.

    Once a search is asynchronous, one loop feeds a pool, and a generation is the points that happen to end next.

    `_STATE` names what a checkpoint holds besides the strategy: attributes, without their underscore. Each is made of
    arrays and plain values, or is an object whose attributes are. Their names are part of the stored format.
    """

    _STATE: ClassVar[tuple[str, ...]] = ("generations", "restarts", "lagrangian", "lowest", "lowest_of_run", "is_late")

    def __init__(self, plan: SearchPlan, evaluate: Evaluate, transport: Transport, callback: Callback | None) -> None:
        self._plan, self._evaluate, self._transport = plan, evaluate, transport
        self._callback: Callable[[Standing], Any] | None = None
        if callback is not None:
            self._callback = lambda standing: callback(plan.result_of(standing))
        strategy = plan.strategy()
        self._log = EvaluationLog(plan, evaluate, transport)
        self._restarts = Restarts(plan.restarts, strategy.settings()["population"], plan.seed)
        self._generations = 0
        self._lowest = math.inf  # of the costs in all runs. The start has no say in when they end.
        self._next_checkpoint = 0.0
        self._has_drifted = False
        self._is_late = bool(plan.asynchronous) and plan.workers > 1  # whether it is asynchronous
        self._pool: Pool | None = None
        self._begin_run(strategy)
        # As a member of the first generation, the start leaves no worker idle.
        self._start_is_a_member = plan.variables is not None or plan.noisy or plan.objectives > 1 or self._is_late
        if self._start_is_a_member:
            for start in plan.starts or [strategy.mean]:
                strategy.inject(start)

    def _begin_run(self, strategy: Strategy[Any]) -> None:
        self._strategy = strategy
        self._population: int = strategy.settings()["population"]  # that this run began with
        self._lagrangian = Lagrangian(self._plan.space.size)
        self._lowest_of_run = math.inf

    def search(self, progress: bool) -> Result:
        plan, log = self._plan, self._log
        with ExitStack() as stack:
            if plan.out is not None:
                self._resume(plan.out, stack)
            total = plan.budget if plan.budget < sys.maxsize else None
            self._bar = stack.enter_context(closing(tqdm(total=total, unit=" evaluations", disable=not progress)))
            if not log.count and not self._start_is_a_member:
                log.measure(as_rows(_start_of(self._strategy))[None])
            message = self._ending(self._standing(False)) if log.best is not None or log.count >= log.budget else None
            while message is None and not self._is_asynchronous():
                message = self._round()
            return plan.result_of(self._finish(message) if message else self._go_on_asynchronously())

    def _round(self) -> str | None:
        """A generation, and any restart after it. Returns why the search ends, if it does."""
        self._checkpoint_if_due()
        reasons = self._generation()
        self._generations += 1
        standing = self._standing(self._callback is not None)
        self._show(standing)
        is_called_off, reasons = self._report(standing, reasons)
        message = self._ending(standing, is_called_off, reasons)
        searched = self._log.count - 1  # without the start
        if message is None and (reasons or self._restarts.is_overdue(searched)):
            self._restart(*self._restarts.next(searched))
        return message

    def _show(self, standing: Standing) -> None:
        if not self._bar.disable:
            words = [f"best {standing.value:.6g}"] if self._plan.objectives == 1 else []
            self._bar.set_postfix_str(", ".join(words + ["infeasible"] * (not standing.feasible)), False)
            self._bar.update(standing.nfev - self._bar.n)

    def _is_asynchronous(self) -> bool:
        """All workers decide alike. Once it is, it stays so, as its log cannot be asked for again in that order."""
        plan = self._plan
        if plan.asynchronous is None and not self._is_late and plan.workers > 1 and self._log.times_vary():
            self._is_late, self._next_checkpoint = True, 0.0
            self._transport.notify(
                "run times vary, so workers no longer wait for one another, and the result depends on the order in "
                "which they finish: to prevent that, turn asynchronous off"
            )
        if plan.asynchronous is not None:
            self._is_late = plan.asynchronous and (self._is_late or plan.workers > 1)
        return self._is_late

    def _go_on_asynchronously(self) -> Standing:
        def to_the_end() -> Standing:
            self._fit_to_the_pool()
            while (message := self._round()) is None:
                pass
            return self._finish(message)

        transport, evaluate, callback = self._transport, self._evaluate, self._callback
        if transport.size == 1:
            self._pool = evaluate if isinstance(evaluate, Pool) else Pool(evaluate)
            with closing(self._pool):
                return to_the_end()

        def send_news(standing: Standing) -> bool:
            ranks.announce("news", standing.as_json())
            return ranks.is_called_off

        self._pool = ranks = Ranks(evaluate, transport)
        self._callback = send_news if any(transport.gather_values(callback is not None)) else None
        self._transport = self._log.transport = Transport()
        return Standing(
            **ranks.serve(lambda: to_the_end().as_json(), lambda news: callback and callback(Standing(**news)))
        )

    def _fit_to_the_pool(self) -> None:
        """A member for each worker keeps points about one generation late. More would only cost evaluations."""
        if isinstance(self._strategy, CMAES) and "population" not in self._plan.options:
            plan = dataclasses.replace(self._plan, least_population=self._plan.workers)
            least = self._population if self._restarts.count else plan.strategy().settings()["population"]
            self._strategy.resize(population := max(least, plan.workers))
            self._population = population

    def _generation(self) -> list[str]:
        """Ask, measure and tell. Returns the reasons to end this run."""
        strategy: Any = self._strategy
        if self._pool is not None:
            rows, measures = self._log.collect(self._pool, strategy.draw(), self._population)
            return self._learn(partial(strategy.tell_late, rows), measures) if len(rows) == self._population else []
        population = strategy.ask()
        points = population if self._plan.is_plain else as_rows(population.members(0, range(len(population))))
        return self._learn(partial(strategy.tell, population), self._measure(points))

    def _learn(self, tell: Callable[..., None], measures: np.ndarray) -> list[str]:
        costs = self._lagrangian.costs(measures)
        try:
            tell(self._plan.sign * costs)
        except NonFiniteError:
            return ["nonfinite"] if self._log.count < self._log.budget else []
        self._lagrangian.adapt(measures)
        return self._reasons_to_stop(costs)

    def _measure(self, points: Points) -> np.ndarray:
        """The measures by which a generation is ranked: [members, 1 + constraints]."""
        return self._log.measure(points)

    def _reasons_to_stop(self, costs: np.ndarray) -> list[str]:
        """The strategy's own, or "hopeless" if it has settled in a basin that is worse than an earlier run's."""
        strategy = self._strategy
        reasons = list(strategy.stop())
        if self._plan.is_constrained:  # The costs of two runs then cannot be compared.
            return reasons
        self._lowest_of_run = min(self._lowest_of_run, float(costs.min()))
        self._lowest = min(self._lowest, self._lowest_of_run)
        behind = self._lowest_of_run - self._lowest
        if reasons or not behind or not isinstance(strategy, GaussianStrategy):
            return reasons
        return ["hopeless"] if strategy.history.spread() < _HOPELESS * behind else []

    def _standing(self, is_read: bool) -> Standing:
        """`is_read`: whether a user will see it."""
        if self._log.best is None:
            raise self._log.all_failed()
        violation, cost, row = self._log.best
        return Standing(
            row, self._plan.sign * cost, self._log.count, self._generations, self._restarts.count, not violation
        )

    def _report(self, standing: Standing, reasons: list[str]) -> tuple[bool, list[str]]:
        """Tell the folder and the callback. Returns whether any worker's callback says stop, and rank 0's reasons."""
        transport, strategy = self._transport, self._strategy
        if self._log.folder is not None:
            line = {"evaluations": standing.nfev, "restarts": standing.restarts, "step_sizes": self._step_sizes()}
            self._log.folder.generations.append(line | {"population": strategy.settings()["population"]})
        is_called_off = self._callback is not None and bool(self._callback(standing))
        if transport.size > 1:
            mean = strategy.space.tensors if self._generations % _DRIFT_CHECK_EVERY == 0 else None
            mine = np.array([is_called_off, bool(reasons), fingerprint((strategy.settings(), mean))], np.int64)
            wishes, stops, checksums = np.frombuffer(transport.gather(mine.tobytes()), np.int64).reshape(-1, 3).T
            is_called_off = bool(wishes.any())
            reasons = self._log.agreed(reasons) if stops[0] else []
            if ranks := differing_ranks(checksums):
                self._repair(ranks)
        if self._plan.out is not None and transport.names[0] != 0:
            raise TrainingError("rank 0 was lost, and it writes the search's folder: start the job again")
        return is_called_off, reasons

    def _repair(self, ranks: str) -> None:
        self._load(checkpoint.decode(self._transport.from_first(lambda: checkpoint.encode(self._state()))))
        if not self._has_drifted:
            self._transport.notify(f"workers {ranks} had drifted apart by rounding, so all now follow worker 0")
        self._has_drifted = True

    def _step_sizes(self) -> dict[str, float]:
        """By variable, as a share of its range. For a vector, its smallest and largest."""
        if not hasattr(self._strategy, "coordinate_deviations"):
            return {}
        sizes, variables = self._strategy.coordinate_deviations(), self._plan.variables
        if variables is None:
            return {"smallest": float(sizes.min()), "largest": float(sizes.max())}
        names = list(variables.by_name)
        return {names[column]: float(size) for column, size in zip(variables.numeric, sizes, strict=False)}

    def _ending(self, standing: Standing, is_called_off: bool = False, reasons: list[str] | None = None) -> str | None:
        """Why the search ends, if it does."""
        plan = self._plan
        if plan.target is not None and standing.feasible and plan.sign * standing.value <= plan.sign * plan.target:
            return "target"
        if is_called_off:
            return "callback"
        if reasons and plan.restarts is None:
            return ", ".join(reasons)
        if self._log.count >= self._log.budget:
            return "max_evaluations"
        return "exhausted" if self._log.is_exhausted else None

    def _restart(self, population: int, shrink: float, seed: int) -> None:
        strategy = self._plan.strategy(population=population, seed=seed)
        if shrink != 1 and hasattr(strategy, "sigma"):
            strategy.sigma *= shrink
        self._begin_run(strategy)
        if self._pool is not None:
            self._log.disown(self._pool)
            self._fit_to_the_pool()

    def _final_standing(self) -> Standing:
        if self._pool is not None:  # What is under way has been paid for.
            self._log.collect(self._pool, iter(()), sys.maxsize)
        self._log.spend_pending()
        return self._standing(True)

    def _finish(self, message: str) -> Standing:
        standing, labels_of = self._final_standing(), self._plan.labels_of
        self._show(standing)
        if not standing.feasible:
            message = "infeasible"
            self._transport.notify(
                "no feasible point was found: the result is the one that breaks the constraints least"
            )
        if self._log.folder is not None:
            summary = {"best": labels_of(np.asarray(standing.row)), "value": standing.value}
            summary |= {"standard_error": standing.standard_error, "feasible": standing.feasible}
            summary |= {"evaluations": standing.nfev, "failures": self._log.failures, "generations": standing.nit}
            summary |= {"restarts": standing.restarts, "stop_reason": message}
            front = [{"x": labels_of(np.array(row)), "value": values} for row, values in standing.front]
            self._log.folder.record_summary(summary | ({"front": front} if front else {}))
        return dataclasses.replace(standing, message=message)

    def _resume(self, path: Path, stack: ExitStack) -> None:
        """Rank 0 opens the folder, and all workers go on from what it holds."""
        log, transport = self._log, self._transport

        def open_folder() -> dict[str, Any]:
            log.folder = stack.enter_context(SearchFolder(path, self._plan))
            return vars(log.folder.take_over(self._evaluate))

        stored = StoredSearch(**transport.value_from_first(open_folder))
        data = transport.from_first(lambda: read_checkpoint(path))
        state = checkpoint.decode(data) if checkpoint.is_intact(data) else None
        if state is not None and state["evaluations"] <= len(stored.evaluations) < self._plan.budget:
            log.resume(stored.evaluations, state["evaluations"])
            self._load(state)
        elif stored.evaluations:
            if data and len(stored.evaluations) < self._plan.budget:
                transport.notify(f"the checkpoint in {path} is damaged, so the search goes on as a warm start")
            self._go_on_from_log(stored)
        if log.folder is not None:
            log.folder.keep_generations(self._generations)
        if not stored.evaluations:
            self._checkpoint_if_due()

    def _go_on_from_log(self, stored: StoredSearch) -> None:
        """With no checkpoint, or no budget left. All that is logged counts as spent, and gives a warm start."""
        seed = self._spend_log(stored)
        self._begin_run(around(self._plan, [line["x"] for line in stored.ranked()]).strategy(seed=seed))

    def _spend_log(self, stored: StoredSearch) -> int:
        """Returns a seed with which no logged run is repeated."""
        self._log.resume(stored.evaluations, len(stored.evaluations))
        if stored.generations:
            self._generations, self._restarts.count = len(stored.generations), stored.generations[-1]["restarts"]
        return (self._plan.seed + self._log.count) % MAX_SEED

    def _checkpoint_if_due(self) -> None:
        """Before a generation, and so never after one that the budget has cut short: the budget may yet be raised."""
        folder, began = self._log.folder, time.monotonic()
        if folder is not None and not self._log.pending and began >= self._next_checkpoint:
            folder.write_checkpoint(checkpoint.encode(self._state()))
            self._next_checkpoint = began + (time.monotonic() - began) / _CHECKPOINT_SHARE

    def _state(self) -> dict[str, Any]:
        parts = {name: getattr(self, f"_{name}") for name in self._STATE}
        plain = {name: getattr(part, "__dict__", part) for name, part in parts.items()}
        return {
            "evaluations": self._log.count,
            "repeats": self._log.repeats,
            "population": self._population,
            "strategy": self._strategy.state_dict(),
            "parts": tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), plain),
        }

    def _load(self, state: dict[str, Any]) -> None:
        self._log.repeats = state["repeats"]
        self._begin_run(self._plan.strategy(population=state["population"]))
        self._load_parts(tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().copy(), state["parts"]))
        self._strategy.load_state_dict(state["strategy"])

    def _load_parts(self, parts: dict[str, Any]) -> None:
        for name in self._STATE:
            if hasattr(part := getattr(self, f"_{name}"), "__dict__"):
                vars(part).update(parts[name])
            else:
                setattr(self, f"_{name}", parts[name])


def _start_of(strategy: Strategy[Any]) -> torch.Tensor:
    """A search among a CompactGA's levels must not return a point between them."""
    point = strategy.space.flat()
    if not isinstance(strategy, CompactGA):
        return point
    settings = strategy.settings()
    limit = settings["limit"] or float(point.abs().max()) or 1.0
    top = 2 ** settings["bits"] - 1
    level = ((point / limit + 1) / 2 * top).round().clamp(0, top)
    return (2 * level - top) / top * limit
