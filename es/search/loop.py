"""The loop of every search, with its schedule of restarts and its treatment of constraints."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from es.core import checkpoint
from es.core.batches import fingerprint
from es.core.errors import NonFiniteError, TrainingError, check_choice
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.distributed.transport import Transport, differing_ranks
from es.search.folder import Evaluate, SearchFolder, StoredSearch, read_checkpoint
from es.search.log import EvaluationLog
from es.search.plan import Callback, Points, Result, SearchPlan, around, as_rows
from es.strategies.base import Strategy
from es.strategies.compact_ga import CompactGA
from es.strategies.gaussian import GaussianStrategy

_HOPELESS = 1e-3  # A run ends when its costs vary by less than this share of its distance from the best.
_DRIFT_CHECK_EVERY = 32  # generations
_CHECKPOINT_SHARE = 0.02  # of a search's time, at the most


class SearchLoop:
    """Runs a strategy on a function, and starts a new *run* of it whenever it stops.

    Every worker runs the same loop with a strategy of its own, and the evaluation log shares the points among them.
    `NoisySearch` and `SurrogateSearch` change how a generation is measured.

    `_STATE` names what a checkpoint holds besides the strategy: attributes, without their underscore. Each is made of
    arrays and plain values, or is an object whose attributes are. Their names are part of the stored format.
    """

    _STATE: ClassVar[tuple[str, ...]] = ("generations", "restarts", "lagrangian", "lowest", "lowest_of_run")

    def __init__(self, plan: SearchPlan, evaluate: Evaluate, transport: Transport, callback: Callback | None) -> None:
        self._plan, self._evaluate, self._transport, self._callback = plan, evaluate, transport, callback
        strategy = plan.strategy()
        self._log = EvaluationLog(plan, evaluate, transport)
        self._restarts = Restarts(plan.restarts, strategy.settings()["population"], plan.seed)
        self._generations = 0
        self._lowest = math.inf  # of the costs in all runs. The start has no say in when they end.
        self._next_checkpoint = 0.0
        self._has_drifted = False
        self._begin_run(strategy)
        # As a member of the first generation, the start leaves no worker idle.
        self._start_is_a_member = plan.variables is not None or plan.noisy
        if self._start_is_a_member:
            strategy.inject(strategy.mean)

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
            bar = stack.enter_context(closing(tqdm(total=total, unit=" evaluations", disable=not progress)))
            if not log.count and not self._start_is_a_member:
                log.measure(as_rows(_start_of(self._strategy))[None])
            message = self._ending(self._result()) if log.best is not None or log.count >= log.budget else None
            while message is None:
                self._checkpoint_if_due()
                reasons = self._generation()
                self._generations += 1
                result = self._result()
                if progress:
                    bar.set_postfix_str(f"best {result.fun:.6g}" + ", infeasible" * (not result.feasible), False)
                    bar.update(result.nfev - bar.n)
                is_called_off, reasons = self._report(result, reasons)
                message = self._ending(result, is_called_off, reasons)
                searched = log.count - 1  # without the start
                if message is None and (reasons or self._restarts.is_overdue(searched)):
                    self._restart(*self._restarts.next(searched))
            result = self._finish(message)
            bar.update(result.nfev - bar.n)
        return result

    def _generation(self) -> list[str]:
        """Ask, measure and tell. Returns the reasons to end this run."""
        population = self._strategy.ask()
        points = population if self._plan.is_plain else as_rows(population.members(0, range(len(population))))
        measures = self._measure(points)
        costs = self._lagrangian.costs(measures)
        try:
            self._strategy.tell(population, self._plan.sign * costs)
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

    def _result(self) -> Result:
        if self._log.best is None:
            raise self._log.all_failed()
        violation, cost, self._row = self._log.best
        x, value = self._plan.points_of(self._row), self._plan.sign * cost
        return Result(x, value, self._log.count, self._generations, self._restarts.count, "running", violation == 0)

    def _report(self, result: Result, reasons: list[str]) -> tuple[bool, list[str]]:
        """Tell the folder and the callback. Returns whether any worker's callback says stop, and rank 0's reasons."""
        transport, strategy = self._transport, self._strategy
        if self._log.folder is not None:
            line = {"evaluations": result.nfev, "restarts": result.restarts, "step_sizes": self._step_sizes()}
            self._log.folder.generations.append(line | {"population": strategy.settings()["population"]})
        is_called_off = self._callback is not None and bool(self._callback(result))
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
        if not isinstance(self._strategy, GaussianStrategy):
            return {}
        sizes, variables = self._strategy.coordinate_deviations(), self._plan.variables
        if variables is None:
            return {"smallest": float(sizes.min()), "largest": float(sizes.max())}
        names = list(variables.by_name)
        return {names[column]: float(size) for column, size in zip(variables.numeric, sizes, strict=False)}

    def _ending(self, result: Result, is_called_off: bool = False, reasons: list[str] | None = None) -> str | None:
        """Why the search ends, if it does."""
        plan = self._plan
        if plan.target is not None and result.feasible and plan.sign * result.fun <= plan.sign * plan.target:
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

    def _final_result(self) -> Result:
        self._log.spend_pending()
        return self._result()

    def _finish(self, message: str) -> Result:
        result = self._final_result()
        if not result.feasible:
            message = "infeasible"
            self._transport.notify(
                "no feasible point was found: the result is the one that breaks the constraints least"
            )
        if self._log.folder is not None:
            summary = {"best": self._plan.labels_of(self._row), "value": result.fun}
            summary |= {"standard_error": result.standard_error, "feasible": result.feasible}
            summary |= {"evaluations": result.nfev, "failures": self._log.failures, "generations": result.nit}
            self._log.folder.record_summary(summary | {"restarts": result.restarts, "stop_reason": message})
        return dataclasses.replace(result, message=message)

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
        self._log.resume(stored.evaluations, len(stored.evaluations))
        if stored.generations:
            self._generations, self._restarts.count = len(stored.generations), stored.generations[-1]["restarts"]
        seed = (self._plan.seed + self._log.count) % MAX_SEED  # so that no logged run is repeated
        self._begin_run(around(self._plan, [line["x"] for line in stored.ranked()]).strategy(seed=seed))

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


_MOST_DOUBLINGS = 9
_LARGEST_POPULATION = 2**14  # unless the first run's is larger


class Restarts:
    """The schedule of restarts. IPOP (Auger and Hansen 2005) doubles the population each time.

    BIPOP (Hansen 2009) spends as much again on small runs with a small sigma.
    """

    def __init__(self, kind: str | None, population: int, seed: int) -> None:
        self.count = 0
        self._bipop = kind is not None and check_choice("restarts", kind, ("ipop", "bipop")) == "bipop"
        self._first = self._large = population
        self._seed = seed
        self._small = False  # the regime of the run under way
        self._began = self._last_large_run = self._large_lead = 0  # in evaluations

    def is_overdue(self, evaluations: int) -> bool:
        """A small run may use half of what the last large one did."""
        return self._small and evaluations - self._began >= self._last_large_run / 2

    def next(self, evaluations: int) -> tuple[int, float, int]:
        """The next run's population, the factor on its sigma, and its seed, given the evaluations so far."""
        used, self._began = evaluations - self._began, evaluations
        if self._small:
            self._large_lead -= used
        elif self.count:  # the very first run belongs to neither regime
            self._large_lead += used
            self._last_large_run = used
        self.count += 1
        seed, *words = map(int, Key(self._seed, Stream.RESTARTS, self.count).words(0, 3))
        self._small = self._bipop and self._large_lead > 0
        if self._small:
            u, v = (word / 2**64 for word in words)
            population = int(self._first * (self._large / (2 * self._first)) ** (u * u))
            return max(self._first, population + population % 2), 10 ** (-2 * v), seed
        if 2 * self._large <= min(self._first << _MOST_DOUBLINGS, _LARGEST_POPULATION):
            self._large *= 2
        return self._large, 1.0, seed


