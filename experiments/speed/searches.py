"""Cases that search a vector: ask and tell, and `minimize`. Their functions are cheap, so the library's time shows."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import es
from experiments.speed.measure import Case, Contender, Reading, Setting

_QUIET = {"seed": 1, "verbose": -9, "verb_log": 0, "verb_disp": 0}  # pycma's options


def _sphere(points: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(points, dim=-1)  # It makes no copy of the population.


def gaussian(setting: Setting, method: str, dimension: int, members: int, batched: bool = False) -> Case:
    """On a sphere in float32, where EvoTorch is at its quickest. A GPU needs all members in one call, as `batched`."""
    start = torch.ones(dimension, device=setting.device)
    strategy = getattr(es, method)(start.clone(), population=members, sigma=0.5)

    def step() -> None:
        population = strategy.ask()
        losses = _sphere(population.members(0, range(members))) if batched else [x @ x for x in population]
        strategy.tell(population, losses)

    step()
    if method == "LMMAES":  # It adds a direction each generation. Skip to where it uses all, as that costs most.
        state = strategy.state_dict()
        state["state"]["updates"] = len(state["state"]["directions"])
        strategy.load_state_dict(state)
    yield Contender("Seedwise", step)
    for name, peer in _evotorch(method, start, members).items():
        peer()  # Its first step only samples.
        yield Contender(f"EvoTorch's {name}", peer)


def _evotorch(method: str, start: torch.Tensor, members: int) -> dict[str, Callable[[], object]]:
    """Each of its forms of the method. It has no LM-MA-ES, so its separable CMA-ES stands in."""
    from evotorch import Problem
    from evotorch.algorithms import CMAES, PGPE, SNES
    from evotorch.algorithms.functional import pgpe, pgpe_ask, pgpe_tell

    logging.getLogger("evotorch").setLevel(logging.WARNING)

    def searcher(kind: Any, **options: Any) -> Callable[[], object]:
        shape = {"solution_length": len(start), "initial_bounds": (-1, 1), "device": start.device}
        problem = Problem("min", _sphere, vectorized=True, store_solution_stats=False, **shape)
        return kind(problem, popsize=members, center_init=start.clone(), stdev_init=0.5, **options).step

    if method == "SNES":
        return {"SNES": searcher(SNES), "SNES, `distributed`": searcher(SNES, distributed=True)}
    if method != "PGPE":
        return {"separable CMAES": searcher(CMAES, separable=True, active=False)}  # Ours has no active update either.
    rates = {"center_learning_rate": 0.1, "stdev_learning_rate": 0.1}
    state = pgpe(center_init=start, objective_sense="min", stdev_init=0.5, **rates)

    def functional() -> None:
        nonlocal state
        population = pgpe_ask(state, popsize=members)
        state = pgpe_tell(state, population, _sphere(population))

    return {"PGPE": searcher(PGPE, **rates), "functional PGPE": functional}


def cmaes(setting: Setting, dimension: int, generations: int) -> Case:
    """The loop that both libraries' manuals show, on an ellipsoid. A turn is long enough for lazy decompositions."""
    start, scales = np.ones(dimension), np.geomspace(1, 1e6, dimension)

    def search(make: Callable[[], Any], generations: int) -> Reading:
        strategy, begun = make(), setting.now()
        for _ in range(generations):
            strategy.stop()
            population = strategy.ask()
            strategy.tell(population, [scales @ (x * x) for x in population])
        return Reading(setting.now() - begun)

    ours = partial(search, lambda: es.CMAES(start, sigma=0.5))
    ours(1)
    yield Contender("Seedwise", partial(ours, generations), generations)
    import cma

    theirs = partial(search, lambda: cma.CMAEvolutionStrategy(start, 0.5, _QUIET))
    yield Contender("pycma", partial(theirs, generations), generations)


