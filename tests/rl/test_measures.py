"""A user's own measures of an episode, against plain loops."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import es
from tests.rl.test_simulators import STARTS, WALL, mlp


def reset(count):
    return STARTS[:count].clone(), STARTS[:count].clone()


def step(place, action):
    place = place + 0.1 * action.clamp_(-1, 1)  # A measure must still see the policy's own action.
    return place, place, place[:, 0], place.abs().amax(1) > WALL


MEASURES = {
    "energy": lambda so_far, _, action: so_far + action.square().sum(1),
    "end": lambda _, place, __: place[:, 1],
}


@torch.no_grad()
def played(policy, start, horizon):
    place, total, energy = start[None], 0.0, 0.0
    for _ in range(horizon):
        energy += (action := policy(place)).square().sum().item()
        place, _, reward, done = step(place, action)
        total += reward.item()
        if done:
            break
    return total, energy, place[0, 1].item()


@pytest.mark.parametrize("compile", [False, True])
def test_a_rollouts_measures_stop_with_each_episode(compile, traced_only, caplog):
    policy, rollout = mlp(4), es.Rollout(reset, step, horizon=40, episodes=2, measures=MEASURES)
    evaluator = es.Evaluator(policy, rollout, compile=compile, chunk_size=70)
    vectors = 0.6 * torch.randn(70, evaluator.size, generator=torch.Generator().manual_seed(0))
    scores = evaluator(vectors)
    assert list(scores) == ["return", "energy", "end"]
    assert "uncompiled:" not in caplog.text
    for place in (0, 35, 69):
        evaluator.load(vectors[place])
        expected = np.mean([played(policy, start, 40) for start in STARTS[:2]], 0)
        np.testing.assert_allclose([values[place] for values in scores.values()], expected, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose([values.mean() for values in rollout.measure(policy, 2).values()], expected, rtol=1e-3)


@pytest.mark.parametrize("is_built_in", [True, False])
def test_an_environments_measures_reach_scores_and_reports(is_built_in):
    measures = {"length": lambda so_far, *_: so_far + 1, "angle": lambda _, observation, *__: abs(observation[2])}
    episodes = es.Episodes("CartPole-v1", episodes=2, max_steps=60, measures=measures)
    policy = episodes.policy() if is_built_in else nn.Linear(4, 2)
    evaluator = es.Evaluator(policy, episodes)
    scores = evaluator(np.random.default_rng(0).normal(size=(12, evaluator.size)))
    np.testing.assert_array_equal(scores["length"], scores["return"])
    assert (scores["angle"][scores["return"] < 12] > gym.make("CartPole-v1").unwrapped.theta_threshold_radians).all()
    assert scores["return"].min() < 12
    assert evaluator.env_steps == 2 * scores["length"].sum()
    report = es.Trainer(es.ARS(policy, population=4, maximize=True), episodes).step()
    assert report.measures["length"] == pytest.approx(report.loss)


def test_wrong_measures_are_refused():
    with pytest.raises(es.InputError, match="'return' is taken"):
        es.Rollout(reset, step, horizon=3, measures={"return": max})
    with pytest.raises(es.InputError, match=r"'place' must give a tensor \[rows\]"):
        es.Rollout(reset, step, horizon=3, measures={"place": lambda _, place, __: place}).measure(mlp(), 2)
    episodes = es.Episodes("CartPole-v1", measures={"all": lambda _, observation, *__: observation})
    with pytest.raises(es.InputError, match="'all' must give one number"):
        episodes.measure(episodes.policy(), 1)
