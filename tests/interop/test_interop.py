"""Against the real packages."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import optimize

import es
from es.interop.scipy import method
from tests.processes import printed


def test_scipy_solves_with_args_and_options():
    result = optimize.minimize(
        lambda x, a: optimize.rosen(x - a), np.zeros(3), args=(2,), method=method, options={"sigma": 1}
    )
    assert isinstance(result, optimize.OptimizeResult)
    assert (result.success, result.status, result.nfev > result.nit > 0) == (True, 0, True)
    np.testing.assert_allclose(result.x, 3, atol=1e-4)


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 1), (-1, 1)],
        [(0, 1)],
        zip([0, 0], np.ones((2, 1)), strict=True),
        np.array([[0, 1], [1, 1]]),
        optimize.Bounds(-np.inf, 1),
        optimize.Bounds([-1, 0], [1, 1]),
    ],
)
def test_scipy_bounds_with_a_start_outside_them(bounds):
    result = optimize.minimize(lambda x: ((x - 3) ** 2).sum(), [0, 3], method=method, bounds=bounds, tol=1e-9)
    np.testing.assert_allclose(result.x, 1, atol=1e-7)


def test_scipy_callbacks_and_limits():
    def stop(intermediate_result):
        if intermediate_result.nit == 2:
            raise StopIteration

    points = []
    assert optimize.minimize(optimize.rosen, [0, 0], method=method, callback=stop).nit == 2
    result = optimize.minimize(optimize.rosen, [0, 0], method=method, callback=points.append, options={"maxiter": 4})
    assert (np.shape(points), result.message, result.success) == ((4, 2), "maxiter", False)
    assert optimize.minimize(optimize.rosen, [0, 0], method=method, options={"maxfev": 50}).nfev == 50


@pytest.mark.parametrize(
    ("limits", "nit", "nfev", "message"),
    [
        ({"maxiter": 12}, 12, 12_001, "maxiter"),
        ({"maxiter": 11.0, "maxfev": np.inf}, 11, 11_001, "maxiter"),
        ({"maxiter": 12, "maxfev": 1500}, 2, 1500, "max_evaluations"),
        ({"maxiter": 0}, 0, 1, "maxiter"),
    ],
)
def test_scipys_maxiter_is_not_cut_short_by_our_default_budget(limits, nit, nfev, message):
    result = optimize.minimize(lambda x: x @ x, np.ones(30), method=method, options=limits | {"population": 1000})
    assert (result.nit, result.nfev, result.message, result.success) == (nit, nfev, message, False)


def test_a_failed_candidate_ranks_worst_in_evotorch():
    from es.interop.evotorch import EvaluatorProblem

    evaluator = es.Evaluator(torch.nn.Linear(1, 1, bias=False), lambda model, _: {"root": model.weight.sqrt()})
    problem = EvaluatorProblem(evaluator, {"root": "max"})
    batch = problem.generate_batch(3)
    batch.set_values(torch.tensor([[1.0], [-1.0], [4.0]]))
    problem.evaluate(batch)
    assert batch.argsort().tolist() == [2, 0, 1]
    with pytest.raises(es.InputError, match="'rot'"):
        EvaluatorProblem(evaluator, {"rot": "max"}).evaluate(batch)


def test_a_scipy_callback_cannot_spoil_the_result():
    def spoil(intermediate_result):
        intermediate_result.x[:] = 9

    result = optimize.minimize(lambda x: x @ x, [0, 0], method=method, callback=spoil, options={"maxiter": 2})
    assert (result.x.tolist(), result.fun) == ([0, 0], 0)


BOX = [(0, 1), (0, 1)]


@pytest.mark.parametrize(
    "search",
    [
        partial(optimize.basinhopping, x0=[1, 1], niter=3, stepsize=5, seed=0),
        partial(optimize.dual_annealing, bounds=BOX, maxiter=2, seed=0),
        partial(optimize.shgo, bounds=BOX),
    ],
    ids=lambda search: search.func.__name__,
)
def test_scipys_global_searches_take_it_as_their_local_one(search):
    def f(x):
        assert ((x >= 0) & (x <= 1)).all()
        return ((x - [0.3, 2]) ** 2).sum()

    result = search(f, minimizer_kwargs={"method": method, "bounds": BOX})
    np.testing.assert_allclose(result.x, [0.3, 1], atol=1e-4)


def test_scipy_arguments_that_cannot_be_used_are_not_ignored():
    with pytest.raises(es.InputError, match="constraints must be"):
        optimize.minimize(optimize.rosen, [0, 0], method=method, constraints={"type": "ineq"})
    with pytest.raises(es.InputError, match="each of the 2 coordinates"):
        optimize.minimize(optimize.rosen, [0, 0], method=method, bounds=[(0, 1)] * 3)
    with pytest.warns(optimize.OptimizeWarning, match="options: xatol, tol$"):
        result = method(np.dot, np.ones(2), ([1, 1],), xatol=1, future=None, tol=1e-3, method="openes", maxfev=9)
    assert result.nfev == 9
    with pytest.warns(RuntimeWarning, match="no derivatives"):
        optimize.minimize(optimize.rosen, [0, 0], method=method, jac=optimize.rosen_der, options={"maxfev": 9})


def problem(sense="max", **options):
    from evotorch import Problem

    return Problem(sense, lambda x: -(x - 2).square().sum(), solution_length=4, **options)


@pytest.mark.parametrize("kind", [es.CMAES, es.SNES, es.OpenES, es.CompactGA])
def test_a_searcher_works_with_evotorchs_loggers(kind, capsys):
    from evotorch.logging import PandasLogger, StdOutLogger

    from es.interop.evotorch import Searcher

    searcher = Searcher(problem(initial_bounds=(-1, 1)), kind, population=12)
    StdOutLogger(searcher, interval=10)
    log = PandasLogger(searcher)
    searcher.run(40)
    table = log.to_dataframe()
    assert len(table) == 40
    assert table["mean_eval"].iloc[-1] > table["mean_eval"].iloc[0]
    assert searcher.status["best_eval"] == pytest.approx(searcher.strategy.best.value)
    assert torch.equal(searcher.status["center"], searcher.strategy.mean)
    assert capsys.readouterr().out.count("pop_best_eval") == 4


def test_a_problems_sense_and_bounds_are_kept():
    from es.interop.evotorch import Searcher, solve

    result = solve(problem(bounds=(-1, 1)), target=-4.00001)
    torch.testing.assert_close(result.x, torch.ones(4))
    assert solve(problem(initial_bounds=(-1, 1)), x0=[2.0] * 4, max_evaluations=30).fun == 0
    with pytest.raises(es.InputError, match="one objective"):
        solve(problem(["min", "max"], initial_bounds=(-1, 1)))
    with pytest.raises(es.InputError, match="lower does not apply to OpenES"):
        Searcher(problem(bounds=(-1, 1)), es.OpenES)


def test_a_problem_is_shared_out_under_mpirun(openmpi):
    program = """
