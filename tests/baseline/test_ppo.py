"""PPO: its fast paths against the textbook's, what it learns, and its run folders."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import Categorical, Normal

import es
from backprop_baseline.cli import main
from backprop_baseline.command import make_learner
from backprop_baseline.ppo import accumulated, in_a_simulator
from backprop_baseline.settings import BASELINE
from es.cli import main as es_main
from es.core import checkpoint
from es.run.command_line import Request
from es.run.loop import Run
from tests.processes import PROGRAMS, printed
from tests.support import same

TASKS = PROGRAMS / "ppo_tasks.py"
SIMULATOR = f"{TASKS}:simulator"
QUICK = "--envs=4 --rollout-steps=128 --minibatch=64 --epochs=4 --lr=0.01 --progress=none"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learner_of(task, **given):
    return make_learner(Run(Request(BASELINE, BASELINE.resolve({"task": task} | given))))


def train(words):
    assert main(["train", "--out=run", *words.split()]) == 0
    return json.loads(Path("run/summary.json").read_text())


def recorded(player, log):
    actions = yield
    while True:
        log.append(player.send(actions))
        actions = yield log[-1]


def distribution(networks, outputs):
    if networks.log_std is None:
        return Categorical(logits=outputs)
    return torch.distributions.Independent(Normal(outputs, networks.log_std.exp()), 1)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9])
def test_sums_in_a_few_passes_are_those_of_a_loop(length):
    terms, decays = torch.randn(length, 3), torch.rand(length, 3).round() * 0.9
    expected = [torch.zeros(3)]
    for term, decay in zip(terms, decays, strict=True):
        expected.append(term + decay * expected[-1])
    torch.testing.assert_close(accumulated(terms, decays), torch.stack(expected[1:]))


@pytest.mark.parametrize(
    ("task", "given"),
    [
        (SIMULATOR, {"envs": 3}),
        ("gym:CartPole-v1", {"envs": 3, "max_steps": 14, "rewards": "normalised"}),
        ("gym:CartPole-v1", {"envs": 1, "max_steps": 18, "rewards": "signs", "survival_bonus": 3.0}),
    ],
)
@torch.no_grad()
def test_advantages_and_returns_are_those_of_a_loop_over_each_episode(task, given):
    learner = learner_of(task, rollout_steps=120, gamma=0.9, gae_lambda=0.7, **given)
    networks, rows, log = learner._networks, given["envs"], []
    learner._player = recorded(learner._player, log)
    next(learner._player)
    first, second = learner._rollout(), learner._rollout()
    following, rewards, terminated, ended, last = (torch.stack(column) for column in zip(*log, strict=True))
    assert terminated.any()
    assert (ended & ~terminated).any()
    assert (following[ended] != last[ended]).all()
    assert (rewards == -2).all() == ("survival_bonus" in given)

    discounted, returns, lengths = [], [], []
    for row in range(rows):
        total = faded = age = 0
        for reward, has_ended in zip(rewards[:, row].tolist(), ended[:, row], strict=True):
            total, faded, age = total + reward, 0.9 * faded + reward, age + 1
            discounted.append(faded)
            if has_ended:
                returns.append(total)
                lengths.append(age)
                total = faded = age = 0
    assert (first[1] + second[1])[:2].tolist() == pytest.approx([len(returns), sum(returns)], rel=1e-5)
    assert max(lengths) == given.get("max_steps", 6)

    def value(observation):
        return networks(networks.inputs(observation[None]))[1].item()

    paid = rewards.sign() if rows == 1 else rewards / torch.tensor(discounted).std(correction=0)
    advantages, targets = (column.view(-1, rows) for column in second[0][3:])
    for row in range(rows):
        advantage = 0
        for time in range(-1, -1 - len(advantages), -1):
            here, ahead = value(following[time - 1, row]), 0 if terminated[time, row] else value(last[time, row])
            advantage = paid[time, row].item() + 0.9 * ahead - here + (0 if ended[time, row] else 0.63 * advantage)
            found = advantages[time, row].item(), targets[time, row].item()
            assert found == pytest.approx((advantage, advantage + here), abs=1e-4)


@pytest.mark.parametrize("envs", [1, 8])
@pytest.mark.parametrize("task", ["gym:Acrobot-v1", f"gym:{TASKS}:box"])
@torch.no_grad()
def test_actions_are_drawn_from_the_distribution_that_is_trained(task, envs):
    learner = learner_of(task, envs=envs, rollout_steps=16, orthogonal=False)
    networks = learner._networks
    learner._rollout()  # so that the norm has statistics
    outputs = learner._actor()(learner._observations)
    torch.testing.assert_close(outputs, networks.policy(learner._observations.float()), rtol=1e-4, atol=1e-5)
    if networks.log_std is None:
        logits = torch.tensor([0.0, 1.0, -1.0])
        shares = (logits + networks.noise(20_000)).argmax(1).bincount() / 20_000
        torch.testing.assert_close(shares, logits.softmax(0), rtol=0, atol=0.015)
    else:  # The unit is half of the distance between the bounds.
        assert networks.noise(20_000).std(0).tolist() == pytest.approx([100, 100], rel=0.03)


@pytest.mark.parametrize(("task", "entropy"), [("CartPole-v1", 0.1), ("Pendulum-v1", 0.1), ("Pendulum-v1", 0.0)])
def test_an_update_is_that_of_the_clipped_loss_under_torchs_adam(task, entropy):
    given = {"rollout_steps": 40, "minibatch": 16, "epochs": 3, "value_coef": 0.01, "clip": 0.8, "weight_decay": 0.1}
    learner = learner_of(f"gym:{task}", entropy_coef=entropy, **given)
    samples, twin = learner._rollout()[0], copy.deepcopy(learner._networks)
    inputs, actions, _, advantages, returns = samples
    actions = actions.argmax(1) if twin.log_std is None else actions
    old = distribution(twin, twin(inputs)[0]).log_prob(actions).detach()
    optimizer, clipped = torch.optim.AdamW(twin.parameters(), 0.01, eps=1e-5, weight_decay=0.1), 0
    torch.manual_seed(1)
    for rows in (rows for _ in range(3) for rows in torch.randperm(40).split(16)):
        outputs, values = twin(inputs[rows])
        policy, gains = distribution(twin, outputs), advantages[rows] - advantages[rows].mean()
        ratios, gains = (policy.log_prob(actions[rows]) - old[rows]).exp(), gains / gains.std(correction=0)
        loss = -torch.min(ratios * gains, ratios.clamp(0.95, 1.05) * gains).mean() - entropy * policy.entropy().mean()
        clipped += int((ratios * gains > ratios.clamp(0.95, 1.05) * gains).sum())
        optimizer.zero_grad()
        (loss + 0.01 * (values - returns[rows]).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.8)
        optimizer.step()
    torch.manual_seed(1)
    learner._update(samples, 0.01, 0.05)
    assert clipped > 5
    torch.testing.assert_close(learner._networks.state_dict(), twin.state_dict(), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "words",
    [
        "discrete",
        "discrete --model=linear:bias=true --lr=0.1",
        f"discrete --model={TASKS}:own_policy",
        "box --model=mlp:activation=relu --lr=0.03",
        "mixed",
        "pictures --model=cnn:width=4",
        "pictures_and_box --model=cnn:width=4",
    ],
)
def test_it_learns_in_any_space_and_with_any_policy(words):
    assert train(f"{QUICK} --steps=10 --eval-episodes=8 gym:{TASKS}:{words}")["test"]["return"] > 3.5  # of 4


@pytest.mark.parametrize(("task", "length"), [("gym:CartPole-v1", 32), (SIMULATOR, 64)])
def test_each_environment_plays_as_long_however_many_there_are(task, length):
    assert learner_of(task, envs=3).step(None, 1.0)["env_steps"] == 3 * length


def test_it_learns_in_a_simulator():
    summary = train(f"{SIMULATOR} --env-steps=10000 --rollout-steps=1024 --lr=0.05 --progress=none")
    assert (summary["env_steps"], summary["stop_reason"]) == (10 * 1024, "env_steps")
    assert summary["test"]["return"] > 10.5  # of 12, where standing still gets 6


def test_the_commands_of_es_read_a_run_that_has_reached_its_target(capsys):
    summary = train("gym:CartPole-v1 --target=300 --eval-episodes=4 --confirm-episodes=4 --progress=none")
    assert (summary["stop_reason"], summary["env_steps"]) == ("target", 256 * summary["steps"])
    capsys.readouterr()
    assert es_main(["eval", "run"]) == 0
    assert json.loads(capsys.readouterr().out) == summary["test"]
    assert es_main(["compare", "run", "run", "--points=3"]) == 0
    assert json.loads(capsys.readouterr().out)["barrier"] == {"return": 0}
    assert es_main(["report", "run", "--out=report.html"]) == 0
    assert "PPO" in Path("report.html").read_text()
    assert [es.load_policy("run")([0, 0, lean, lean]) for lean in (-0.15, 0.15)] == [0, 1]


@pytest.mark.parametrize("task", [SIMULATOR, f"gym:{TASKS}:box"])
def test_a_resume_keeps_all_but_the_episodes_under_way(task):
    train(f"{task} {QUICK} --steps=2 --lr-schedule=constant")
    summary = train("--resume --steps=4")
    assert (summary["steps"], summary["env_steps"]) == (4, 512)
    learner = make_learner(Run(Request(BASELINE, BASELINE.read_stored(Path("run")))))
    for _ in range(2):
        learner._begin_episodes()
        learner.step(None, 1.0)
        learner.step(None, 1.0)
    saved = checkpoint.decode(checkpoint.read(Path("run/checkpoints"), print))
    assert same(saved["networks"], learner.state(None)["networks"])
    assert same(load_file("run/model.safetensors"), learner.model().state_dict())


def test_rewards_that_are_not_finite_end_the_run_with_its_weights_intact(capsys):
    assert main(f"train gym:{TASKS}:spoilt {QUICK} --eval-episodes=1 --out=run".split()) == 1
    assert "step 1 is not finite" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in load_file("run/model.safetensors").values())


def test_two_workers_average_their_gradients_and_keep_one_state(openmpi):
    first, second = printed(openmpi.python(2, PROGRAMS / "ppo_worker.py"))
    assert (first["state"], first["is_mean"], first["seen"]) == (second["state"], True, 128)
    assert (first["row"]["env_steps"], first["row"]["loss"]) == (64, second["row"]["loss"])
    assert 6 * first["size"] < first["row"]["bytes_sent"] < 7 * first["size"]  # a gradient, and half of the weights


def test_a_sweep_races_both_trainers(capsys):
    Path("plan.toml").write_text('task = "gym:CartPole-v1"\nenv_steps = 500\n[[es]]\n[[baseline]]\nepochs = [1, 2]')
    assert es_main(["sweep", "plan.toml", "--out=sweep", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("backprop_baseline train gym:CartPole-v1") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *(
            (f"gym:CartPole-v1 {flag}", f"{flag} does not apply to PPO")
            for flag in ("--parallel zero3", "--optimizer sgd", "--recompute on", "--precision bfloat16")
        ),
        ("gym:CartPole-v1 --cost-limit 0", "--cost-limit 0.0 does not apply to PPO"),
        ("gym:CartPole-v1 --episodes 2", "use --minibatch or --rollout-steps"),
        ("gym:CartPole-v1 --gamma 1.5", "--gamma must be from 0 to 1"),
        ("gym:CartPole-v1 --log-std -1", "does not apply to Discrete actions"),
        ("gym:CartPole-v1 --model recurrent", "no recurrent policy"),
        (f"gym:{TASKS}:pictures --model cnn --observation-norm on", "--observation-norm off"),
        (f"{SIMULATOR} --batch-size 8", "use --minibatch"),
        (f"{SIMULATOR} --microbatches 2", "does not apply to PPO"),
        ("digits --epochs 2", "--epochs is for PPO"),
    ],
)
def test_what_cannot_apply_is_refused(words, message, capsys):
    assert main(["train", *words.split(), "--out=run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_simulator_restarts_each_part_of_its_state_whatever_the_order_of_the_keys():
    def reset(count):
        return {"place": torch.zeros(count, 1), "goal": torch.ones(count, 1)}, torch.zeros(count, 1)

    def step(state, action):
        return {"goal": state["goal"], "place": state["place"] + 2}, state["place"], state["goal"], action > 0

    player = in_a_simulator(es.Rollout(reset, step, horizon=9), 2, torch.device("cpu"))
    next(player)
    player.send(torch.tensor([[1.0], [-1.0]]))
    places, goals, *_ = player.send(-torch.ones(2, 1))
    assert (places.flatten().tolist(), goals.tolist()) == ([0, 2], [1, 1])
