import copy
import math

import numpy as np
import pytest
import torch
from scipy.stats import rankdata
from torch import nn

import es
from tests.support import classification, cross_entropy, mlp, same

TEXTBOOK = {
    "ranks": lambda f: (rankdata(f) - 1) / (len(f) - 1) - 0.5,
    "zscore": lambda f: (f - f.mean()) / f.std(),
    "raw": lambda f: f,
}


@pytest.mark.parametrize("shaping", TEXTBOOK)
@pytest.mark.parametrize("noise", [{}, {"rank": 2}, {"noise": "dense"}])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_update_is_the_textbook_one(shaping, noise, optimizer):
    model = nn.Linear(300, 250).double()  # more than one of Adam's blocks
    twin = copy.deepcopy(model)
    reference = {"adam": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](
        twin.parameters(), 0.01, weight_decay=0.1
    )
    strategy = es.OpenES(
        model, population=20, sigma=0.1, lr=0.01, weight_decay=0.1, shaping=shaping, optimizer=optimizer, **noise
    )
    rng = np.random.default_rng(0)
    for _ in range(3):
        population, losses = strategy.ask(), rng.normal(size=20).round(1)  # with ties
        members = list(population)
        for name, parameter in twin.named_parameters():
            directions = torch.stack([member[name] - model.state_dict()[name] for member in members]) / 0.1
            parameter.grad = torch.tensordot(torch.from_numpy(TEXTBOOK[shaping](losses)), directions, 1) / (20 * 0.1)
        reference.step()
        strategy.tell(population, losses)
    # Where the true sum is exactly 0, Adam magnifies the rounding of the weights to integers.
    errors = torch.cat([(a - b).abs().flatten() for a, b in zip(model.parameters(), twin.parameters(), strict=True)])
    assert errors.quantile(0.9) < 1e-6
    assert optimizer == "adam" or errors.max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_with_lr_0_leaves_every_bit(dtype):
    model = nn.Linear(3, 1).to(dtype)
    nn.init.constant_(model.weight, 5)
    for loss in (lambda m, x: m(x), lambda m, x: m(x).sum().item()):
        es.Trainer(es.OpenES(model, lr=0, sigma=0.3), loss).step(torch.randn(4, 3, dtype=dtype))
        assert (model.weight == 5).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", ["adam", "sgd", torch.optim.RMSprop])
def test_half_precision_loses_no_small_update(dtype, optimizer):
    half, full = nn.Linear(4, 2).to(dtype), nn.Linear(4, 2)
    for parameter in [*half.parameters(), *full.parameters()]:
        nn.init.ones_(parameter)
    strategies = [es.OpenES(model, population=8, lr=1e-4, sigma=0.125, optimizer=optimizer) for model in (half, full)]
    for _ in range(150):
        losses = [member["weight"].sum() for member in strategies[1].ask()]
        for strategy in strategies:
            strategy.tell(strategy.ask(), losses)
    assert half.weight.mean() < 0.999
    assert torch.equal(half.weight, full.weight.to(dtype))


def test_weights_that_the_user_loads_replace_the_float32_master():
    model = nn.Linear(3, 1).bfloat16()
    strategy = es.OpenES(model, population=4, lr=0)
    nn.init.constant_(model.weight, 2)
    strategy.tell(strategy.ask(), [1, 2, 3, 4])
    assert (model.weight == 2).all()


@pytest.mark.parametrize("shaping", TEXTBOOK)
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("failure", [math.nan, math.inf, -math.inf])
def test_a_failed_member_ranks_worst_and_is_counted(shaping, maximize, failure):
    strategy = es.OpenES([0.2, 0.0], population=16, sigma=0.1, shaping=shaping, maximize=maximize)
    report = es.Trainer(strategy, lambda x, _: failure if x[0] > 0.2 else 3.0).step()
    assert (report.nonfinite, report.loss) == (8, 3.0)
    assert strategy.mean[0] < 0.2
    assert strategy.best.value == 3.0


@pytest.mark.parametrize("shaping", TEXTBOOK)
def test_a_constant_loss_moves_nothing(shaping):
    model = mlp()
    before = copy.deepcopy(model)
    es.Trainer(es.OpenES(model, shaping=shaping), lambda m, b: 0.1).step()
    assert same(model, before)


@pytest.mark.parametrize("shaping", ["ranks", "zscore"])
def test_huge_losses_do_not_overflow(shaping):
    strategy = es.OpenES([0.0, 0.0], population=4, shaping=shaping)
    strategy.tell(strategy.ask(), [1.7e308, -1.7e308, math.nan, 0.0])
    assert np.isfinite(strategy.mean).all()
    assert strategy.mean.any()


