"""`scipy.optimize.minimize(f, x0, method=es.interop.scipy.method)`."""

from __future__ import annotations

import inspect
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult, OptimizeWarning

import es
from es.core.errors import InputError, check_choice, check_integer
from es.search.minimizer import minimize
from es.search.plan import Result
from es.strategies.methods import SEARCH_METHODS, options_of

__all__ = ["method"]
_CONVERGED = {"target", "tolfun", "tolx", "noeffect", "flat", "converged"}
_EQUAL = 1e-6  # An equality holds within this, and within this share of its size around the start.
_ROUNDING = 1e-12  # But no less than this share is allowed.


def method(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    maxfev: int | None = None,
    maxiter: int | None = None,
    disp: bool = False,
    **options: Any,
) -> OptimizeResult:
    """A custom method for `scipy.optimize.minimize`, which calls it with its own arguments and `options`.

    As with SciPy's own methods, the search ends when it has converged, unless `options` ask for `restarts`. A start
    outside the bounds is moved onto them, `maxiter` alone lifts the limit on evaluations, and unknown options warn.

    Args:
        fun: `fun(x, *args)` gives a number for an array [n].
        x0: the start [n].
        args: further arguments of `fun`.
        jac: not used. Giving it warns.
        hess: as `jac`.
        hessp: as `jac`.
        bounds: a `Bounds`, or a (min, max) pair for each coordinate.
        constraints: dicts, `LinearConstraint` or `NonlinearConstraint`. An equality holds within about 1e-6.
        callback: gets the best point, or an `intermediate_result`, after each generation. It may raise StopIteration.
        tol: sets `tolfun`.
        maxfev: the most evaluations.
        maxiter: the most generations.
        disp: show a progress bar.
        **options: keywords of `es.minimize`.
    """
    if any(derivative is not None for derivative in (jac, hess, hessp)):
        warnings.warn("Seedwise uses no derivatives, so jac, hess and hessp are not used", RuntimeWarning, stacklevel=3)
    options = _known(options, tol)
    if bounds is not None:
        options["lower"], options["upper"] = _ends(bounds, len(x0))
        x0 = np.clip(x0, options["lower"], options["upper"])
    if constraints:
        several = constraints if isinstance(constraints, list | tuple) else [constraints]
        limits = [_as_limits(constraint, x0, options) for constraint in several]
        options["constraints"] = lambda x: [limit for one in limits for limit in one(x)] or 0.0
    generations = _limit("maxiter", maxiter, 0)
    if generations == 0:
        options["max_evaluations"] = 1
    elif maxfev is not None:
        options.setdefault("max_evaluations", _limit("maxfev", maxfev, 1))
    elif generations < sys.maxsize:
        options.setdefault("max_evaluations", sys.maxsize)
    wants_result = callback is not None and set(inspect.signature(callback).parameters) == {"intermediate_result"}
    interrupted = False

    def after_generation(result: Result) -> bool:
        nonlocal interrupted
        x = np.array(result.x)  # the callback may write to it
        try:
            if callback is not None and wants_result:
                callback(intermediate_result=OptimizeResult(vars(result), x=x))
            elif callback is not None:
                callback(x)
        except StopIteration:
            interrupted = True
        return interrupted or result.nit >= generations

    defaults: dict[str, Any] = {"restarts": None, "progress": disp}
    result = minimize(lambda x: fun(x, *args), x0, callback=after_generation, **defaults | options)
    message = result.message
    if (generations == 0 and result.feasible) or (message == "callback" and not interrupted):
        message = "maxiter"
    # A search that restarts ends by its budget, so it has succeeded if a run has finished.
    finished_a_run = result.restarts > 0 and "target" not in options and not interrupted
    in_a_valley = message == "condition" and not np.array_equal(result.x, x0)  # whose points are all as good
    success = bool(_CONVERGED & set(message.split(", "))) or in_a_valley or (finished_a_run and result.feasible)
    return OptimizeResult(vars(result), message=message, success=success, status=int(not success))


