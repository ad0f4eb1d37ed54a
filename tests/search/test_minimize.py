import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import rosen

import es
from es.strategies.methods import METHODS


def sphere(x):
    return (x * x).sum(-1)


def rastrigin(x):
    return (x * x + 10 * (1 - np.cos(2 * np.pi * x))).sum(-1)


@given(st.sampled_from(list(METHODS)), st.integers(1, 400), st.booleans())
def test_the_budget_is_met_exactly_and_the_best_point_is_returned(method, budget, batched):
    seen = []

    def f(x):
        seen.extend(np.atleast_2d(x).copy())
        return sphere(x)

    result = es.minimize(f, [1.0, 0.3], method=method, max_evaluations=budget, batched=batched)
    assert (len(seen), result.nfev, result.message) == (budget, budget, "max_evaluations")
    assert result.fun == sphere(result.x) == min(map(sphere, seen))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "cga"])
@pytest.mark.parametrize(("batched", "sign"), [(False, 1), (True, -1)])
def test_the_result_is_never_worse_than_the_start(method, batched, sign):
    options = {"method": method, "batched": batched, "maximize": sign < 0, "max_evaluations": 100}
    result = es.minimize(lambda x: sign * sphere(x), np.zeros(4), **options)
    assert (result.fun, result.x.tolist(), result.nfev) == (0, [0] * 4, 100)


def test_a_search_of_bits_starts_from_the_nearest_levels():
    secret = np.resize([1, -1, -1 / 3, 1 / 3], 40)
    result = es.minimize(lambda x: sphere(x - secret), secret, method="cga", bits=2, max_evaluations=50)
    assert result.fun == 0
    assert es.minimize(sphere, np.zeros(4), method="cga", max_evaluations=50).fun == 4


def test_the_start_can_meet_the_target_fail_or_be_the_only_point_that_does_not():
    result = es.minimize(sphere, [0.0], target=0)
    assert (result.nfev, result.nit, result.message) == (1, 0, "target")
    assert 0 < es.minimize(lambda x: sphere(x) or -math.inf, [0.0], max_evaluations=20).fun < 1
    assert es.minimize(lambda x: math.nan if x.any() else 7, [0.0], max_evaluations=20).fun == 7
    with pytest.raises(es.TrainingError, match="NaN"):
        es.minimize(lambda x: math.nan, [0.0], max_evaluations=1)


def test_the_value_of_the_start_does_not_steer_the_search():
    def points(at_start):
        seen = []

        def f(x):
            seen.append(x.tolist())
            return rastrigin(x) if len(seen) > 1 else at_start

        assert es.minimize(f, [3.0, 3.0], restarts="bipop", max_evaluations=2000).restarts > 1
        return seen

    assert points(-1e6) == points(1e6)


def test_batched_and_plain_objectives_agree_and_chunks_are_bounded():
    sizes = set()
    plain = es.minimize(sphere, np.ones(3), max_evaluations=1e3, population=10)
    batched = es.minimize(
        lambda x: sizes.add(x.shape) or sphere(x),
        np.ones(3),
        max_evaluations=1000,
        population=10,
        batched=True,
        chunk_size=5,
    )
    assert (plain.fun, sizes) == (batched.fun, {(1, 3), (4, 3), (5, 3)})  # the start, and the last chunk


@pytest.mark.parametrize("restarts", ["ipop", "bipop"])
def test_restarts_solve_what_one_run_does_not(restarts):
    options = {"sigma": 2.0, "target": 1e-8, "max_evaluations": 100_000, "batched": True}
    once = es.minimize(rastrigin, np.full(4, 3.0), restarts=None, **options)
    assert (once.fun > 0.9, once.message, once.restarts) == (True, "tolfun", 0)
    again = es.minimize(rastrigin, np.full(4, 3.0), restarts=restarts, **options)
    assert (again.message, again.restarts > 0) == ("target", True)


@pytest.mark.parametrize("options", [{}, {"method": "snes"}, {"constraints": lambda x: x[0] - 0.5}, {"noisy": True}])
def test_the_units_of_the_function_do_not_change_a_search(options):
    def found(unit):
        result = es.minimize(lambda x: unit * rosen(x), [0, 0], restarts=None, max_evaluations=900, **options)
        return result.x.tolist(), result.nfev, result.message

    assert found(2.0**-60) == found(1) == found(2.0**60)


@pytest.mark.parametrize("method", ["cma", "lq"])
@pytest.mark.parametrize(
    ("factor", "offset", "unit", "start"),
    [(1e-18, 0, 1, 0), (1, 1e9, 1, 0), (1, 0, 1e-18, -1), (1, 0, 1e18, -1), (1, 0, 1e18, 0), (1, 0, [1e-9, 1e3], -1)],
)
def test_a_run_ends_at_the_optimum_in_any_units(method, factor, offset, unit, start):
    x0 = np.full(2, start) * np.array(unit, float)
    result = es.minimize(lambda x: factor * rosen(x / unit) + offset, x0, method=method, restarts=None)
    assert result.x / unit == pytest.approx([1, 1], abs=2e-3 if offset else 1e-5)
    assert result.message != "max_evaluations"


def test_neither_huge_first_values_nor_a_huge_sigma_end_a_run_early():
    assert es.minimize(lambda x: np.cosh(x).sum() - 2, [100, 100], restarts=None).fun < 1e-10
    assert es.minimize(lambda x: sphere(x / 1e-14 - 1), [0, 0], restarts=None).fun < 1e-10


def test_bounds_maximize_and_tensors():
    result = es.minimize(lambda x: -sphere(x - 3), torch.zeros(4), lower=-1, upper=1, maximize=True, target=-16.00001)
    assert result.message == "target"
    torch.testing.assert_close(result.x, torch.ones(4))


def test_the_callback_sees_each_generation_and_can_stop(capsys):
    seen = []
    result = es.minimize(sphere, [1, 1], callback=lambda r: seen.append(r.nfev) or r.nit == 3, progress=True)
    assert (seen, result.message) == ([7, 13, 19], "callback")
    assert "19/10000" in capsys.readouterr().err


def test_a_function_that_is_always_nan_is_an_error_but_a_later_bad_patch_is_not():
    with pytest.raises(es.TrainingError, match="NaN"):
        es.minimize(lambda x: math.nan, [0.0])
    calls = iter(range(10**6))
    result = es.minimize(lambda x: math.nan if 20 <= next(calls) < 40 else sphere(x), [1.0, 1.0], target=1e-8)
    assert result.message == "target"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cmaes"}, "did you mean 'cma'"),
        ({"popsize": 8}, "unknown option 'popsize'"),
        ({"lr": 0.1}, "lr does not apply to method 'cma': it is for openes, pgpe, ars, cga"),
        ({"method": "openes", "lower": 0}, "lower does not apply.*it is for cma"),
        ({"restarts": "always"}, "unknown restarts"),
        ({"max_evaluations": 0}, "max_evaluations must be"),
        ({"target": math.nan}, "target must be"),
        ({"x0": torch.nn.Linear(1, 1)}, "use es.Trainer"),
        ({"f": lambda x: x}, "one number a member"),
        ({"f": lambda x: 1.0, "batched": True}, "one number a member"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(es.InputError, match=message):
        es.minimize(**{"f": sphere, "x0": [1.0, 1.0]} | options)
