"""Named variables, and injected points, with ask and tell."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import es

SPACE = {"rate": es.Float(1e-5, 1e-1, log=True), "layers": es.Int(1, 8), "act": es.Choice(["relu", "tanh", None])}


def loss(point):
    return (math.log10(point["rate"]) + 2.5) ** 2 + (point["layers"] - 6) ** 2 + (point["act"] is not None)


def advance(strategy, f, generations):
    members = []
    for _ in range(generations):
        population = strategy.ask()
        members += list(population)
        strategy.tell(population, [f(x) for x in population])
    return members


def test_a_mixed_space_is_solved_with_ask_and_tell():
    strategy = es.CMAES(SPACE)
    members = advance(strategy, loss, 60)
    assert {type(member["layers"]) for member in members} == {int}
    assert strategy.best.value < 1e-8
    assert strategy.mean == {"rate": pytest.approx(10**-2.5, rel=1e-3), "layers": 6, "act": None}


def test_integers_and_choices_never_freeze():
    space = {"x": es.Float(-1, 1), "inner": es.Int(0, 9), "end": es.Int(0, 9), "kind": es.Choice(["a", "b", "c"])}
    strategy = es.CMAES(space)
    advance(strategy, lambda p: p["x"] ** 2 + abs(p["inner"] - 4) + p["end"] + (p["kind"] != "a"), 120)
    assert abs(strategy.mean["x"]) < 1e-6
    advance(strategy, lambda p: abs(p["inner"] - 6) + abs(p["end"] - 2) + (p["kind"] != "c"), 60)
    assert list(strategy.mean.values())[1:] == [6, 2, "c"]


@given(
    low=st.integers(1, 10**6),
    width=st.sampled_from([0, 1, 2, 7, 10**9]),
    log=st.booleans(),
    kind=st.sampled_from([es.Int, es.Float]),
    slope=st.sampled_from([-1, 1]),
)
def test_members_stay_in_range_and_reach_its_ends(low, width, log, kind, slope):
    strategy = es.CMAES({"v": kind(low, low + width, log=log)})
    values = [member["v"] for member in advance(strategy, lambda p: slope * p["v"], 60)]
    assert low <= min(values) <= max(values) <= low + width
    assert strategy.best.x["v"] == pytest.approx(low if slope > 0 else low + width, rel=1e-4, abs=1e-4 * width)


def test_a_log_scale_spreads_members_over_the_decades():
    rates = [member["rate"] for member in es.CMAES(SPACE, population=2000).ask()]
    assert np.median(rates) == pytest.approx(1e-3, rel=0.3)


def test_choices_may_be_any_objects():
    options = [torch.relu, lambda x: x, lambda x: -x, np.zeros(2), (1, 2), 1, True]
    strategy = es.CMAES({"pick": es.Choice(options)})
    advance(strategy, lambda p: p["pick"] is not options[2], 30)
    assert strategy.mean["pick"] is options[2]


@pytest.mark.parametrize("copied", ["state", "pickle", "deepcopy"])
def test_a_mixed_search_goes_on_from_its_state(copied):
    strategy = es.CMAES(SPACE, seed=3)
    advance(strategy, loss, 5)
    strategy.inject({"rate": 0.01, "layers": 2, "act": "tanh"})
    if copied == "state":
        twin = es.CMAES(SPACE)
        twin.load_state_dict(strategy.state_dict())
    else:
        twin = copy.deepcopy(strategy) if copied == "deepcopy" else pickle.loads(pickle.dumps(strategy))
    assert advance(twin, loss, 5) == advance(strategy, loss, 5)
    with pytest.raises(es.InputError, match="variables"):
        es.CMAES(SPACE | {"layers": es.Int(1, 9)}).load_state_dict(strategy.state_dict())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: es.Float(1, 0), "above high"),
        (lambda: es.Float(0, 1, log=True), "low above 0"),
        (lambda: es.Float(0, math.inf), "finite"),
        (lambda: es.Float(0, 10**400), "finite"),
        (lambda: es.Float("0", 1), "finite number"),
        (lambda: es.Float(0, 1, start=2), "start is 2"),
        (lambda: es.Int(0.5, 3), "whole number"),
        (lambda: es.Choice([]), "one or more"),
        (lambda: es.Choice("ab"), "a list"),
        (lambda: es.Choice({"a", "b"}), "a list"),
        (lambda: es.Choice(["a", "a"]), "twice"),
        (lambda: es.Choice(["a"], start="b"), "not among"),
        (lambda: es.CMAES({}), "no variables"),
        (lambda: es.CMAES({"a": (0, 1)}), "es.Float"),
        (lambda: es.CMAES(SPACE, lower=0), "its own low"),
        (lambda: es.SNES(SPACE), "es.CMAES"),
        (lambda: es.CMAES(SPACE).inject({"rate": 0.01}), "no value for layers, act"),
        (lambda: es.CMAES(SPACE).inject({"rate": 1.0, "layers": 1, "act": None}), "rate is 1.0"),
        (lambda: es.CMAES([0, 0], upper=1).inject([0, 2]), "outside the bounds"),
        (lambda: es.CMAES([0, 0]).inject([0, 0, 0]), "vector of 2"),
        (lambda: es.CMAES(torch.nn.Linear(1, 1)).inject([0, 0]), "not of a module"),
        (lambda: es.LMMAES([0, 0]).inject([0, 0]), "use CMAES"),
        (lambda: es.ARS([0, 0]).inject([0, 0]), "use CMAES"),
        (lambda: es.OpenES([0, 0]).inject([0, 0]), "use CMAES"),
    ],
)
def test_bad_input_names_its_cause(make, words):
    with pytest.raises(es.InputError, match=words):
        make()


@pytest.mark.parametrize("kind", [es.CMAES, es.SepCMAES, es.SNES])
def test_an_injected_point_is_evaluated_exactly_once_and_pulls_gently(kind):
    far = np.array([90.1, -70.3, 0.7])
    strategy, plain = (kind(np.zeros(3), lower=-100, upper=100) for _ in range(2))
    strategy.inject(far)
    members = advance(strategy, lambda x: float((x != far).any()), 1)
    assert (members[0] == far).all()
    assert np.array_equal(members[1:], list(plain.ask())[1:])
    assert (strategy.best.x == far).all()
    assert strategy.mean @ far > 0
    assert np.linalg.norm(strategy.mean) < 2
    assert not any((x == far).all() for x in strategy.ask())


def test_a_point_injected_after_ask_waits_for_the_next_generation():
    strategy = es.CMAES(np.zeros(2))
    population = strategy.ask()
    strategy.inject([1, 2])
    strategy.tell(population, [x @ x for x in population])
    assert strategy.ask()[0].tolist() == [1, 2]


def test_injecting_the_mean_is_harmless():
    strategy = es.CMAES(np.ones(4))
    for _ in range(150):
        strategy.inject(strategy.mean)
        advance(strategy, lambda x: x @ x, 1)
    assert strategy.best.value < 1e-10
