"""Solvers of two objectives. Each searches [-5, 5]^n, and runs until the function raises."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]
BOUND = 5.0


def seedwise(f: Function, dimension: int, seed: int, nadir: np.ndarray) -> None:
    import es

    space = {f"x{at}": es.Float(-BOUND, BOUND) for at in range(dimension)}
    es.minimize(lambda x: f(np.array([*x.values()])), space, objectives=2, max_evaluations=10**6, seed=seed)


def pymoo(name: str, population: int, f: Function, dimension: int, seed: int, nadir: np.ndarray) -> None:
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.algorithms.moo.sms import SMSEMOA
    from pymoo.core.problem import Problem
    from pymoo.optimize import minimize

    class Given(Problem):
        def _evaluate(self, points: np.ndarray, out: dict[str, np.ndarray]) -> None:
            out["F"] = np.array([f(x) for x in points])

    algorithm = {"NSGA-II": NSGA2, "SMS-EMOA": SMSEMOA}[name](pop_size=population)
    minimize(Given(n_var=dimension, n_obj=2, xl=-BOUND, xu=BOUND), algorithm, ("n_eval", 10**6), seed=seed)


def como(kernels: int, f: Function, dimension: int, seed: int, nadir: np.ndarray) -> None:
    """It needs a reference point, and gets the true nadir. No other solver is told that."""
    import comocma

    np.random.seed(seed)
    while True:  # When all kernels have stopped, it begins again elsewhere.
        starts = np.random.uniform(-4, 4, (kernels, dimension)).tolist()
        strategies = comocma.get_cmas(starts, 2.0, {"verbose": -9, "verb_log": 0, "seed": np.nan})
        search = comocma.Sofomore(strategies, list(nadir), {"archive": False})  # COCO keeps the archive.
        while not search.stop():
            points = search.ask()
            search.tell(points, [f(x).tolist() for x in points])


def optuna(f: Function, dimension: int, seed: int, nadir: np.ndarray) -> None:
    """Its default sampler is TPE."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["minimize"] * 2, sampler=optuna.samplers.TPESampler(seed=seed))
    names = [f"x{at}" for at in range(dimension)]
    study.optimize(lambda trial: f(np.array([trial.suggest_float(name, -BOUND, BOUND) for name in names])).tolist())


SOLVERS = {
    "Seedwise": seedwise,
    **{f"{name} {size}": partial(pymoo, name, size) for name in ("NSGA-II", "SMS-EMOA") for size in (20, 100)},
    **{f"COMO-CMA-ES {kernels}": partial(como, kernels) for kernels in (3, 10)},
    "Optuna": optuna,
}
