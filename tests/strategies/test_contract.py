"""What every strategy promises."""

import copy
import functools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import es
from es.cli import main
from es.core import checkpoint
from es.strategies.methods import METHODS
from tests.processes import PROGRAMS, printed, python
from tests.support import classification, cross_entropy, mlp, same

ALL = [getattr(es, name) for name in METHODS.values()]
ADAPTIVE = [es.CMAES, es.SepCMAES, es.LMMAES, es.SNES, es.PGPE]
BOUNDED = [*ADAPTIVE, es.ARS]
# How those that do not adapt a sigma are set up for the sphere, and how near they must come.
SPHERE = {
    es.OpenES: ({"population": 32, "lr": 0.02}, 1e-2),
    es.ARS: ({}, 1e-2),
    es.CompactGA: ({"bits": 2, "limit": 0.75}, 0.0),
}


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: getattr(kind, "__name__", "factory"))


def sphere(x):
    return float(((x - 0.25) ** 2).sum())


def advance(strategy, f, generations):
    for _ in range(generations):
        population = strategy.ask()
        strategy.tell(population, [f(x) for x in population])
    return strategy


def state_bytes(strategy):
    return checkpoint.encode(strategy.state_dict())


@each(ALL)
@pytest.mark.parametrize("dimension", [1, 2, 10])
def test_convergence_on_a_sphere(kind, dimension):
    options, tolerance = SPHERE.get(kind, ({}, 1e-8))
    strategy = kind(np.ones(dimension), **options)
    while sphere(strategy.mean) > tolerance:
        assert not strategy.stop()
        assert advance(strategy, sphere, 1).generation < 3000
    assert sphere(strategy.best.x) == strategy.best.value


@each(ALL)
def test_maximize_turns_it_round(kind):
    low = advance(kind([1.0, -0.5, 0.0]), sphere, 8)
    high = advance(kind([1.0, -0.5, 0.0], maximize=True), lambda x: -sphere(x), 8)
    assert np.array_equal(low.mean, high.mean)
    assert low.best.value == -high.best.value


@each(ALL)
@pytest.mark.parametrize("start", [[1.0, 0.5, -1.0], torch.tensor([1.0, 0.5, -1.0]).bfloat16()], ids=["list", "bf16"])
def test_resume_is_exact(kind, start):
    bounds = {"lower": -1, "upper": 2} if kind in BOUNDED else {}
    whole = advance(kind(start, seed=4, **bounds), sphere, 5)
    saved = checkpoint.decode(state_bytes(whole))
    resumed = kind(torch.zeros_like(start) if torch.is_tensor(start) else [0, 0, 0], **bounds)
    resumed.load_state_dict(saved)
    assert state_bytes(advance(resumed, sphere, 5)) == state_bytes(advance(whole, sphere, 5))
    assert checkpoint.encode(saved) == state_bytes(advance(kind(start, seed=4, **bounds), sphere, 5))


@each(ALL)
def test_the_seed_fixes_the_search_and_no_global_generator_is_used(kind):
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (state_bytes(advance(kind(np.linspace(-1, 1, 9), seed=s), sphere, 3)) for s in (0, 0, 1))
    assert first == again != other
    assert torch.equal(states[0], torch.get_rng_state())
    assert np.array_equal(states[1], np.random.get_state()[1])


@each(ALL)
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("failure", [math.nan, math.inf, -math.inf])
def test_failures_rank_worst(kind, maximize, failure):
    strategy = kind([0.2, 0.0, 1.0], maximize=maximize, population=32)
    trainer = es.Trainer(strategy, lambda x, _: failure if x[0] > 0.2 else 1.0)
    assert trainer.step().nonfinite > 0
    for _ in range(10):
        trainer.step()
    assert strategy.mean[0] < 0.2
    assert (strategy.best.value, strategy.best.x[0] <= 0.2) == (1.0, True)


@each(ALL)
def test_a_bad_tell_changes_nothing(kind):
    strategy = kind([1.0, 0.0], population=8)
    stale = strategy.ask()
    population = advance(strategy, sphere, 1).ask()
    before, losses = state_bytes(strategy), [3, 1, 2, 5, 4, 8, 7, 6]
    for members, values in [
        (population, losses[:7]),
        (population, [[1, 2]] * 8),
        (population, [None] * 8),
        (stale, losses),
        (list(population), losses),
        (advance(kind([1.0, 0.0], population=8), sphere, 1).ask(), losses),
    ]:
        with pytest.raises(ValueError, match=r"losses|population"):
            strategy.tell(members, values)
    with pytest.raises(es.TrainingError, match="NaN"):
        strategy.tell(population, [math.nan] * 8)
    assert state_bytes(strategy) == before
    strategy.tell(population, losses)
    assert losses == [3, 1, 2, 5, 4, 8, 7, 6]


