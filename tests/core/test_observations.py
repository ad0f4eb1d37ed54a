import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import es
from es.core.observations import Tally


def policy():
    return nn.Sequential(es.ObservationNorm(3), nn.Linear(3, 3, bias=False))


def two_steps(model, start):
    """The second observation depends on the member."""
    return model(start + model(start)).square()


@pytest.mark.parametrize("loss", [two_steps, lambda m, x: two_steps(m, x).numpy()], ids=["batched", "alone"])
def test_the_statistics_are_those_of_all_that_the_members_saw(loss):
    model, seen = policy(), []
    strategy = es.ARS(model, population=6, sigma=0.5)
    trainer = es.Trainer(strategy, loss, chunk_size=4)
    for _ in range(3):
        start = torch.randn(5, 3) * torch.tensor([1, 10, 100]) + 50
        normalised = model[0](start)
        seen += [x for member in strategy.ask() for x in (start, start + normalised @ member["1.weight"].T)]
        trainer.step(start)
    seen = torch.cat(seen).double()
    assert model[0].count == len(seen)
    torch.testing.assert_close(
        (model[0].mean, model[0].variance), (seen.mean(0), seen.var(0, correction=0)), rtol=1e-5, atol=0
    )


def test_ars_v2_beats_v1_on_badly_scaled_observations_and_its_export_scores_the_same():
    x = torch.randn(64, 3)
    batch = x * torch.tensor([1e-2, 1, 1e2]) + 3, x

    def error(model, batch):
        return (model(batch[0]) - batch[1]).square()

    scores = []
    for model in (policy()[1:], policy()):
        trainer = es.Trainer(es.ARS(model, lr=0.05), error, chunk_size=32)
        scores.append([trainer.step(batch).loss for _ in range(80)][-1])
    assert scores[1] < scores[0] / 5
    reloaded = policy()
    reloaded.load_state_dict(load(save(model.state_dict())))
    assert torch.equal(error(reloaded, batch), error(model, batch))


def test_eval_mode_and_failed_rows_are_not_counted():
    model, x = policy(), torch.tensor([[1.0, 2, 3], [torch.nan, 0, 0]])
    trainer = es.Trainer(es.ARS(model, population=2), lambda m, x: m(x)[0])
    trainer.step(x)
    model.eval()
    trainer.step(x + 1)
    assert (model[0].count, model[0].mean.tolist()) == (2, [1, 2, 3])
    assert not model(x[:1] + 5).any()  # no coordinate has varied yet


def count(norm, chunks, workers=1):
    """One generation, whose chunks are dealt to so many workers. Returns what the journal would hold."""
    tallies = [Tally([norm]) for _ in range(workers)]
    for number, chunk in enumerate(chunks):
        with tallies[number % workers].counting():
            for rows in chunk.split(10):
                norm.observe(rows)
    pooled = tallies[0].pool(sum(tally.to_digits() for tally in tallies))
    tallies[0].absorb(pooled)
    return pooled


@pytest.mark.parametrize(
    ("offset", "spread"), [(5e9, 1e8), (0, 1e30), (1e6, 1e-3), (-1e12, 1), (0, 1e-9), (3e-9, 1e-10), (0, 1e-6)]
)
def test_any_scale_is_normalised_to_the_same_bits_on_any_number_of_workers(offset, spread):
    x = torch.randn(3, 5, 40, 2, dtype=torch.float64)
    x[..., 0] = offset + spread * x[..., 0]
    norms = {workers: es.ObservationNorm(2) for workers in (1, 2, 7)}
    for generation, chunks in enumerate(x):
        assert len({count(norm, chunks, workers) for workers, norm in norms.items()}) == 1
        normalised = norms[1](x[: generation + 1].reshape(-1, 2))
        np.testing.assert_allclose(normalised.mean(0), 0, atol=1e-3)
        np.testing.assert_allclose(normalised.std(0, correction=0), 1, rtol=1e-3)


@pytest.mark.parametrize(("first", "later"), [(1, 1e10), (0, 1e-9), (1e-20, 1e-20)])
def test_a_scale_that_appears_late_or_is_tiny_throughout(first, later):
    x = torch.randn(2, 3, 20, 1, dtype=torch.float64)
    x[0] *= first
    x[1] *= later
    norm = es.ObservationNorm(1)
    for chunks in x:
        count(norm, chunks)
    assert norm(x).std(correction=0) == pytest.approx(1, rel=1e-3)


def test_constants_of_any_size_and_a_simulators_rounding_stay_silent():
    x = torch.tensor([0.001, 1000.1, 5e9 + 0.1, 1e-9, 0], dtype=torch.float64).repeat(3, 37, 1)
    x[..., 4] = 1e-17 * torch.randn(3, 37)
    norm = es.ObservationNorm(5)
    for _ in range(2):
        count(norm, x)
        assert not norm.gain().any()
        np.testing.assert_allclose(norm.mean, x[0, 0], rtol=1e-12, atol=1e-13)


def test_ordinary_observations_need_only_the_short_sums():
    x = torch.randn(3, 4, 20, 4, dtype=torch.float64) * torch.tensor([1, 100, 0.01, 0]) + 0.3
    norm, short = es.ObservationNorm(4), es.ObservationNorm(4)
    journal = [count(norm, chunks) for chunks in x]
    for pooled in journal:
        Tally([short]).absorb(pooled[: 16 * 9])
    assert save(norm.state_dict()) == save(short.state_dict())
    assert [len(pooled) for pooled in journal[1:]] == [16 * 9] * 2


def test_a_journal_with_no_corrections_replays_as_it_was_written():
    clipped = [4, 4 * 2**24, 4 * 2**48]  # four observations of 5e9
    norm = es.ObservationNorm(1)
    Tally([norm]).absorb(b"".join((number << 48).to_bytes(16, "little") for number in clipped))
    assert (norm.count, norm.mean, norm.variance) == (4, 2**24, 0)


def test_huge_observations_under_a_trainer():
    model, x = policy(), 5e9 + 1e8 * torch.randn(200, 3)
    es.Trainer(es.ARS(model, population=4), lambda m, x: m(x).tanh()).step(x)
    np.testing.assert_allclose(model[0](x).mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(model[0](x).std(0, correction=0), 1, rtol=1e-4)