def rastrigin(x: np.ndarray) -> float:
    """It is too rough for any solver here to finish before its budget."""
    return float((x * x + 10 - 10 * np.cos(2 * np.pi * x)).sum())


def minimize(setting: Setting, method: str, dimension: int, evaluations: int) -> Case:
    """Whole calls, with restarts. Times are for an evaluation, since pycma finishes its last generation."""
    start = np.linspace(-3.3, 3.1, dimension)

    def per_evaluation(solve: Callable[[Callable[[np.ndarray], float]], object]) -> Reading:
        points, begun = [], setting.now()
        solve(lambda x: points.append(x) or rastrigin(x))
        return Reading((setting.now() - begun) / len(points))

    ours = partial(es.minimize, x0=start, sigma=2.0, method=method, max_evaluations=evaluations)
    ours(rastrigin, callback=lambda _: True)
    yield Contender("Seedwise", partial(per_evaluation, ours))
    import cma

    warnings.simplefilter("ignore")
    name, solver = ("pycma's lq-CMA-ES", cma.fmin_lq_surr2) if method == "lq" else ("pycma", cma.fmin2)
    theirs = partial(solver, x0=start, sigma0=2.0, restarts=9)
    yield Contender(name, lambda: per_evaluation(partial(theirs, options=_QUIET | {"maxfevals": evaluations})))


def tuning(setting: Setting, each: int, evaluations: int) -> Case:
    """`each` real numbers, and as many integers and choices."""
    options = [-1, 0, 2]
    kinds = {"real": es.Float(-5, 5), "integer": es.Int(-5, 5), "choice": es.Choice(options)}
    space = {f"{name} {number}": kind for name, kind in kinds.items() for number in range(each)}

    def value(point: dict[str, Any]) -> float:
        return rastrigin(np.array(list(point.values())) - 0.3)

    ours = partial(es.minimize, value, space, max_evaluations=evaluations)
    ours(callback=lambda _: True)
    yield Contender("Seedwise", ours, evaluations)
    import optuna

    def objective(trial: optuna.Trial) -> float:
        suggest = {
            "real": partial(trial.suggest_float, low=-5, high=5),
            "integer": partial(trial.suggest_int, low=-5, high=5),
            "choice": partial(trial.suggest_categorical, choices=options),
        }
        return value({name: suggest[name.split()[0]](name) for name in space})

    def study(sampler: Callable[..., Any]) -> None:
        optuna.create_study(sampler=sampler(seed=0)).optimize(objective, evaluations)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    yield Contender("Optuna's TPE", partial(study, optuna.samplers.TPESampler), evaluations)
    yield Contender("Optuna's CMA-ES", partial(study, optuna.samplers.CmaEsSampler), evaluations)


def front(setting: Setting, objectives: int, dimension: int, evaluations: int) -> Case:
    """Whole calls, on spheres around different points."""
    centres = np.random.default_rng(0).uniform(-3, 3, (objectives, dimension))

    def f(x: np.ndarray) -> np.ndarray:
        return np.square(x - centres).sum(1)

    bounds = {"lower": -5, "upper": 5}
    ours = partial(es.minimize, f, np.zeros(dimension), objectives=objectives, max_evaluations=evaluations, **bounds)
    ours(callback=lambda _: True)
    yield Contender("Seedwise", ours, evaluations)
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.algorithms.moo.sms import SMSEMOA
    from pymoo.core.problem import ElementwiseProblem
    from pymoo.optimize import minimize

    class Spheres(ElementwiseProblem):
        def _evaluate(self, x: np.ndarray, out: dict[str, np.ndarray]) -> None:
            out["F"] = f(x)

    problem = Spheres(n_var=dimension, n_obj=objectives, xl=-5, xu=5)
    for name, kind in (("NSGA-II", NSGA2), ("SMS-EMOA", SMSEMOA)):
        theirs = partial(minimize, problem, kind(), ("n_eval", evaluations), seed=0)
        yield Contender(f"pymoo's {name}", theirs, evaluations)
