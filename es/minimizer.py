"""`minimize`: one call from a function to its best point."""

from __future__ import annotations

import dataclasses
import math
import struct
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

import es
from es.cluster.join import join
from es.errors import InputError, NonFiniteError, check_choice, check_integer
from es.methods import METHODS, check_options
from es.noise.population import as_losses
from es.objectives.function import PointFunction
from es.protocols import Transport
from es.space.parameters import Vector
from es.strategies.base import Best, Strategy
from es.strategies.compact_ga import CompactGA
from es.strategies.gaussian import GaussianStrategy
from es.strategies.parts.restarts import Restarts
from es.trainer import Trainer

_HOPELESS = 1e-3  # a restart ends when its losses vary by less than this share of its distance from the best


@dataclass(frozen=True)
class Result:
    x: Vector  # the best point that was evaluated
    fun: float
    nfev: int  # evaluations, by all workers together, the start's included
    nit: int  # generations
    restarts: int
    message: str  # why the search ended: "target", "max_evaluations", "callback", or the strategy's own reasons


def _evaluated_start(strategy: Strategy[Any], function: PointFunction, group: Transport) -> Best:
    """The start and its value, which rank 0 measures for all."""
    point = strategy.space.flat()
    if isinstance(strategy, CompactGA):
        point = _nearest_levels(point, strategy.settings())
    measured = group.from_first(lambda: as_losses(function(strategy.space.export(point[None].clone())), 1).tobytes())
    (value,) = struct.unpack("d", measured)
    return Best(strategy.space.export(point), value)


def _nearest_levels(point: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    """A search among a CompactGA's levels must not return a point between them."""
    limit = settings["limit"] or float(point.abs().max()) or 1.0
    top = 2 ** settings["bits"] - 1
    level = ((point / limit + 1) / 2 * top).round().clamp(0, top)
    nearest: torch.Tensor = (2 * level - top) / top * limit
    return nearest


def minimize(
    f: Callable[[Any], Any],
    x0: Any,
    *,
    sigma: Any = None,
    method: str = "cma",
    lower: Any = None,
    upper: Any = None,
    max_evaluations: int = 10_000,
    target: float | None = None,
    batched: bool = False,
    restarts: str | None = "ipop",
    callback: Callable[[Result], Any] | None = None,
    progress: bool = False,
    maximize: bool = False,
    seed: int = 0,
    comm: Any = None,
    chunk_size: int | None = None,
    **options: Any,
) -> Result:
    """Minimise `f(x)` from the vector `x0`. Under mpirun all ranks must call, and all get the same result.

    The start is evaluated first, so the result is never worse. For "cga" it is rounded to the nearest levels.

    Args:
        sigma: the first standard deviation, one number or one a coordinate. By default the strategy's: 0.5 for most.
        method: "cma", "sepcma", "lmma", "snes", "pgpe", "ars", "openes" or "cga".
        lower, upper: box bounds. No point outside them is evaluated.
        max_evaluations: never exceeded: the last generation is cut short if need be.
        target: stop when a value is this good.
        batched: `f` takes points [rows, n] and gives [rows] values, for `chunk_size` rows at a time.
        restarts: when the strategy stops, start again from `x0` with twice the population ("ipop"), or alternate
            that with small, local runs ("bipop"). None ends the search there.
        callback: gets the result so far after each generation, on every rank. A true return value stops the search.
        progress: show a bar on standard error.
        comm: as for `Trainer`.
        options: further arguments of the strategy, such as `population`.
    """
    if not callable(f) or not (callback is None or callable(callback)):
        raise InputError("f, and callback if there is one, must be functions")
    if isinstance(x0, torch.nn.Module):
        raise InputError("minimize searches a vector: for a module, use es.Trainer with a strategy")
    if target is not None and (isinstance(target, str) or math.isnan(target)):
        raise InputError(f"target must be a number, not {target!r}")
    whole = isinstance(max_evaluations, float) and max_evaluations % 1 == 0  # people write 1e5
    budget = check_integer("max_evaluations", int(max_evaluations) if whole else max_evaluations, 1)
    options |= {
        name: value for name, value in {"sigma": sigma, "lower": lower, "upper": upper}.items() if value is not None
    }
    kind = getattr(es, METHODS[check_choice("method", method, METHODS)])
    check_options(kind, options, lambda name: name, f"method {method!r}")
    strategy = kind(x0, maximize=maximize, seed=seed, **options)
    schedule = Restarts(restarts, strategy.settings()["population"], seed)

    group = join(comm)
    sign = -1 if maximize else 1
    function = PointFunction(f, batched)
    trainer = Trainer(strategy, function, comm=group, chunk_size=chunk_size)
    start = strategy.mean  # rank 0's, if the ranks were given different ones
    first = _evaluated_start(strategy, function, group)
    finite_start = math.isfinite(first.value)
    result = Result(first.x, first.value, 1, 0, 0, "max_evaluations")
    if finite_start and target is not None and sign * first.value <= sign * target:
        return dataclasses.replace(result, message="target")
    if budget == 1:
        if not finite_start:
            raise NonFiniteError("the value at the start is NaN or infinite, and max_evaluations allows no other")
        return result

    found: Best | None = None  # The search's own best. The start has no say in when it restarts.
    nfev = 1
    nit = 0
    total = budget if budget < sys.maxsize else None
    with closing(tqdm(total=total, initial=1, unit=" evaluations", disable=not progress or group.rank > 0)) as bar:
        while True:
            count = function.allowed = min(strategy.settings()["population"], budget - nfev)
            try:
                trainer.step()
                if found is None or sign * strategy.best.value < sign * found.value:
                    found = strategy.best
                reasons = list(strategy.stop()) or (["hopeless"] if _is_hopeless(strategy, found) else [])
            except NonFiniteError:
                if found is None and not finite_start:
                    raise
                reasons = ["nonfinite"]
            best = found or first
            if finite_start and sign * first.value < sign * best.value:
                best = first
            nfev += count
            nit += 1
            bar.set_postfix_str(f"best {best.value:.6g}", refresh=False)
            bar.update(count)

            result = Result(best.x, best.value, nfev, nit, schedule.count, "running")
            wish = callback is not None and bool(callback(result))
            # On unlike hardware a stop reason could hold on one rank only. Rank 0 speaks for the strategy.
            words = group.gather(bytes([wish, bool(reasons)]))
            stopped = ", ".join(reasons or ["stopped"]) if words[1] else None
            if target is not None and sign * best.value <= sign * target:
                return dataclasses.replace(result, message="target")
            if any(words[0::2]):
                return dataclasses.replace(result, message="callback")
            if stopped and restarts is None:
                return dataclasses.replace(result, message=stopped)
            if nfev == budget:
                return dataclasses.replace(result, message="max_evaluations")
            searched = nfev - 1
            if stopped or schedule.is_overdue(searched):
                population, shrink, run_seed = schedule.next(searched)
                strategy = kind(start, maximize=maximize, seed=run_seed, **options | {"population": population})
                if shrink != 1 and hasattr(strategy, "sigma"):
                    strategy.sigma *= shrink
                trainer = Trainer(strategy, function, comm=group, chunk_size=chunk_size)


def _is_hopeless(strategy: Strategy[Any], best: Best) -> bool:
    """Whether this run has settled in a basin that is worse than an earlier run's, so that polishing it is wasted."""
    behind = abs(strategy.best.value - best.value)
    return isinstance(strategy, GaussianStrategy) and strategy.history.spread() < _HOPELESS * behind
