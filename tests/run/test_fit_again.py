"""`es.fit` with the folder of an earlier call goes on with that run, or is refused."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import es
from tests.support import classification, cross_entropy, mlp, same

DATA, HELD = classification(0, 40), classification(1, 40)
QUICK = {"steps": 3, "population": 8, "sigma": 0.01, "lr": 0.05, "progress": "none", "validation": HELD}


def seeded(seed=0, activation=None):
    torch.manual_seed(seed)
    model = mlp()
    model[1] = activation or model[1]
    return model


def smoothed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.01)


@pytest.mark.parametrize(
    ("model", "loss", "options", "message"),
    [
        (seeded, smoothed, {}, "another loss"),
        (seeded, smoothed, {"steps": 6}, "another loss"),
        (seeded, lambda *both: 2 * cross_entropy(*both), {"threads": 2}, "another loss"),
        (seeded, cross_entropy, {"maximize": True}, "maximize has changed"),
        (lambda: seeded(0, nn.ReLU()), cross_entropy, {"steps": 6}, "the model or maximize has changed"),
        (lambda: nn.Sequential(nn.Linear(6, 3)), cross_entropy, {"steps": 6}, "another model"),
        (lambda: seeded(1), cross_entropy, {}, "other weights than this model's"),
        (seeded, cross_entropy, {"validation": DATA}, "data have changed"),
        (seeded, cross_entropy, {"validation": None}, "data have changed"),
    ],
)
def test_another_problem_is_refused_and_its_model_left_alone(tmp_path, model, loss, options, message):
    es.fit(seeded(), cross_entropy, DATA, out=tmp_path, **QUICK)
    given = model()
    before = copy.deepcopy(given)
    with pytest.raises(es.InputError, match=message):
        es.fit(given, loss, DATA, out=tmp_path, **QUICK | options)
    assert same(given, before)


def test_a_term_that_is_zero_at_the_start_is_seen(tmp_path):
    def fit(weight):
        model = nn.Linear(6, 3, bias=False)
        nn.init.zeros_(model.weight)
        es.fit(model, lambda f, b: cross_entropy(f, b) + weight * f.weight.abs().sum(), DATA, out=tmp_path, **QUICK)

    fit(0.0)
    with pytest.raises(es.InputError, match="another loss"):
        fit(0.001)


def test_the_same_run_is_known_from_its_start_its_result_or_a_new_draw(tmp_path):
    def normed(seed):
        return seeded(seed, nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2)))

    first, again = normed(0), normed(0)
    for model in (first, first, again):
        assert es.fit(model, cross_entropy, DATA, out=tmp_path, **QUICK)["steps"] == 3
    assert same(first, again)
    assert (
        es.fit(normed(1), lambda *both: cross_entropy(*both), DATA, out=tmp_path, **QUICK | {"steps": 5})["steps"] == 5
    )


def test_a_loss_with_noise_of_its_own_is_known_again(tmp_path):
    generator = np.random.default_rng(0)

    def fit(steps, offset):
        def noisy(model, batch):
            return cross_entropy(model, batch) + generator.normal(offset, 0.01)

        return es.fit(seeded(), noisy, DATA, out=tmp_path, **QUICK | {"steps": steps})["steps"]

    assert (fit(2, 0), fit(4, 0)) == (2, 4)
    with pytest.raises(es.InputError, match="another loss"):
        fit(6, 1)


def test_self_play_goes_on_from_a_script_that_draws_other_weights(tmp_path):
    def play(model, steps):
        opponent = es.unperturbed(model)

        def loss(member, batch):
            return cross_entropy(member, batch) - cross_entropy(opponent, batch) / 2

        return es.fit(model, loss, DATA, out=tmp_path, **QUICK | {"steps": steps})

    play(seeded(0), 3)
    assert play(seeded(1), 6)["steps"] == 6
