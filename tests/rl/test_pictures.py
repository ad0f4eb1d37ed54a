"""The convolutional policy, virtual batch norm, and Atari."""

import json
import pickle
from functools import partial

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import es
from es.cli import main
from es.rl.environments import make_game
from tests.processes import python
from tests.rl.test_gym import train


class Screen(gym.Env):
    """Shows random pictures for a few steps, and pays the action."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 2 + seed % 4
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), action[0], self.left == 0, False, {}


def plain_output(weights, picture):
    """The reference batch is run beside the picture, and gives each layer's statistics."""
    x = torch.cat([torch.tensor(picture)[None], weights["reference.pictures"]]) / 255
    for level, stride in enumerate([4, 2, None]):
        weight = weights[f"layers.{level}.weight"]
        x = F.conv2d(x, weight, stride=stride) if stride else F.linear(x.flatten(1), weight)
        variance, mean = torch.var_mean(x[1:].transpose(0, 1).flatten(1), 1, correction=0)
        x = F.batch_norm(x, mean, variance, bias=weights[f"layers.{level}.bias"], eps=1e-3).relu()
    return F.linear(x[0], weights["out.weight"], weights["out.bias"]).clamp(-1, 1).numpy()


@pytest.mark.parametrize("shape", [(2, 28, 21), (3, 20, 40)])
def test_each_member_is_normalised_by_its_own_pass_over_the_reference(shape, caplog):
    seeds = []

    class Noted(Screen):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    episodes = es.Episodes(partial(Noted, shape), episode_seeds="pairs", episodes=2)
    policy = episodes.policy("cnn:width=3")
    strategy = es.OpenES(policy, population=6, sigma=0.05, maximize=True)
    trainer = es.Trainer(strategy, episodes, chunk_size=4)
    trainer.step()
    seeds.clear()
    returns, expected = trainer.evaluate(population := strategy.ask()), []
    for member, own in zip(population, np.reshape(seeds, (6, 2)).tolist(), strict=True):
        expected.append(0)
        for seed in own:
            picture, has_ended = (env := Screen(shape)).reset(seed=seed)[0], False
            while not has_ended:
                action = plain_output(policy.state_dict() | member, picture)
                picture, reward, has_ended, *_ = env.step(action)
                expected[-1] += reward / 2
    np.testing.assert_allclose(returns, expected, atol=1e-4)
    assert not caplog.text


def test_without_the_norm_the_policy_has_no_state():
    policy = es.Episodes(partial(Screen, (1, 20, 20))).policy("cnn", normalise=False)
    assert (policy(torch.zeros(5, 1, 20, 20, dtype=torch.uint8)).shape, list(policy.buffers())) == ((5, 1), [])


def test_a_game_depends_on_its_seed_alone_and_one_row_can_restart():
    batch = es.Episodes(vector=partial(make_game, "ALE/Assault-v5")).environments.batch()

    def play():
        steps = [batch.step(np.eye(7)[[step % 5] * 3]) for step in range(150)]
        return steps[-1][0], sum(rewards for _, rewards, *_ in steps)

    starts = batch.reset([1, 2, 1])
    pictures, scores = play()
    assert ((pictures[0] == pictures[2]).all(), (pictures[0] == pictures[1]).all()) == (True, False)
    assert scores[0] % 21 == 0 < scores[0]  # as the game pays them, with no clipping
    np.testing.assert_array_equal(batch.restart(np.array([1]), [1]), starts[:1])
    later = play()[0]
    assert ((later[1] == pictures[0]).all(), (later[0] == pictures[0]).all()) == (True, False)


def test_a_program_that_leaves_its_games_open_ends_quietly():
    program = """
import ctypes, es, gymnasium
episodes = es.Episodes(vector=lambda count: gymnasium.make_vec("ale_py:ALE/Pong-v5", count), max_steps=2)
episodes(episodes.policy())
ctypes.pythonapi.Py_IncRef(ctypes.py_object(episodes))  # as if some library still held it
"""
    result = python("-c", program)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_game_is_trained_resumed_and_loaded(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setattr("es.rl.rollouts._REFERENCE_STEPS", 32)
    monkeypatch.setattr("es.rl.environments._ATARI_FRAMES", 40)
    flags = ["gym:ALE/Pong-v5", "--population", 2, "--max-steps", 5, "--eval-episodes", 1]
    train(run := tmp_path / "run", *flags, "--steps", 1)
    summary = train(run, "--resume", "--steps", 2)
    assert summary["env_steps"] == 20
    start, last = (load_file(run / f"{name}.safetensors")["reference.pictures"] for name in ("start", "model"))
    assert (torch.equal(start, last), last.shape, last.dtype) == (True, (4, 4, 84, 84), torch.uint8)
    capsys.readouterr()
    assert main(["eval", str(run), "--record", str(tmp_path / "a.gif")]) == 0
    assert json.loads(capsys.readouterr().out) == summary["test"]
    assert imageio.imread(tmp_path / "a.gif", index=0).shape == (84, 84, 3)
    assert "slow path" not in caplog.text
    assert pickle.loads(pickle.dumps(es.load_policy(run)))(last[0].numpy()) in range(6)
