"""`minimize`: one call from a function to its best point."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.core.errors import InputError, first_line
from es.core.population import as_losses, as_table, spans
from es.distributed.mpi.transport import join
from es.distributed.transport import Transport
from es.distributed.worker import align
from es.search.folder import Evaluate, Outcome, Outcomes
from es.search.loop import SearchLoop
from es.search.noisy import NoisySearch
from es.search.plan import Callback, Points, Result, SearchPlan, warm_started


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
    maximize: bool | Sequence[bool] = False,
    objectives: int = 1,
    asynchronous: bool | None = None,
    seed: int = 0,
    comm: Any = None,
    chunk_size: int | None = None,
    constraints: Callable[[Any], Any] | None = None,
    noisy: bool = False,
    out: str | os.PathLike[str] | None = None,
    warm_start: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """Minimise a function of a vector, or of named variables.

    Under mpirun all ranks must call, and all get the same result. The start is evaluated first, so unless `f`
    is noisy the result is never worse. For "cga" it is rounded to the nearest levels.

    Args:
        f: gives a number for a point, which has the form of `x0`: an array [n], a tensor [n] or a dict.
        x0: the start [n], or a dict of `Float`, `Int` and `Choice`.
        sigma: the first standard deviation, as one number or [n]. The default is the strategy's: 0.5 for most.
        method: "cma", "lq" (CMA-ES with a surrogate, for an expensive `f`), "sepcma", "lmma", "snes", "pgpe",
            "ars", "openes" or "cga".
        lower: the lower bound, as one number or [n]. No point outside the bounds is evaluated.
        upper: the upper bound.
        max_evaluations: the budget. It is never exceeded: the last generation is cut short if need be.
        target: stop when a value is this good.
        batched: `f` and `constraints` take points [rows, n], and give a result for each row.
        restarts: when the strategy stops, start again from `x0` with twice the population ("ipop"), or alternate
            that with small, local runs ("bipop"). None ends the search there.
        callback: gets the result so far after each generation, on every rank. A true return value stops the search.
        progress: show a bar on standard error.
        maximize: higher values are better. With several objectives, it may be a flag for each.
        objectives: `f` gives so many numbers, up to 4, and the result has their Pareto `front`.
        asynchronous: under mpirun, whether a free rank takes a new point before its generation has ended. The result
            then depends on the clock. By default that begins once run times are seen to vary.
        seed: decides the random numbers of the search, but not those of `f`.
        comm: an mpi4py communicator, or "local" to work alone. By default the world, under a launcher.
        chunk_size: the most rows that a batched `f` gets at a time.
        constraints: gives a number or several for a point, which is feasible if all are at most 0.
        noisy: the result is then a recommended point, and its value the mean of fresh evaluations.
        out: a folder that logs every evaluation. The same call resumes from it.
        warm_start: the folder of an earlier search, whose result becomes the start.
        **options: further arguments of the strategy, such as `population`.

    Returns:
        A result with `x`, `fun`, `nfev`, `nit`, `restarts`, `message`, `feasible`, `standard_error` and `front`.
    """
    if not callable(f) or not all(given is None or callable(given) for given in (callback, constraints)):
        raise InputError("f, and callback and constraints if they are given, must be functions")
    named = {"sigma": sigma, "lower": lower, "upper": upper}
    options |= {name: value for name, value in named.items() if value is not None}
    transport = join(comm)
    plan = SearchPlan(
        x0,
        method,
        options,
        budget=max_evaluations,
        target=target,
        restarts=restarts,
        maximize=maximize,
        objectives=objectives,
        asynchronous=asynchronous,
        seed=seed,
        is_constrained=constraints is not None,
        noisy=noisy,
        batched=batched,
        chunk_size=chunk_size,
        out=None if out is None else Path(out),
        workers=transport.size,
    )
    if warm_start is not None:
        plan = warm_started(plan, Path(warm_start))
    return run_search(plan, _Functions(plan, f, constraints), transport, callback, progress)


def run_search(
    plan: SearchPlan, evaluate: Evaluate, transport: Transport, callback: Callback | None, progress: bool
) -> Result:
    """All workers must call. If their starts differ, all get that of rank 0."""
    if transport.size > 1:
        if not plan.is_plain:
            transport.timeout = math.inf  # An evaluation may take hours.
        if not transport.has_mail:
            if plan.asynchronous:
                raise InputError("asynchronous needs an MPI with MPI_THREAD_MULTIPLE, and without fault tolerance")
            plan = dataclasses.replace(plan, asynchronous=False)
        strategy = plan.strategy()
        settings = strategy.settings() | {"seed": plan.seed, "budget": plan.budget, "method": plan.method}
        settings["asynchronous"] = plan.asynchronous
        transport.retry(lambda: align(transport, strategy.space.named(), settings))
        if plan.variables is None:
            plan = dataclasses.replace(plan, subject=strategy.mean)
    elif transport.has_peers:
        transport.notify("volunteers can only help a Trainer, so this search runs alone: use mpirun to share it")
    kind = NoisySearch if plan.noisy else SearchLoop
    if plan.method == "lq":
        from es.search.surrogate import SurrogateSearch  # It imports SciPy, which takes a while.

        kind = SurrogateSearch
    elif plan.objectives > 1:
        from es.search.fronts import FrontSearch

        kind = FrontSearch
    return kind(plan, evaluate, transport, callback).search(progress and transport.rank == 0)


class _Functions:
    """Evaluates points with the user's `f`, and then with the constraints `g`. Each gets its own copy of a point."""

    def __init__(self, plan: SearchPlan, f: Callable[[Any], Any], g: Callable[[Any], Any] | None) -> None:
        self._plan, self._f, self._g = plan, f, g

    def __call__(self, points: Points, places: range) -> Outcomes:
        plan, f = self._plan, self._f
        size = plan.points_a_call(len(points))
        is_timed = plan.out is not None or (plan.workers > 1 and plan.asynchronous is not False)
        if not plan.batched and self._g is None and not is_timed:  # Nothing comes between two calls of `f`.
            size = len(points) if isinstance(points, np.ndarray) else points.block_size
        for span in spans(places, size):
            began, given = time.perf_counter(), self._copy_of(points, span)
            numbers = self._values(f(given) if plan.batched else [f(x) for x in given], len(span))
            if self._g is not None:
                given = self._copy_of(points, span)
                limits = self._limits(self._g(given if plan.batched else given[0]), len(span))
                numbers = np.concatenate([numbers, limits], 1)
            seconds = (time.perf_counter() - began) / len(span)
            for at, part in enumerate([numbers] if plan.out is None else numbers[:, None]):
                yield span.start + at, Outcome(part, seconds)

    def _values(self, returned: Any, count: int) -> np.ndarray:
        """[count, objectives]. A point that fails may give one NaN for all."""
        if (objectives := self._plan.objectives) == 1:
            if (
                not self._plan.batched
                and isinstance(one := returned[0], tuple | list | np.ndarray)
                and np.size(one) > 1
            ):
                raise InputError(
                    f"f must give one number a member: for a front of several, pass objectives={np.size(one)}"
                )
            return as_losses(returned, count)[:, None]
        if not self._plan.batched:
            returned = [
                [one] * objectives if isinstance(one, float) and not math.isfinite(one) else one for one in returned
            ]
        return as_table(f"with objectives={objectives}, the values of f", returned, count, objectives)

    def _copy_of(self, points: Points, span: range) -> Any:
        if isinstance(points, np.ndarray):
            return self._plan.points_of(points[span.start : span.stop])
        return self._plan.space.export(points.members(0, span))

    def _limits(self, returned: Any, count: int) -> np.ndarray:
        """[count, constraints]"""
        try:
            limits = np.asarray(returned.detach().cpu() if isinstance(returned, torch.Tensor) else returned)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"constraints must return a number or a list of numbers: {first_line(error)}") from None
        if limits.dtype.kind not in "fiu" or limits.size == 0:
            raise InputError(f"constraints must return numbers, at most 0 where a point is feasible, not {returned!r}")
        if self._plan.batched and limits.shape[:1] != (count,):
            raise InputError(f"batched constraints must return a row for each of {count} points, not {limits.shape}")
        return limits.reshape(count, -1)
