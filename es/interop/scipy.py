"""`scipy.optimize.minimize(f, x0, method=es.interop.scipy.method)`."""

from __future__ import annotations

import inspect
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning

import es
from es.errors import InputError, check_choice, check_integer
from es.methods import METHODS, options_of
from es.minimizer import Result, minimize

__all__ = ["method"]
_CONVERGED = {"target", "tolfun", "tolx", "noeffect", "flat", "converged"}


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
    """A custom method for SciPy. Its `options` are the keywords of `es.minimize`, and SciPy's usual ones above.

    As with SciPy's own methods, the search ends when it has converged, unless `options` ask for `restarts`. A start
    outside the bounds is moved onto them, `maxiter` alone lifts the limit on evaluations, and unknown options warn.
    """
    if constraints:
        raise InputError("only bounds are supported, not constraints: add a penalty to the function instead")
    if any(derivative is not None for derivative in (jac, hess, hessp)):
        warnings.warn("Seedwise uses no derivatives, so jac, hess and hessp are not used", RuntimeWarning, stacklevel=3)
    options = _known(options, tol)
    if bounds is not None:
        options["lower"], options["upper"] = _ends(bounds, len(x0))
        x0 = np.clip(x0, options["lower"], options["upper"])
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
    if generations == 0 or (message == "callback" and not interrupted):
        message = "maxiter"
    # A search that restarts ends by its budget, so it has succeeded if a run has finished.
    finished_a_run = result.restarts > 0 and "target" not in options and not interrupted
    success = bool(_CONVERGED & set(message.split(", "))) or finished_a_run
    return OptimizeResult(vars(result), message=message, success=success, status=int(not success))


# shgo takes every method for a name, and looks up its `lower()`. This is SciPy's name for a method that is a function.
vars(method)["lower"] = lambda: "_custom"


def _known(options: dict[str, Any], tol: float | None) -> dict[str, Any]:
    """The options that Seedwise has. SciPy may pass any other, now or in a later version."""
    by_method = {name: options_of(getattr(es, kind)) for name, kind in METHODS.items()}
    names = set(inspect.signature(minimize).parameters).union(*by_method.values())
    known = {name: value for name, value in options.items() if name in names}
    unknown = [name for name, value in options.items() if name not in names and value is not None]
    if tol is not None:
        if "tolfun" in by_method[check_choice("method", options.get("method", "cma"), METHODS)]:
            known.setdefault("tolfun", tol)
        else:
            unknown.append("tol")
    if unknown:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=4)
    return known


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
