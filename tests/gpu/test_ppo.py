"""PPO on a GPU."""

import json
from pathlib import Path

import pytest

from backprop_baseline.cli import main
from tests.gpu.traffic import traffic_of
from tests.processes import PROGRAMS

pytest.importorskip("gymnasium")

from tests.baseline.test_ppo import QUICK, SIMULATOR, learner_of


def test_the_host_waits_for_no_time_step_of_a_simulator_and_for_no_minibatch(device, rows):
    counts = []
    for length in (2, 6):
        learner = learner_of(SIMULATOR, device="cuda", envs=4, rollout_steps=4 * length, minibatch=8, epochs=1)
        learner.step(None, 1.0)
        counts.append(traffic_of(learner.step, None, 1.0))
    (counts[1] - counts[0]).check(waits=0, uploads=4 * 2)  # Each time step sends up a start's state and observation.


@pytest.mark.parametrize("words", ["box --envs=1", "pictures --model=cnn:width=4"])
def test_it_trains_in_environments_and_resumes(words, device, rows):
    train = f"train {QUICK} --device=cuda --eval-episodes=1 --out=run gym:{PROGRAMS}/ppo_tasks.py:{words}"
    for more in ("--steps=1", "--steps=2 --resume"):
        assert main(f"{train} --rollout-steps=8 --epochs=1 {more}".split()) == 0
    assert json.loads(Path("run/summary.json").read_text())["env_steps"] == 16


@pytest.mark.gpu
def test_it_learns_in_a_simulator(rows):
    words = f"train {SIMULATOR} --device=cuda --env-steps=10000 --rollout-steps=1024 --lr=0.05 --out=run"
    assert main(words.split()) == 0
    assert json.loads(Path("run/summary.json").read_text())["test"]["return"] > 10.5
