"""`minimize`: one call from a function to its best point."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.core.errors import InputError, check_integer, first_line
from es.core.objectives import PointFunction
from es.core.population import as_losses, spans
from es.core.protocols import Transport
from es.distributed.mpi.transport import join
from es.search.folder import Departure, Evaluator, Logbook, Outcome, Outcomes
from es.search.log import Ranks
from es.search.loop import Direct, Trained, search
from es.search.noisy import Noisy
from es.search.plan import Callback, Plan, Result
from es.search.surrogate import Modelled


class Functions:
    """The user's `f` and constraints. Each gets its own copy of a point."""

    def __init__(
        self, plan: Plan, f: Callable[[Any], Any], g: Callable[[Any], Any] | None, batched: bool, chunk_size: int | None
    ) -> None:
        self._plan, self._f, self._g, self._batched, self._chunk_size = plan, f, g, batched, chunk_size

    def __call__(self, rows: np.ndarray) -> Outcomes:
        for span in spans(range(len(rows)), (self._chunk_size or len(rows)) if self._batched else 1):
            began = time.perf_counter()
            part = rows[span.start : span.stop] if self._batched else rows[span.start]
            returned = self._f(self._plan.points_of(part))
            values = [returned] if type(returned) is float and not self._batched else self._values(returned, len(span))
            limits = (
                [[]] * len(span) if self._g is None else self._limits(self._g(self._plan.points_of(part)), len(span))
            )
            seconds = (time.perf_counter() - began) / len(span)
            for place, value, constraints in zip(span, values, limits, strict=True):
                yield place, Outcome(value, constraints, seconds)

    def _values(self, returned: Any, count: int) -> list[float]:
        return as_losses(returned if self._batched else [returned], count).tolist()

    def _limits(self, returned: Any, count: int) -> list[list[float]]:
        try:
            limits = np.asarray(returned.detach().cpu() if isinstance(returned, torch.Tensor) else returned)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"constraints must return a number or a list of numbers: {first_line(error)}") from None
        if limits.dtype.kind not in "fiu" or limits.size == 0:
            raise InputError(f"constraints must return numbers, at most 0 where a point is feasible, not {returned!r}")
        if self._batched and limits.shape[:1] != (count,):
            raise InputError(f"batched constraints must return a row for each of {count} points, not {limits.shape}")
        return limits.astype(float).reshape(count, -1).tolist()


__all__ = ["Result", "minimize"]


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
    constraints: Callable[[Any], Any] | None = None,
    noisy: bool = False,
    out: str | os.PathLike[str] | None = None,
    warm_start: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """Minimise `f(x)` from the vector `x0`, or over a dict of `Float`, `Int` and `Choice`.

    Under mpirun all ranks must call, and all get the same result. The start is evaluated first, so unless `f`
    is noisy the result is never worse. For "cga" it is rounded to the nearest levels.

    Args:
        sigma: the first standard deviation, one number or one a coordinate. By default the strategy's: 0.5 for most.
        method: "cma", "lq" (CMA-ES with a surrogate, for an expensive `f`), "sepcma", "lmma", "snes", "pgpe",
            "ars", "openes" or "cga".
        lower, upper: box bounds. No point outside them is evaluated.
        max_evaluations: never exceeded: the last generation is cut short if need be.
        target: stop when a value is this good.
        batched: `f` takes points [rows, n] and gives [rows] values, for `chunk_size` rows at a time.
        restarts: when the strategy stops, start again from `x0` with twice the population ("ipop"), or alternate
            that with small, local runs ("bipop"). None ends the search there.
        callback: gets the result so far after each generation, on every rank. A true return value stops the search.
        progress: show a bar on standard error.
        comm: as for `Trainer`.
        constraints: gives a number or several for a point, which is feasible if all are at most 0.
        noisy: the result is then a recommended point, and its value the mean of fresh evaluations.
        out: a folder that logs every evaluation. The same call resumes from it.
        warm_start: the folder of an earlier search, whose result becomes the start.
        options: further arguments of the strategy, such as `population`.
    """
    if not callable(f) or not all(given is None or callable(given) for given in (callback, constraints)):
        raise InputError("f, and callback and constraints if they are given, must be functions")
    options |= {
        name: value for name, value in {"sigma": sigma, "lower": lower, "upper": upper}.items() if value is not None
    }
    is_constrained = constraints is not None
    plan = Plan(x0, method, options, max_evaluations, target, restarts, maximize, seed, is_constrained, noisy)
    if warm_start is not None:
        from es.search.plan import warmed

        plan = warmed(plan, Path(warm_start))
    group = join(comm)
    progress = progress and group.rank == 0
    if not (isinstance(x0, Mapping) or method == "lq" or is_constrained or noisy or out is not None):
        return search(Trained(plan, PointFunction(f, batched), group, chunk_size, callback), progress)

    from es.search import running  # Late, like `warmed`: both import SciPy, which a plain search does without.

    plan.workers = group.size
    chunk_size = None if chunk_size is None else check_integer("chunk_size", chunk_size, 1)
    evaluate = Functions(plan, f, constraints, batched, chunk_size)
    folder = None if out is None else Path(out)
    return running.run(plan, evaluate, group, out=folder, progress=progress, callback=callback)


def run(
    plan: Plan,
    evaluate: Evaluator,
    group: Transport,
    *,
    out: Path | None,
    progress: bool,
    callback: Callback | None = None,
    command: list[str] | None = None,
) -> Result:
    """`command` is the program behind `evaluate`, which a resumed search must share."""

    def lead(evaluate: Evaluator, callback: Callback | None) -> Result:
        kind = Noisy if plan.noisy else Modelled if plan.method == "lq" else Direct
        with nullcontext() if out is None else Logbook(out, plan, evaluate, command) as logbook:
            try:
                return search(kind(plan, evaluate, logbook, callback), progress)
            except Departure:
                assert logbook is not None
                logbook.inherit()
            return search(kind(plan, evaluate, logbook, callback), progress)

    if group.size > 1:
        return Ranks(group, plan, evaluate, callback, in_rounds=out is not None).search(lead)
    if group.has_peers:
        raise InputError("volunteers can only help a plain search of a vector: use mpirun for this one")
    return lead(evaluate, callback)