@each(ALL)
def test_inputs_are_left_alone_and_outputs_are_copies(kind):
    start, clean = np.array([1.0, 0.5, -0.5]), advance(kind([1.0, 0.5, -0.5]), sphere, 3)
    strategy = kind(start)
    for _ in range(3):
        population = strategy.ask()
        members = list(population)
        losses = np.array([sphere(x) for x in members])
        kept, told = np.array(members), losses.copy()
        members[0][:] = strategy.mean[:] = 99
        strategy.tell(population, losses)
        strategy.best.x[:] = 99
        assert np.array_equal(losses, told)
        assert np.array_equal([population[i] for i in range(len(population))], kept)
    assert start.tolist() == [1.0, 0.5, -0.5]
    assert state_bytes(strategy) == state_bytes(clean)


@each(ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_tensors_in_tensors_out(kind, dtype):
    strategy = advance(kind(torch.ones(3, dtype=dtype, requires_grad=True)), lambda x: x.square().sum(), 2)
    assert {x.dtype for x in (strategy.mean, strategy.best.x, strategy.ask()[0], *strategy.ask())} == {dtype}


@each(ALL)
def test_a_constant_loss_moves_nothing(kind):
    model = mlp()
    before = copy.deepcopy(model)
    es.Trainer(kind(model, population=8), lambda m, b: 2.0).step()
    assert same(model, before)


@each([es.OpenES, es.ARS, es.PGPE, es.CompactGA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lr_0_moves_nothing(kind, dtype):
    model = nn.Linear(3, 1).to(dtype)
    nn.init.constant_(model.weight, 5)
    es.Trainer(kind(model, lr=0), lambda m, x: m(x)).step(torch.randn(4, 3, dtype=dtype))
    assert (model.weight == 5).all()


@each([kind for kind in ALL if kind is not es.CompactGA])
def test_tied_members_weigh_the_same(kind):
    strategy = kind(np.zeros(50), population=8, **({"optimizer": "sgd"} if kind is es.OpenES else {}))
    members = np.array(list(population := strategy.ask()))
    winners = np.array([1, 0, 0, 1, 1, 0, 1, 0], bool)
    strategy.tell(population, 1.0 - winners)
    groups = np.stack([members[winners].sum(0), members[~winners].sum(0)], 1)
    np.testing.assert_allclose(groups @ np.linalg.lstsq(groups, strategy.mean)[0], strategy.mean, atol=1e-9)
    assert strategy.mean @ groups[:, 0] > 0


@each(ALL)
def test_a_module_learns_on_the_batched_path(kind, caplog):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    nn.init.constant_(model[1].bias, 0.5).requires_grad_(False)
    options = {es.OpenES: {"lr": 0.05}, es.ARS: {"lr": 0.05}, es.CompactGA: {"bits": 3, "lr": 0.02}}
    strategy = kind(model, population=32, **options.get(kind, {"sigma": 0.3}))
    trainer, batch = es.Trainer(strategy, cross_entropy, chunk_size=32), classification(rows=64)
    before = cross_entropy(copy.deepcopy(model), batch)
    for _ in range(40):
        trainer.step(batch)
    assert cross_entropy(model, batch) < 0.6 * before
    assert (model[1].bias == 0.5).all()
    assert not caplog.text


@each(BOUNDED)
def test_weights_that_the_user_writes_are_the_new_mean(kind):
    model = nn.Linear(2, 1)
    strategy = kind(model, sigma=1e-3, population=8)
    strategy.tell(strategy.ask(), range(8))
    nn.init.constant_(model.weight, 5)
    torch.testing.assert_close(strategy.ask().state_dict(0)["weight"], model.weight.detach(), atol=0.02, rtol=0)


@each(BOUNDED)
def test_an_optimum_in_a_corner(kind):
    def f(x):
        assert (np.abs(x) <= 1).all()
        return ((x - 3) ** 2).sum()

    strategy = kind(np.zeros(4), lower=-1, upper=1, **({"lr": 0.01} if kind is es.ARS else {}))
    while not strategy.stop() and strategy.generation < 1500:
        advance(strategy, f, 1)
    np.testing.assert_allclose(strategy.best.x, 1, atol=1e-3 if kind is es.ARS else 1e-8)
    assert strategy.best.value == pytest.approx(16, abs=1e-2 if kind is es.ARS else 1e-8)


@each(BOUNDED)
@pytest.mark.parametrize("corner", [0, 1000])
def test_a_search_leaves_the_corner_that_it_starts_in(kind, corner):
    strategy = kind(np.full(3, corner, float), sigma=0.5, lower=0, upper=1000, population=16)
    advance(strategy, lambda x: np.abs(x - 500).sum(), 6)
    assert np.abs(strategy.mean - corner).max() > 0.01


ENDS = st.sampled_from([(-math.inf, math.inf), (0.1, math.inf), (-math.inf, 0.1), (0.1, 0.1), (-0.3, 0.1), (0.1, 1e9)])


@given(st.sampled_from(BOUNDED), st.lists(ENDS, min_size=1, max_size=4), st.floats(1e-3, 1e3), st.booleans())
@example(es.CMAES, [(0.1, 0.1)], 1.0, False)
@example(es.ARS, [(-math.inf, 0.1)], 1.0, True)
def test_no_member_leaves_its_bounds(kind, ends, sigma, single):
    low, high = np.array(ends).T
    start = torch.full((len(ends),), 0.1) if single else np.full(len(ends), 0.1)
    strategy = kind(start, sigma=sigma, lower=low, upper=high, population=8)
    slack = 1e-8 * single * (low == high)  # float32 has no 0.1

    def f(x):
        x = np.asarray(x.tolist())
        assert ((low - slack <= x) & (x <= high + slack)).all()
        return float(np.sin(x).sum())

    f(advance(strategy, f, 6).mean)


@each(ADAPTIVE)
@pytest.mark.parametrize(
    "f", [lambda x: x @ x, lambda x: x[0] ** 2, lambda x: np.arcsinh(x[0])], ids=["sphere", "ridge", "slope"]
)
def test_far_past_its_end_a_search_names_a_reason_and_stays_finite(kind, f):
    strategy = advance(kind(np.ones(4), population=8), f, 1500)
    assert np.isfinite(strategy.mean).all()
    assert strategy.stop() or (kind is es.PGPE and f(strategy.mean) < f(np.ones(4)))


@each(BOUNDED)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 1, "upper": 0}, "no room"),
        ({"lower": [0, 0, 0]}, "one for each of the 2"),
        ({"upper": math.nan}, "not NaN"),
        ({"lower": [-1, 2]}, "outside the bounds: coordinate 1"),
        ({"sigma": [1, 0]}, "above 0"),
        ({"population": 1}, "population must be"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(es.InputError, match=message):
        kind([0.0, 0.0], **options)


@pytest.mark.parametrize("method", METHODS)
def test_the_command_trains_and_resumes(tmp_path, method):
    flags = ["train", "digits", "--model=linear", f"--method={method}", "--population=8", "--lr-schedule=constant"]
    assert main([*flags, "--steps=4", f"--out={tmp_path}/whole"]) == 0
    assert main([*flags, "--steps=2", f"--out={tmp_path}/halves"]) == 0
    assert main(["train", "--resume", "--steps=4", f"--out={tmp_path}/halves"]) == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "halves")}) == 1


