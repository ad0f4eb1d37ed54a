"""Each algorithm's update against a peer's, or against its paper written out plainly, on the same samples."""

import math

import cma
import cmaes
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import es
from es.core import checkpoint
from es.search.restarts import Restarts
from es.strategies.cmaes import Recombination


def ellipsoid(x):
    return (10 ** np.linspace(0, 4, len(x))) @ np.cumsum(x) ** 2


def generation(strategy, f=ellipsoid):
    """Members, losses and standard normal draws, all taken before the update."""
    population = strategy.ask()
    x = np.array(list(population))
    losses, z = (
        np.array([f(member) for member in x]),
        torch.cat([population.normals(block) for block in population.blocks()]).numpy(),
    )
    strategy.tell(population, losses)
    return x, losses, z


@pytest.mark.parametrize("kind", [es.CMAES, es.LMMAES, es.PGPE, es.CompactGA])
def test_members_made_in_blocks_are_the_same(monkeypatch, kind):
    def search():
        strategy = kind(np.linspace(-1, 1, 5), population=14)
        for _ in range(3):
            population = strategy.ask()
            strategy.tell(population, [ellipsoid(x) for x in population])
        return strategy.ask().members(0, range(3, 13))

    whole = search()
    monkeypatch.setattr("es.core.population._BLOCK_ELEMENTS", 20)
    monkeypatch.setattr("es.core.population._KEPT_BYTES", {"cpu": 20})
    monkeypatch.setattr("es.core.population._PRODUCT_ROWS", 2)
    monkeypatch.setattr("es.core.noise.splitmix._AHEAD_NUMBERS", 0)
    torch.testing.assert_close(search(), whole)


@pytest.mark.parametrize(("n", "size"), [(2, 6), (10, 10), (40, 16), (5, 64)])
def test_cma_constants_are_pycmas(n, size):
    peer = cma.CMAEvolutionStrategy(np.zeros(n), 1.0, {"popsize": size, "verbose": -9})
    ours = Recombination(n, size)
    positive, negative, mu_eff = ours.weights(np.arange(size))
    np.testing.assert_allclose(
        [mu_eff, ours.c_1, ours.c_mu, ours.c_c], [peer.sp.weights.mueff, peer.sp.c1, peer.sp.cmu, peer.sp.cc]
    )
    np.testing.assert_allclose(positive + negative, peer.sp.weights, atol=1e-12)


@pytest.mark.parametrize(("n", "size"), [(2, 6), (8, 11), (5, 40)])
def test_cma_follows_the_cmaes_package_on_the_same_samples(n, size):
    ours, peer = es.CMAES(np.ones(n), sigma=0.01, population=size), cmaes.CMA(np.ones(n), 0.01, population_size=size)
    rates = ours._rates  # The peer has the 2016 text's constants; the test above checks ours.
    peer._c_sigma, peer._d_sigma, peer._c1, peer._cmu = rates.c_sigma, rates.d_sigma, rates.c_1, rates.c_mu
    peer._weights = sum(rates.weights(np.arange(size))[:2])
    peer._g = -1  # its h_sigma counts from 2
    for _ in range(40):
        x, losses, _ = generation(ours)
        peer.tell(list(zip(x, losses, strict=True)))
        np.testing.assert_allclose(ours.mean, peer.mean, rtol=1e-5)
        np.testing.assert_allclose(ours._covariance, peer._C, rtol=1e-4, atol=1e-6)
        assert ours.sigma == pytest.approx(peer._sigma, rel=1e-5)


@pytest.mark.parametrize("condition", [1, 1e12])
def test_cma_in_many_dimensions_draws_with_a_root_of_its_covariance_and_watches_its_condition(condition):
    strategy = es.CMAES(np.ones(40))
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0]
    strategy._covariance = torch.from_numpy((rotation * np.geomspace(1 / condition, 1, 40)) @ rotation.T)
    strategy._decompose()
    for _ in range(16 * strategy._lag):
        mean, sigma, root = strategy.mean, strategy.sigma, strategy._root.numpy()
        x, _, z = generation(strategy)
        np.testing.assert_allclose(x, mean + sigma * z @ root, atol=1e-12)
    root, covariance = strategy._root.numpy(), strategy._covariance.numpy()
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-12)
    assert strategy._condition == pytest.approx(np.linalg.cond(covariance), rel=0.01)
    assert np.tril(root, -1).any() == (condition > 1), "only the symmetric root is safe near a singular matrix"


def test_cma_solves_a_rotated_cigar_as_soon_with_the_cholesky_factor(monkeypatch):
    rotation, scales = np.linalg.qr(np.random.default_rng(0).normal(size=(25, 25)))[0], np.r_[1, [1e6] * 24]

    def evaluations():
        return es.minimize(lambda x: (x @ rotation) ** 2 @ scales, np.ones(25), target=1e-10, max_evaluations=3e4).nfev

    triangular = evaluations()
    monkeypatch.setattr(es.CMAES, "_renew_root", lambda strategy, _: strategy._decompose())
    assert triangular == pytest.approx(evaluations(), rel=0.1)
    assert triangular < 15_000


