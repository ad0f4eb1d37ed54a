import numpy as np
import pytest
import torch
from torch import nn

import es
from tests.support import classification, cross_entropy


def test_members_are_quantised_and_start_around_the_weights():
    start = np.linspace(-0.9, 0.9, 40)
    members = np.array(list(es.CompactGA(start, bits=2, limit=3.0, population=20_000).ask()))
    np.testing.assert_allclose(np.unique(members), [-3, -1, 1, 3])
    np.testing.assert_allclose(members.mean(0), start, atol=0.06)


def test_each_win_nudges_the_bits_in_which_the_pair_differs():
    strategy = es.CompactGA(np.zeros(30), population=6, lr=0.1)
    bits = (np.array(list(population := strategy.ask())) > 0).astype(float)
    strategy.tell(population, [1, 2, 5, 3, 4, 4])
    np.testing.assert_allclose(strategy.ask().probabilities[:, 0], 0.5 + 0.1 * (bits[0] - bits[1] + bits[3] - bits[2]))


def test_it_finds_a_bit_string_and_stops():
    secret = np.sign(np.random.default_rng(0).normal(size=60))
    result = es.minimize(lambda x: (x != secret).sum(), np.zeros(60), method="cga", restarts=None)
    assert (result.fun, result.message) == (0, "converged")


@pytest.mark.parametrize("finish", [lambda values: values, lambda values: values.numpy()], ids=["batched", "alone"])
def test_racing_stops_clear_pairs_early_and_scores_close_ones_on_everything(finish):
    model, noise = nn.Linear(1, 1), torch.randn(256, 1)
    batch = {"x": noise - noise.mean(), "name": "kept whole"}
    strategy = es.CompactGA(model, population=40, limit=1.0, confidence=0.9999)
    population = strategy.ask()
    losses = es.Trainer(strategy, lambda m, b: finish(m(b["x"] * 1e-3) + b["x"]), chunk_size=7).evaluate(
        population, batch
    )
    biases = torch.cat([member["bias"] for member in population])
    clear = (biases[0::2] != biases[1::2]).repeat_interleave(2)
    assert 0 < clear.sum() < 40
    torch.testing.assert_close(losses, biases + clear * batch["x"][:16].mean(), atol=2e-3, rtol=0)


def test_racing_says_what_it_needs():
    strategy = es.CompactGA(nn.Linear(6, 3), confidence=0.9)
    with pytest.raises(es.InputError, match="one value an example"):
        es.Trainer(strategy, cross_entropy).step(classification(rows=64))
    with pytest.raises(es.InputError, match="a row for each example"):
        es.Trainer(strategy, lambda m, _: m.bias).step()
    with pytest.raises(es.InputError, match=r"between 0\.5 and 1"):
        es.CompactGA([0.0], confidence=95)