def test_any_number_of_workers_gives_the_same_bits_from_returns_alone(openmpi):
    (alone,) = printed(python(PROGRAMS / "strategies.py"))
    for workers in (2, 3):
        result = openmpi.python(workers, PROGRAMS / "strategies.py")
        ranks = printed(result)
        assert [rank["results"] for rank in ranks] == [alone["results"]] * workers
        assert sum(rank["calls"] for rank in ranks) == alone["calls"]
        assert all(rank["calls"] > 0 and rank["bytes"] <= 8 * 12 for rank in ranks)
        assert "drifted" not in result.stderr


def test_cma_replicas_on_unlike_hardware_do_not_part(openmpi):
    first, second = printed(openmpi.python(2, PROGRAMS / "strategies.py", "unlike", cold=True))
    assert first == second
    assert first["fun"] < 1e-8


@each(ALL)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
def test_a_copy_goes_on_alike(kind, duplicate):
    strategy = advance(kind(np.ones(5)), sphere, 3)
    asked, twin = strategy.ask(), duplicate(strategy)
    with pytest.raises(es.InputError, match="another strategy"):
        twin.tell(asked, [0.0] * len(asked))
    assert state_bytes(advance(twin, sphere, 3)) == state_bytes(advance(strategy, sphere, 3))


@each([*ALL, es.ActivityES, functools.partial(es.OpenES, optimizer=torch.optim.Adam)])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
def test_a_copy_has_a_module_of_its_own_with_its_ties(kind, duplicate):
    def train(strategy):
        trainer = es.Trainer(strategy, lambda model, x: (model(x) - x).square().mean(1))
        trainer.step(classification()[0])
        return strategy.space.module

    model = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6))
    model[1].weight = nn.Parameter(model[0].weight.t())
    strategy = kind(model)
    train(strategy)
    twin = duplicate(strategy)
    if isinstance(strategy, es.CompactGA):  # At its usual rate, one step seldom flips a bit.
        twin.lr = strategy.lr = 0.5
    assert not same(train(twin), model)
    assert same(twin.space.module, train(strategy))