def test_sepcma_follows_the_cmaes_package_on_the_same_samples():
    ours, peer = es.SepCMAES(np.ones(8), sigma=0.01), cmaes.SepCMA(np.ones(8), 0.01)
    rates = ours._rates
    peer._c_sigma, peer._d_sigma, peer._c1, peer._cmu, peer._cc = (
        rates.c_sigma,
        rates.d_sigma,
        rates.c_1,
        rates.c_mu,
        rates.c_c,
    )
    positive, _, peer._mu_eff = rates.weights(np.arange(peer.population_size))
    peer._weights, peer._g = positive[: peer._mu], -1
    for _ in range(40):
        x, losses, _ = generation(ours)
        peer.tell(list(zip(x, losses, strict=True)))
        np.testing.assert_allclose(ours.mean, peer.mean, rtol=1e-6)
        np.testing.assert_allclose(ours.sigma * ours._scale, peer._sigma * np.sqrt(peer._C), rtol=1e-6)


def test_lmmaes_follows_its_paper():
    n = 100
    ours, size = es.LMMAES(np.ones(n), sigma=0.5), 4 + int(3 * math.log(n))
    weights = math.log((size + 1) / 2) - np.log(np.arange(1, size // 2 + 1))
    weights /= weights.sum()
    mu, c_s = 1 / (weights @ weights), 2 * size / n
    mean, sigma, path, memory = np.ones(n), 0.5, np.zeros(n), np.zeros((size, n))
    for t in range(25):
        x, losses, z = generation(ours)
        d = z.copy()
        for j in range(min(t, size)):
            d += (np.outer(d @ memory[j], memory[j]) - d) / (1.5**j * n)
        np.testing.assert_allclose(x, mean + sigma * d, rtol=1e-7, atol=1e-10)
        top = np.argsort(losses)[: len(weights)]
        mean = mean + sigma * weights @ d[top]
        path = (1 - c_s) * path + math.sqrt(mu * c_s * (2 - c_s)) * weights @ z[top]
        for j in range(size):
            c_c = size / (4**j * n)
            memory[j] = (1 - c_c) * memory[j] + math.sqrt(mu * c_c * (2 - c_c)) * weights @ z[top]
        sigma *= math.exp(c_s / 2 * (path @ path / n - 1))


@pytest.mark.parametrize(("n", "size"), [(3, None), (12, None), (25, None), (10, 200)])
def test_lmmaes_works_where_its_published_rates_pass_1(n, size):
    options = {"population": size} if size else {}
    assert (
        es.minimize(
            lambda x: x @ x, np.ones(n), method="lmma", target=1e-8, max_evaluations=10**5, restarts=None, **options
        ).fun
        <= 1e-8
    )


def test_snes_follows_its_paper():
    ours = es.SNES(np.ones(4), sigma=[0.1, 0.2, 0.3, 0.4], population=8)
    mean, sigma = np.ones(4), np.array([0.1, 0.2, 0.3, 0.4])
    utilities = np.maximum(0, math.log(5) - np.log(np.arange(1, 9)))
    utilities = utilities / utilities.sum() - 1 / 8
    for _ in range(10):
        x, losses, z = generation(ours)
        np.testing.assert_allclose(x, mean + sigma * z)
        z = z[np.argsort(losses)]
        mean, sigma = mean + sigma * (utilities @ z), sigma * np.exp((3 + math.log(4)) / 20 * (utilities @ (z**2 - 1)))


def test_pgpe_with_fixed_sigma_follows_evotorchs_clipup():
    from evotorch.optimizers import ClipUp

    ours = es.PGPE(np.ones(5), sigma=0.1, lr=0.01, sigma_lr=0, population=10)
    peer, mean = ClipUp(solution_length=5, dtype=torch.float64, stepsize=0.01, momentum=0.9, max_speed=0.02), np.ones(5)
    for _ in range(10):
        x, losses, _ = generation(ours)
        mean = mean + peer.ascent(torch.from_numpy(-stats.rankdata(losses) @ (x - mean))).numpy()
        np.testing.assert_allclose(ours.mean, mean)


@pytest.mark.parametrize("top", [2, 5])
def test_ars_follows_its_paper(top):
    ours = es.ARS(np.ones(3), sigma=0.1, lr=0.05, population=10, top=top, maximize=True)
    _, rewards, directions = generation(ours)
    kept = np.argsort(-rewards.reshape(5, 2).max(1))[:top]
    used = rewards.reshape(5, 2)[kept]
    np.testing.assert_allclose(ours.mean, 1 + 0.05 / (top * used.std()) * (used[:, 0] - used[:, 1]) @ directions[kept])


def test_cma_learns_a_rotated_ill_conditioned_problem_and_sigmas_for_each_coordinate_help():
    assert es.minimize(ellipsoid, np.ones(10), target=1e-8, restarts=None).message == "target"
    units = np.array([1e-6, 1.0, 1e6])
    scaled, plain = (
        es.minimize(lambda x: ((x / units) ** 2).sum(), units, sigma=sigma, target=1e-8).nfev for sigma in (units, 1.0)
    )
    assert scaled < plain / 2


def test_full_cma_refuses_a_large_model_and_names_what_fits():
    with pytest.raises(es.InputError, match=r"100,000 parameters needs matrices of 80.0 GB.*LMMAES or SepCMAES"):
        es.CMAES(nn.Linear(1000, 100, bias=False))


def test_restart_schedules():
    ipop = Restarts("ipop", 6, seed=0)
    assert [ipop.next(1000 * run)[:2] for run in (1, 2, 3)] == [(12, 1), (24, 1), (48, 1)]
    bipop, spent, used = Restarts("bipop", 6, seed=0), 100, {True: 0, False: 0}
    for _ in range(40):
        population, shrink, _ = bipop.next(spent)
        assert 0.01 <= shrink <= 1
        used[shrink < 1] += 100 * population
        spent += 100 * population
    assert 0.3 < used[True] / used[False] < 1.5


@pytest.mark.parametrize("outlier", [1e12, 1e20, 1e38, -1e38])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_training_goes_on_after_one_huge_raw_loss(outlier, optimizer):
    strategy = es.OpenES(torch.ones(4), population=16, shaping="raw", lr=0.05, optimizer=optimizer)
    for generation in range(100):
        population = strategy.ask()
        losses = [float(x.square().sum()) for x in population]
        losses[3] = outlier if generation == 2 else losses[3]
        strategy.tell(population, losses)
    assert strategy.mean.abs().max() < 0.1


def test_raw_losses_that_would_overflow_the_update_are_refused():
    strategy = es.OpenES(torch.ones(4), population=4, shaping="raw")
    population = strategy.ask()
    with pytest.raises(es.TrainingError, match="overflow"):
        strategy.tell(population, [1e30, 3e30, 2e30, 1e30])
    assert strategy.mean.tolist() == [1.0] * 4
    strategy.tell(population, [1, 3, 2, 1])


@pytest.mark.parametrize("failing", [0, 2])
def test_an_optimizer_that_raises_changes_nothing(failing):
    class Flaky(torch.optim.Adam):
        fails = False

        def step(self):
            super().step()
            if Flaky.fails:
                raise ZeroDivisionError

    steady, flaky = (es.OpenES(torch.ones(4), population=4, optimizer=Flaky, weight_decay=0.5) for _ in range(2))
    for generation in range(4):
        losses = np.array([1.0, 3, 2, 1]) - generation
        population = flaky.ask()
        if generation == failing:
            Flaky.fails, before = True, checkpoint.encode(flaky.state_dict())
            with pytest.raises(ZeroDivisionError):
                flaky.tell(population, losses)
            Flaky.fails = False
            assert checkpoint.encode(flaky.state_dict()) == before
        flaky.tell(population, losses)
        steady.tell(steady.ask(), losses)
    assert checkpoint.encode(flaky.state_dict()) == checkpoint.encode(steady.state_dict())


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_bfloat16_without_masters_is_right_on_average_and_resumes(optimizer):
    def begun(dtype, **options):
        model = torch.nn.Linear(600, 600, bias=False).to(dtype)  # Its rows are stepped in two blocks.
        torch.nn.init.constant_(model.weight, 1.5)
        return es.OpenES(model, population=4, sigma=1, lr=2e-4, weight_decay=1, optimizer=optimizer, **options)

    def moved(strategy, steps):
        for _ in range(steps):
            strategy.tell(strategy.ask(), [0, 1, 3, 2])
        return strategy.space.tensors[0].detach().float() - 1.5

    exact = moved(begun(torch.float32), 4)
    assert exact.abs().max() < 2**-8, "to the nearest, every step would be lost"
    rounded = moved(begun(torch.bfloat16, masters=False), 4)
    for direction in (torch.ones_like(exact), exact - exact.mean()):  # the decay, and the steps
        assert (rounded * direction).sum().item() == pytest.approx((exact * direction).sum().item(), rel=0.15)

    first, second = (begun(torch.bfloat16, masters=False) for _ in range(2))
    moved(first, 2)
    assert not first.state_dict()["state"]["optimizer"]["masters"]
    second.load_state_dict(first.state_dict())
    assert torch.equal(moved(second, 2), rounded)
    with pytest.raises(es.InputError, match="float16"):
        begun(torch.float16, masters=False)