def test_a_factory_keeps_its_own_rate_until_lr_is_set():
    model = mlp()
    strategy = es.OpenES(model, population=8, optimizer=lambda params: torch.optim.Adam(params, lr=0.25))
    trainer = es.Trainer(strategy, cross_entropy)
    before = strategy.mean
    trainer.step(classification())
    assert (strategy.mean - before).abs().max() == pytest.approx(0.25, rel=1e-4)
    strategy.lr, before = 0.0, strategy.mean
    trainer.step(classification())
    assert torch.equal(strategy.mean, before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_population_keeps_its_sigma_and_its_members_after_tell():
    strategy = es.OpenES(mlp(), population=4, sigma=0.5)
    population = strategy.ask()
    member = population.state_dict(1)
    strategy.sigma = 0.01
    strategy.tell(population, [1, 2, 3, 4])
    assert same(population.state_dict(1), member)


def test_members_of_a_large_model_must_be_read_before_tell(monkeypatch):
    monkeypatch.setattr("es.core.mirrored._KEPT_ELEMENTS", 10)
    strategy = es.OpenES(mlp(), population=2)
    strategy.tell(population := strategy.ask(), [1, 2])
    with pytest.raises(es.InputError, match="before tell"):
        population.state_dict(0)


def test_members_of_a_large_model_outlast_a_tell_that_fails(monkeypatch):
    monkeypatch.setattr("es.core.mirrored._KEPT_ELEMENTS", 10)
    strategy = es.OpenES(mlp(), population=2, shaping="raw")
    member = (population := strategy.ask()).state_dict(0)
    with pytest.raises(es.TrainingError, match="overflow"):
        strategy.tell(population, [1e30, 3e30])
    assert same(population.state_dict(0), member)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"population": 7}, "even.*6 or 8"),
        ({"population": 2**30}, "population must be"),
        ({"sigma": 0}, "sigma must be"),
        ({"lr": math.nan}, "lr must be"),
        ({"noise": "low-rank"}, "did you mean 'lowrank'"),
        ({"noise": "dense", "rank": 2}, "no meaning"),
        ({"optimizer": "lion"}, "choose from adam, sgd"),
        ({"optimizer": lambda params: None}, "not a torch optimizer"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "not an instance"),
        ({"seed": -1}, "seed must be"),
        ({"maximize": "no"}, "maximize must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(es.InputError, match=message):
        es.OpenES(mlp(), **options)


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (nn.ReLU(), "nothing to search"),
        (nn.LazyLinear(3), "lazy"),
        (nn.Linear(2, 2, dtype=torch.complex64), "freeze it"),
        ([], "one or more"),
        ([[1.0]], "vector"),
        ([math.nan], "NaN"),
        ("model", "module or a vector"),
    ],
)
def test_what_cannot_be_searched_is_refused(subject, message):
    with pytest.raises(es.InputError, match=message):
        es.OpenES(subject)


@pytest.mark.parametrize("noise", ["lowrank", "dense"])
def test_leave_one_out_steps_by_each_members_lead_over_the_others(noise):
    model = torch.nn.Linear(3, 2, bias=False).double()
    options = {"shaping": "raw", "optimizer": "sgd", "lr": 1, "sigma": 0.1}
    strategy = es.OpenES(model, population=5, baseline="leave-one-out", noise=noise, **options)
    start, population, losses = model.weight.detach().clone(), strategy.ask(), torch.tensor([3.0, 1, 4, 1, 5])
    directions = [(member["weight"] - start) / 0.1 for member in population]
    leads = losses - (losses.sum() - losses) / 4
    strategy.tell(population, losses)
    expected = start - sum(lead * direction for lead, direction in zip(leads, directions, strict=True)) / 0.5
    torch.testing.assert_close(model.weight.detach(), expected, rtol=1e-5, atol=1e-5)


def test_decay_can_pull_toward_the_start_and_that_is_saved():
    def make():
        return es.OpenES([5.0, -5.0], population=2, optimizer="sgd", lr=0.1, weight_decay=5, decay_to="start")

    first, second = make(), make()
    first.tell(first.ask(), [0, 1])
    away = first.mean - [5, -5]
    second.load_state_dict(first.state_dict())
    second.tell(second.ask(), [1, 1])
    assert abs(away).min() > 0
    assert second.mean - [5, -5] == pytest.approx(away / 2)


@pytest.mark.parametrize(("noise", "optimizer"), [("lowrank", "sgd"), ("dense", "adam")])
def test_an_update_in_blocks_of_rows_has_the_same_bits(monkeypatch, noise, optimizer):
    def trained():
        torch.manual_seed(0)
        strategy = es.OpenES(torch.nn.Linear(3, 45), population=4, noise=noise, optimizer=optimizer)
        strategy.tell(strategy.ask(), [1, 2, 4, 3])
        return strategy.mean

    whole = trained()
    monkeypatch.setitem(es.strategies.optimizers._GRADIENT_BLOCK, "cpu", 20)
    monkeypatch.setitem(es.core.space.parameters._GROUP_ELEMENTS, "cpu", 20)
    assert torch.equal(trained(), whole)


def test_centring_gives_a_quiet_example_the_weight_of_a_loud_one():
    def losses(scale, centre):
        strategy = es.OpenES([0.0, 0.0, 0.0], population=16)
        trainer = es.Trainer(strategy, lambda x, batch: x * batch + 7, centre=centre)
        return trainer.evaluate(strategy.ask(), np.array([1, scale, 0]))

    even, centred, plain = losses(1, False), losses(1000, True), losses(1000, False)
    assert torch.corrcoef(torch.stack([even, centred]))[0, 1] == pytest.approx(1)
    assert torch.corrcoef(torch.stack([even, plain]))[0, 1] < 0.95
    assert centred.mean() == pytest.approx(plain.mean())