_DAMPING = 5  # of the multipliers
_FAR = 0.6  # deviations of a constraint, between the best member and its boundary
_WEAK = 5


class Lagrangian:
    """Turns measures [members, 1 + constraints] into costs [members]. Without constraints it changes nothing.

    It is an adaptive augmented Lagrangian, after Atamna, Auger and Hansen 2016, and Dufossé and Hansen 2021. Their
    penalties adapt to how the mean moves. Ours compare the best member with its generation, so they need no
    evaluation of the mean and do not depend on any units. The constants were chosen on bbob-constrained.
    """

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension
        self._multipliers = self._penalties = np.zeros(0)

    def costs(self, measures: np.ndarray) -> np.ndarray:
        costs = measures[:, 0].copy()
        if measures.shape[1] > 1 and (usable := np.isfinite(costs)).any():
            if not len(self._penalties):
                limits = measures[usable, 1:]
                if (limits == limits[0]).all() and (limits[0] > 0).any():
                    # All break the constraints alike. Their costs would only draw the search to an infeasible optimum.
                    return np.where(usable, 0.0, costs)
                self._begin(measures[usable])
            limits = np.maximum(measures[usable, 1:], -self._multipliers / self._penalties)
            costs[usable] += limits @ self._multipliers + limits**2 @ self._penalties / 2
        return costs

    def _begin(self, measures: np.ndarray) -> None:
        """At first, a typical violation costs as much as the members' costs differ."""
        spreads = np.subtract(*np.quantile(measures, [0.9, 0.1], axis=0))
        spreads = np.where(spreads > 0, spreads, 1.0)
        self._multipliers = np.zeros(len(spreads) - 1)
        self._penalties = spreads[0] / spreads[1:] ** 2

    def adapt(self, measures: np.ndarray) -> None:
        """A penalty grows while the best member is far from its boundary, or while it hardly affects the ranking."""
        if not len(self._penalties):
            return
        measures = measures[np.isfinite(measures[:, 0])]
        costs = self.costs(measures)
        limits, spreads = measures[costs.argmin(), 1:], measures[:, 1:].std(0)
        is_active = limits * self._penalties > -self._multipliers
        is_far = abs(limits) > _FAR * spreads
        is_weak = self._penalties * spreads**2 < _WEAK * costs.std() / self._dimension
        direction = is_active * np.where(is_far | is_weak, 1, -1)
        self._penalties = (self._penalties * 2 ** (direction / (2 * math.sqrt(self._dimension)))).clip(1e-100, 1e100)
        self._multipliers = (self._multipliers + self._penalties * limits / _DAMPING).clip(min=0)
