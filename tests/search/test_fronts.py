"""Searches with several objectives."""

import json
import math

import moocore
import numpy as np
import optuna
import pytest
import torch

import es
from es.cli import main
from es.core import checkpoint
from es.interop.optuna import Sampler

SPACE = {"x": es.Float(-2, 2), "n": es.Int(0, 9), "kind": es.Choice(["a", "b", "c"])}


def spheres(x):
    """Its front is sqrt(f1) + sqrt(f2) = 1, which leaves 5/6 of the unit square dominated."""
    return (x * x).mean(), ((x - 1) ** 2).mean()


def mixed(point):
    extra = (point["n"] - 7) ** 2 + (point["kind"] != "c")
    return point["x"] ** 2 + extra, (point["x"] - 1) ** 2 + extra


def volume(front):
    values = np.array([values for _, values in front])
    return moocore.hypervolume(values, ref=np.ones(values.shape[1]))


def test_the_front_is_exactly_the_undominated_evaluations():
    seen = []
    result = es.minimize(lambda x: seen.append(spheres(x)) or seen[-1], [3.0] * 5, objectives=2, max_evaluations=1500)
    table = np.array(seen)
    beaten = [((table <= one).all(1) & (table < one).any(1)).any() for one in table]
    assert [values for _, values in result.front] == sorted(set(map(tuple, table[~np.array(beaten)].tolist())))
    assert all(spheres(x) == values for x, values in result.front)
    assert (result.nfev, len(seen), result.fun) == (1500, 1500, spheres(result.x))
    assert result.fun == pytest.approx((0.25, 0.25), abs=0.05)
    assert volume(result.front) > 5 / 6 - 0.01


def test_units_and_senses_do_not_matter():
    plain = es.minimize(spheres, [3.0] * 3, objectives=2, max_evaluations=300)
    options = {"objectives": 2, "max_evaluations": 300, "maximize": [False, True]}
    other = es.minimize(lambda x: np.multiply(spheres(x), [2.0**-60, -(2.0**40)]), [3.0] * 3, **options)
    np.testing.assert_array_equal([x for x, _ in plain.front], [x for x, _ in other.front])


@pytest.mark.parametrize("objectives", [3, 4])
def test_more_objectives_batched_and_within_bounds(objectives):
    def corners(points):
        assert ((points >= 0) & (points <= 1)).all()
        return (points[:, None] - torch.eye(objectives, 6)).square().sum(2)

    options = {"objectives": objectives, "lower": 0, "upper": 1, "batched": True, "max_evaluations": 1000}
    result = es.minimize(corners, torch.ones(6), **options)
    assert np.array([values for _, values in result.front]).min(0).max() < 0.05
    assert np.median([x[objectives:].max() for x, _ in result.front]) < 0.15


def test_mixed_variables_constraints_and_failures():
    def f(point):
        return math.nan if point["kind"] == "b" else mixed(point)

    result = es.minimize(f, SPACE, objectives=2, constraints=lambda point: 0.5 - point["x"], max_evaluations=600)
    assert {(x["n"], x["kind"]) for x, _ in result.front} == {(7, "c")}
    places = [x["x"] for x, _ in result.front]
    assert result.feasible
    assert 0.5 <= min(places) < 0.53
    assert max(places) == pytest.approx(1, abs=0.03)


def test_a_small_space_is_exhausted_and_an_impossible_one_is_infeasible():
    space = {"a": es.Int(0, 3), "b": es.Choice([0, 1])}
    result = es.minimize(lambda x: (x["a"] + x["b"], 3 - x["a"]), space, objectives=2)
    assert (result.message, result.nfev) == ("exhausted", 8)
    assert [values for _, values in result.front] == [(0, 3), (1, 2), (2, 1), (3, 0)]
    result = es.minimize(spheres, [3.0], objectives=2, constraints=lambda x: 1 + (x[0] + 2) ** 2, max_evaluations=200)
    assert (result.feasible, result.message, result.x[0]) == (False, "infeasible", pytest.approx(-2, abs=0.01))


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_resumed_search_pays_for_nothing_twice(has_checkpoint, tmp_path):
    calls = []

    def f(point):
        calls.append(point)
        if len(calls) == 75:
            raise KeyboardInterrupt
        return mixed(point)

    options = {"objectives": 2, "max_evaluations": 150}
    with pytest.raises(KeyboardInterrupt):
        es.minimize(f, SPACE, out=tmp_path, **options)
    if not has_checkpoint:
        (tmp_path / "checkpoint.safetensors").unlink()
    result = es.minimize(f, SPACE, out=tmp_path, **options)
    assert len(calls) == 150 + 1 + 2  # the one that was cut short, and two that check the function
    assert not has_checkpoint or result == es.minimize(mixed, SPACE, **options)
    stored = json.loads((tmp_path / "summary.json").read_text())["front"]
    assert [(one["x"], tuple(one["value"])) for one in stored] == result.front
    with pytest.raises(es.InputError, match=r"another function: a point that gave \["):
        es.minimize(lambda x: (mixed(x)[0], 7.5), SPACE, out=tmp_path, **options)


def test_a_warm_start_begins_along_the_earlier_front_and_the_report_draws_it(tmp_path):
    earlier = es.minimize(spheres, [3.0] * 4, objectives=2, max_evaluations=800, out=tmp_path / "a")
    result = es.minimize(spheres, [3.0] * 4, objectives=2, max_evaluations=30, warm_start=tmp_path / "a")
    assert volume(result.front) > volume(earlier.front) - 0.03
    assert main(["report", str(tmp_path / "a"), "--out", str(tmp_path / "a.html")]) == 0
    page = (tmp_path / "a.html").read_text()
    assert f"{len(earlier.front)} are on the front" in page
    assert all(f"<h3>{title}</h3>" in page for title in ("The front", "Hypervolume against evaluations"))


def test_ask_and_tell_goes_on_alike_from_a_saved_state():
    def run(strategy, generations):
        for _ in range(generations):
            population = strategy.ask()
            strategy.tell(population, [mixed(x) for x in population], [x["n"] - 6 for x in population])
        return strategy

    first, second = run(es.MOCMAES(SPACE, seed=3), 20), es.MOCMAES(SPACE)
    second.load_state_dict(checkpoint.decode(checkpoint.encode(first.state_dict())))
    assert run(first, 40).front == run(second, 40).front
    assert {x["n"] for x, _ in first.front} == {6}
    with pytest.raises(es.InputError, match="as many constraints"):
        first.tell(population := first.ask(), [mixed(x) for x in population])


REFUSED = {
    "objectives must be": {"objectives": 5},
    "noisy is for a search of one objective": {"noisy": True},
    "a target is for": {"target": 0.0},
    "the method 'lq' is for": {"method": "lq"},
    "one for each of the 2 objectives": {"maximize": [True]},
    r"values of f must have the shape \[\d+, 3\]": {"objectives": 3},
    "pass objectives=2": {"objectives": 1},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused(message):
    with pytest.raises(es.InputError, match=message):
        es.minimize(spheres, [0.0, 0.0], **{"objectives": 2} | REFUSED[message])


def test_optunas_sampler_finds_a_front():
    def objective(trial):
        trial.suggest_categorical("unused", [None, "a"])
        first, second = spheres(np.array([trial.suggest_float(name, -4, 4) for name in "abc"]))
        return first, -second

    study = optuna.create_study(directions=["minimize", "maximize"], sampler=Sampler(seed=0))
    study.optimize(objective, n_trials=300)
    assert volume([(None, np.abs(trial.values)) for trial in study.best_trials]) > 0.78