import json, os, torch, evotorch
from es.interop.evotorch import solve
calls = []
problem = evotorch.Problem("min", lambda x: calls.append(1) or x @ x, solution_length=3, initial_bounds=(-9, 9))
result = solve(problem, max_evaluations=400, population=8)
os.write(1, json.dumps({"calls": len(calls), "x": result.x.tolist(), "fun": result.fun}).encode() + b"\\n")
"""
    first, second = printed(openmpi.python(2, "-c", program))
    calls = first.pop("calls"), second.pop("calls")
    assert (first, sum(calls), min(calls) > 0, first["fun"] < 0.1) == (second, 400, True, True)


@pytest.mark.parametrize(
    "constraints",
    [
        {"type": "ineq", "fun": lambda x, least: x[0] + x[1] - least, "args": (1,)},
        [{"type": "eq", "fun": lambda x: x[0] + x[1] - 1}],
        optimize.LinearConstraint([[1, 1], [1, 0]], [1, -np.inf], [np.inf, 3]),
        (optimize.NonlinearConstraint(sum, 1, 1), optimize.NonlinearConstraint(lambda x: x, -4, 4)),
    ],
)
def test_scipys_constraints_hold(constraints):
    result = optimize.minimize(lambda x: x @ x, [2, -3], method=method, constraints=constraints)
    assert result.success
    assert result.x.sum() >= 1 - 1e-6
    assert result.x == pytest.approx([0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_scipy_solves_in_any_units(unit):
    equal = {"type": "eq", "fun": lambda x: unit * (x.sum() - 1)}
    result = optimize.minimize(lambda x: unit * (x @ x), [2, -3], method=method, constraints=equal)
    assert (result.success, result.x) == (True, pytest.approx([0.5, 0.5], abs=1e-3))


def test_scipy_succeeds_on_a_valley_of_minima():
    result = optimize.minimize(lambda x: (x.sum() - 1) ** 2, [0, 0], method=method)
    assert (result.success, result.fun < 1e-15) == (True, True)


def test_scipy_is_told_of_constraints_that_cannot_hold():
    never = {"type": "ineq", "fun": lambda x: -1 - x @ x}
    result = optimize.minimize(sum, [1], method=method, constraints=never, options={"restarts": "ipop", "maxfev": 2000})
    assert (result.success, result.message) == (False, "infeasible")


def tuned(trial):
    rate, width = trial.suggest_float("rate", 1e-5, 1e-1, log=True), trial.suggest_int("width", 8, 128, step=8)
    share, depth = trial.suggest_float("share", 0.1, 0.7, step=0.1), trial.suggest_int("depth", 1, 100, log=True)
    kind = trial.suggest_categorical("kind", ["a", None, 3])
    if kind == 3:
        raise ValueError(trial.suggest_float("only sometimes", 0, 1))
    trial.suggest_int("fixed", 2, 2)
    return (np.log10(rate) + 2) ** 2 + abs(width - 96) / 32 + abs(share - 0.7) + abs(np.log(depth / 4)) + (kind == "a")


def test_optuna_converges_and_goes_on_from_its_storage():
    import optuna

    from es.interop.optuna import Sampler

    def negated(trial):
        return -tuned(trial)

    whole, parts = (optuna.create_study(sampler=Sampler(seed=1), direction="maximize") for _ in range(2))
    whole.optimize(negated, 300, catch=ValueError)
    assert whole.best_value > -0.01
    parts.optimize(negated, 30, catch=ValueError)
    parts.sampler = Sampler(seed=1)
    parts.optimize(negated, 30, catch=ValueError)
    assert [trial.params for trial in parts.trials] == [trial.params for trial in whole.trials[:60]]


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_optunas_constraints_are_honoured(direction, sign):
    import optuna

    from es.interop.optuna import Sampler

    def objective(trial):
        x, y = (trial.suggest_float(name, -5, 5) for name in "xy")
        trial.set_constraint("sum", 1e-6 * (4 - x - y))
        if y > 3:
            trial.set_constraint("only sometimes", y - 4)
        return sign * (x * x + y * y)

    study = optuna.create_study(sampler=Sampler(seed=0), direction=direction)
    study.optimize(objective, 250)
    assert study.best_params == pytest.approx({"x": 2, "y": 2}, abs=0.05)


def test_optuna_jobs_get_different_points():
    import optuna

    from es.interop.optuna import Sampler

    study = optuna.create_study(sampler=Sampler(seed=2))
    study.enqueue_trial({"rate": 0.01, "kind": None})
    study.optimize(tuned, 60, n_jobs=4, catch=ValueError)
    assert len({trial.params["rate"] for trial in study.trials}) == 60