# shgo takes every method for a name, and looks up its `lower()`. This is SciPy's name for a method that is a function.
vars(method)["lower"] = lambda: "_custom"


def _known(options: dict[str, Any], tol: float | None) -> dict[str, Any]:
    """The options that Seedwise has. SciPy may pass any other, now or in a later version."""
    by_method = {name: options_of(getattr(es, kind)) for name, kind in SEARCH_METHODS.items()}
    names = set(inspect.signature(minimize).parameters).union(*by_method.values())
    known = {name: value for name, value in options.items() if name in names}
    unknown = [name for name, value in options.items() if name not in names and value is not None]
    if tol is not None:
        if "tolfun" in by_method[check_choice("method", options.get("method", "cma"), SEARCH_METHODS)]:
            known.setdefault("tolfun", tol)
        else:
            unknown.append("tol")
    if unknown:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=4)
    return known


def _as_limits(constraint: Any, x0: Any, options: dict[str, Any]) -> Callable[[np.ndarray], list[float]]:
    """From any of SciPy's forms to numbers that must be at most 0."""
    function, lower, upper = _as_range(constraint)
    if np.any(is_equality := np.equal(lower, upper)):
        # Equal ends are moved apart in the function's own units, which the start and a first generation show.
        strategy = es.SepCMAES(x0, sigma=options.get("sigma"), lower=options.get("lower"), upper=options.get("upper"))
        samples = np.array([x0, *strategy.ask()], float)
        sizes = np.nan_to_num([abs(np.ravel(function(x))) for x in samples], posinf=0).max(0)
        sizes = np.where(sizes > 0, sizes, 1)
        slack = is_equality * np.clip(_EQUAL, _ROUNDING * sizes, _EQUAL * sizes)
        lower, upper = lower - slack, upper + slack

    def limits(x: np.ndarray) -> list[float]:
        values, low, high = np.broadcast_arrays(np.ravel(function(x.copy())), lower, upper)
        has_low, has_high = low > -math.inf, high < math.inf
        return [*(low[has_low] - values[has_low]), *(values[has_high] - high[has_high])]

    return limits


def _as_range(constraint: Any) -> tuple[Callable[[np.ndarray], Any], Any, Any]:
    """A function, and the ends that its values must lie between."""
    if isinstance(constraint, LinearConstraint | NonlinearConstraint):
        if np.any(constraint.keep_feasible):
            raise InputError("keep_feasible cannot be honoured: only bounds hold at every point that is evaluated")
        is_linear = isinstance(constraint, LinearConstraint)
        return constraint.A.dot if is_linear else constraint.fun, constraint.lb, constraint.ub
    if not isinstance(constraint, dict) or not callable(constraint.get("fun")):
        raise InputError('constraints must be LinearConstraint, NonlinearConstraint, or dicts with "type" and "fun"')
    kind = check_choice("type of constraint", str(constraint.get("type")).lower(), ("eq", "ineq"))
    return lambda x: constraint["fun"](x, *constraint.get("args", ())), 0.0, 0.0 if kind == "eq" else math.inf


def _ends(bounds: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper bound of each coordinate, from `Bounds` or from pairs. One pair serves for all."""
    try:
        if not isinstance(bounds, Bounds):
            pairs = list(bounds)
            lower = [-math.inf if low is None else np.asarray(low).item() for low, _ in pairs]
            upper = [math.inf if high is None else np.asarray(high).item() for _, high in pairs]
            bounds = Bounds(lower, upper)
        return np.full(size, bounds.lb, np.float64), np.full(size, bounds.ub, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"bounds must be Bounds or a (min, max) pair for each of the {size} coordinates") from None


def _limit(name: str, value: float | None, least: int) -> int:
    """SciPy's users write 1e5, and None or infinity for no limit."""
    if value is None or value == math.inf:
        return sys.maxsize
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return check_integer(name, value, least)
