"""`Rollout` against a plain loop over one member's one episode. Most compiled cases replay the record uncompiled."""

import copy
import json
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import es
from es.cli import main
from examples import torch_simulator as puck
from experiments.simulators import SIMULATORS
from tests.gpu.conftest import card, device  # noqa: F401
from tests.processes import python
from tests.support import need_run_folders

STARTS = torch.tensor([[0.1, -0.2], [-0.5, 0.3], [0.6, 0.1]])
WALL = 0.9


@dataclass
class Body:
    place: torch.Tensor
    rest: dict


def reset(count):
    place = STARTS[:count].clone()
    return Body(place, {"age": [torch.zeros(count, dtype=torch.int64)], "name": "ball"}), place


def step(body, action):
    """In place. An episode that has ended is left as NaN."""
    body.place.add_(action.clamp_(-1, 1), alpha=0.1)
    body.rest["age"][0] += 1
    reward = body.place[torch.arange(len(action)), 0] + 0.01 * body.rest["age"][0] + torch.ones(len(action))
    done = body.place.abs().amax(1) > WALL
    body.place[done] = math.nan
    return body, body.place, reward, done


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell, self.out = es.ObservationNorm(2), nn.LSTM(2, 3), nn.Linear(3, 2)

    def forward(self, observation, state=None):
        hidden, state = self.cell(self.norm(observation[None]), state)
        return self.out(hidden[0]), state


def mlp(*widths):
    sizes = [2, *widths]
    layers = [part for a, b in zip(sizes, widths, strict=False) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 2))


POLICIES = {"small": lambda: mlp(4), "large": lambda: mlp(40, 40), "recurrent": Remembering}


def one_by_one(policy, population, rollout):
    """Each member's mean return, and all the observations that were acted on."""
    policy, returns, seen = copy.deepcopy(policy).cpu(), [], []
    for member in population:
        policy.load_state_dict(member, strict=False)
        returns.append(0.0)
        for start in STARTS[: rollout.episodes]:
            (state, observation), memory = rollout.reset(1), []
            observation.copy_(start)
            for _ in range(rollout.horizon):
                seen.append(observation.clone())
                with torch.no_grad():
                    action = policy(observation, *memory)
                if isinstance(action, tuple):
                    action, *memory = action
                state, observation, reward, done = rollout.step(state, action)
                returns[-1] += float(reward) / rollout.episodes
                if done:
                    break
    return torch.tensor(returns), torch.cat(seen).double()


def trainer_for(policy, rollout, kind=es.OpenES, population=12, **options):
    return es.Trainer(kind(policy, population=population, sigma=0.3, maximize=True), rollout, **options)


def check(trainer, rollout, notice=None):
    """One generation gives the plain loop's returns and steps. Returns what that loop has seen."""
    population, before = trainer.strategy.ask(), trainer.engine.env_steps
    expected, seen = one_by_one(trainer.strategy.space.module, population, rollout)
    returns = trainer.evaluate(population)
    torch.testing.assert_close(returns, expected, rtol=2e-4, atol=2e-4)
    assert trainer.engine.env_steps - before == len(seen)
    notices = [text for text in trainer._notified if "so the traced graph runs" not in text]
    assert len(notices) == (notice is not None), notices
    assert notice is None or notice in notices[0]
    trainer.strategy.tell(population, returns)
    return seen


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("episodes", [1, 3])
@pytest.mark.parametrize("name", POLICIES)
def test_returns_steps_and_statistics_are_those_of_a_plain_loop(name, episodes, compile, traced_only):
    policy, rollout = POLICIES[name](), es.Rollout(reset, step, horizon=36, episodes=episodes)
    trainer = trainer_for(policy, rollout, population=6, chunk_size=5, compile=compile)
    seen = torch.cat([check(trainer, rollout) for _ in range(2)])
    assert len(seen) < 2 * 6 * episodes * 36
    if name == "recurrent":
        assert policy.norm.count == len(seen)
        torch.testing.assert_close(policy.norm.mean, seen.mean(0), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(policy.norm.variance, seen.var(0, correction=0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [es.ARS, es.PGPE, es.SNES, es.CMAES, es.SepCMAES, es.LMMAES])
def test_every_strategy(kind, traced_only):
    rollout = es.Rollout(reset, step, horizon=5)
    for policy in (mlp(4), mlp(32, 32)):
        check(trainer_for(policy, rollout, kind, compile=True), rollout)


class Delayed(nn.Linear):
    def forward(self, observation, last=None):
        return super().forward(observation if last is None else last), observation


def test_a_policy_may_keep_its_observation_and_keys_may_come_in_any_order():
    def keyed_reset(count):
        return {"a": (place := STARTS[:count].clone()), "b": torch.ones(count, 2)}, place

    def keyed_step(state, action):
        place = state["a"] + 0.1 * action * state["b"]
        return {"b": 0.9 * state["b"], "a": place}, place, place[:, 0], place[:, 0] > WALL

    rollout = es.Rollout(keyed_reset, keyed_step, horizon=6)
    check(trainer_for(Delayed(2, 2), rollout), rollout)


def test_the_simulator_gets_one_flat_batch_of_the_running_episodes():
    counts = []
    rollout = es.Rollout(reset, lambda *both: counts.append(len(both[1])) or step(*both), horizon=30, episodes=3)
    trainer = trainer_for(mlp(4), rollout, chunk_size=12)
    trainer.prepare()
    counts.clear()
    trainer.step()
    assert counts[0] == 36 > counts[-1]
    assert sum(counts) == trainer.engine.env_steps


def test_inductors_step_serves_fewer_and_fewer_members(monkeypatch):
    from es.rl import simulator_loop

    monkeypatch.setattr(simulator_loop, "_STEPS_BETWEEN_LOOKS", 3)
    monkeypatch.setitem(simulator_loop._FEWEST, "cpu", 2)
    policy, rollout = nn.Sequential(es.ObservationNorm(2), mlp(4)), es.Rollout(reset, step, horizon=40)
    trainer = trainer_for(policy, rollout, population=38, chunk_size=38, compile=True)
    assert sum(len(check(trainer, rollout)) for _ in range(2)) == policy[0].count
    assert not trainer._notified
    assert len({count for count, _ in trainer.engine._dispatcher._fast._step._programs}) > 2


def test_the_inline_tanh_errs_only_in_the_last_bits(monkeypatch):
    from es.evaluation.compile import rowwise

    monkeypatch.setattr(rowwise, "fma", lambda a, b, c: (a.double() * b + c).float())
    x = torch.arange(1, 0x7F800000, 2003, dtype=torch.int32).view(torch.float32)
    x = torch.cat([x, -x, torch.linspace(0.5, 10, 10**6)])
    exact = x.double().tanh()
    torch.testing.assert_close(rowwise.tanh(x).double(), exact, rtol=4e-7, atol=0)
    assert rowwise.tanh(x).abs().max() == 1
    special = torch.tensor([0, math.inf, -math.inf, math.nan])
    torch.testing.assert_close(rowwise.tanh(special), special.tanh(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("is_moved", [False, True])
def test_the_mean_plays_only_if_it_must_move_buffers(is_moved, traced_only):
    counts = []

    def counting(count):
        counts.append(count)
        return reset(count)

    policy = nn.Sequential(mlp(4), nn.BatchNorm1d(2, track_running_stats=is_moved))
    policy.register_buffer("constant", torch.ones(1))
    trainer = trainer_for(policy, es.Rollout(counting, step, horizon=3, episodes=3), chunk_size=12, compile=True)
    trainer.prepare()
    counts.clear()
    trainer.step()
    assert len(counts) == 1 + is_moved
    assert not is_moved or policy[1].num_batches_tracked == 3


DRAWS = {
    "randn": lambda x: torch.randn(len(x), 2),
    "rand": lambda x: torch.rand(x.shape),
    "randint": lambda x: torch.randint(100, (len(x), 2)),
    "like": torch.randn_like,
    "in place": lambda x: torch.empty_like(x).uniform_(-1, 1),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()) + x.frac(),
    "normal": lambda x: torch.distributions.Normal(x, 2.0, validate_args=False).sample(),
    "multinomial": lambda x: x.softmax(1).multinomial(1, replacement=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_members_share_their_starts_and_their_luck(name, traced_only):
    def noisy(place, action):
        place = place + DRAWS[name](place)
        return place, place, place[:, 0] + 0 * action[:, 0], torch.zeros(len(place))

    rollout, found = es.Rollout(lambda count: (torch.rand(count, 2),) * 2, noisy, horizon=4, episodes=3), []
    for options in ({"chunk_size": 1}, {"chunk_size": 5}, {"compile": True}):
        trainer = trainer_for(mlp(), rollout, **options)
        found.append(trainer.evaluate(trainer.strategy.ask()))
        assert not [text for text in trainer._notified if "C++" not in text]
    torch.testing.assert_close(torch.cat(found), found[0][0].expand(36))
    assert len(set(rollout.evaluate(mlp(), 5))) == 5


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda rows: torch.bernoulli(0.2 * rows), 0.2, 0.4),
        (lambda rows: torch.normal(3 * rows, std=0.5), 3, 0.5),
        (lambda rows: torch.normal(std=0.5 * rows, mean=3 * rows), 3, 0.5),
        (lambda rows: torch.multinomial(rows * torch.tensor([2, 0, 8]), 1), 1.6, 0.8),
    ],
)
def test_a_shared_draw_keeps_its_distribution(draw, mean, deviation):
    def drawing(ones, action):
        return ones, ones, draw(ones[:, :1]).float(), ones[:, 0]

    returns = es.Rollout(lambda count: (torch.ones(count, 2),) * 2, drawing, horizon=1).evaluate(mlp(), 20_000)
    assert (returns.mean(), returns.std()) == pytest.approx((mean, deviation), abs=0.03)


@pytest.mark.parametrize(("size", "compile"), [(4, False), (12, False), (53, True)])
def test_a_draw_that_is_as_long_as_the_rows_by_chance_keeps_its_own_numbers(size, compile, traced_only):
    def windy(ones, action):
        return ones, ones, ones[:, 0] * (torch.randn(size).std() > 0), 0 * ones[:, 0]

    rollout = es.Rollout(lambda count: (torch.ones(count, 2),) * 2, windy, horizon=3)
    trainer = trainer_for(mlp(), rollout, chunk_size=min(size, 12), compile=compile)
    assert trainer.evaluate(trainer.strategy.ask()).tolist() == [3] * 12


@pytest.mark.parametrize("width", [53, 55])
def test_only_the_sizes_that_follow_the_rows_grow_with_them(width, traced_only):
    def scanning(body, action):
        *rest, reward, done = step(body, action)
        beams = (reward[:, None] * torch.arange(width)).sin() + nn.functional.one_hot(action.argmax(1), width)
        padded = torch.cat([beams.mean(1), torch.zeros(3)]).view(len(reward) + 3)
        return *rest, padded[: len(reward)], done

    rollout = es.Rollout(reset, scanning, horizon=4)
    check(trainer_for(mlp(width), rollout, population=4, compile=True), rollout)


def walking_a_corridor(length):
    def walk(place, action):
        seen = nn.functional.one_hot(place, length).float()
        return place + 1, seen[:, :2], action[:, 0] + seen[:, -1], place < 0

    return es.Rollout(lambda count: (torch.zeros(count, dtype=torch.int64), torch.zeros(count, 2)), walk, horizon=40)


@pytest.mark.parametrize("compile", [False, True])
def test_an_index_past_its_classes_is_an_error_however_late(compile, traced_only):
    fitting, short = (trainer_for(mlp(), walking_a_corridor(length), compile=compile) for length in (40, 39))
    assert fitting.step().env_steps == 12 * 40
    assert not [text for text in fitting._notified if "so the traced graph runs" not in text]
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        short.step()


def test_a_compiled_step_follows_what_the_simulator_reads(monkeypatch, traced_only):
    world = SimpleNamespace(pay=1.0, wind=torch.tensor(0.0), read=torch.tensor(1.0), is_turned=False)

    def windy(body, action):
        *rest, reward, done = step(body, (-action if world.is_turned else action) + world.wind)
        return *rest, reward * world.pay * (float(world.read) if world.is_turned else 1), done

    rollout = es.Rollout(reset, windy, horizon=8)
    trainer = trainer_for(mlp(4), rollout, population=4, compile=True)
    for change in (
        lambda: None,
        lambda: setattr(world, "pay", 2.0),
        lambda: world.wind.add_(0.5),
        lambda: setattr(world.wind, "data", torch.tensor(-0.5)),
        lambda: monkeypatch.setitem(globals(), "WALL", 0.3),
        lambda: setattr(world, "is_turned", True),
        lambda: world.read.mul_(3),
        lambda: setattr(rollout, "step", step),
    ):
        change()
        check(trainer, rollout)


class Clocked:
    def __init__(self, zero):
        self.zero = zero

    def reset(self, count):
        self.time = self.zero()
        return reset(count)

    def step(self, body, action):
        self.time += 1
        *rest, reward, done = step(body, action)
        return *rest, reward * self.time, done


def branching(body, action):
    *rest, reward, done = step(body, action)
    return *rest, reward if done.any() else reward + 0, done


@pytest.mark.parametrize(
    ("simulator", "notice"),
    [
        (Clocked(int), "besides its state"),
        (Clocked(lambda: torch.zeros(())), "besides its state"),
        (SimpleNamespace(reset=reset, step=branching), "reads a number in Python"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_uncompiled(simulator, notice, traced_only):
    rollout = es.Rollout(simulator.reset, simulator.step, horizon=6)
    check(trainer_for(mlp(4), rollout, compile=True), rollout, notice)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"reset": lambda count: torch.zeros(count, 2)}, r"reset must return \(state, observation\)"),
        ({"reset": lambda count: (torch.zeros(2), torch.zeros(2))}, r"reset's state must be tensors of 1 rows"),
        ({"step": lambda *both: step(*both)[:3]}, r"step must return \(state, observation, reward, done\)"),
        ({"step": lambda *both: (*step(*both)[:2], 1.0, False)}, "step's reward must be tensors"),
        ({"step": lambda *both: (*step(*both)[:2], both[1], both[1])}, r"must be \[count\], not \[1, 2\]"),
        ({"step": lambda body, action: (body, action.double(), *step(body, action)[2:])}, "float64.* but reset's"),
        ({"step": None}, "must be functions"),
    ],
)
def test_a_wrong_simulator_is_named(wrong, message):
    with pytest.raises(es.InputError, match=message):
        trainer_for(mlp(), es.Rollout(**{"reset": reset, "step": step} | wrong, horizon=3)).step()


def test_an_evaluation_has_seeded_episodes_and_leaves_the_policy_alone():
    cartpole = SIMULATORS["CartPole-v1"]
    rollout, policy = es.Rollout(*cartpole[:2], horizon=50), nn.Sequential(es.ObservationNorm(4), nn.Linear(4, 2))
    first, again, other = (rollout.evaluate(policy, 30, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert policy.training
    assert policy[0].count == 0


@pytest.mark.parametrize("name", SIMULATORS)
def test_the_experiments_simulators_are_gymnasiums(name):
    env, simulator = pytest.importorskip("gymnasium").make(name).unwrapped, SIMULATORS[name]
    env.reset(seed=0)
    for _ in range(300):
        state, action = (
            torch.tensor(np.array(env.state), dtype=torch.float32)[None],
            2 * torch.randn(1, simulator.outputs),
        )
        _, observation, reward, done = simulator.step(state, action)
        expected = env.step(action[0].numpy() if simulator.outputs == 1 else int(action.argmax()))
        np.testing.assert_allclose([*observation[0], reward[0], done[0]], [*expected[0], *expected[1:3]], atol=1e-4)
        if done:
            env.reset()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_a_gpu_gives_the_cpus_returns(name, compile, device):  # noqa: F811
    policy, rollout = POLICIES[name]().to(device), es.Rollout(reset, step, horizon=36, episodes=2)
    trainer = trainer_for(policy, rollout, population=4, compile=compile)
    steps = sum(len(check(trainer, rollout)) for _ in range(2))
    assert name != "recurrent" or policy.norm.count == steps


@pytest.mark.gpu
def test_a_cuda_graph_serves_fewer_and_fewer_members_and_draws_anew(monkeypatch):
    from es.rl import simulator_loop

    def noisy(body, action):
        return step(body, action + 0.1 * torch.randn_like(action))

    monkeypatch.setattr(simulator_loop, "_STEPS_BETWEEN_LOOKS", 4)
    monkeypatch.setitem(simulator_loop._FEWEST, "cuda", 4)
    policy, rollout = mlp(4).cuda(), es.Rollout(reset, noisy, horizon=40)
    compiled, plain = (trainer_for(copy.deepcopy(policy), rollout, population=64, compile=on) for on in (True, False))
    for _ in range(2):
        expected = plain.evaluate(plain.strategy.ask())
        torch.testing.assert_close(compiled.evaluate(compiled.strategy.ask()), expected, rtol=1e-3, atol=1e-3)
        for trainer in (compiled, plain):
            trainer.strategy.tell(trainer.strategy.ask(), expected)
    fixed = compiled.engine._dispatcher._fast._step
    assert fixed._may_capture
    assert len({count for count, _ in fixed._programs}) > 1


def test_fit_needs_no_data():
    task = puck.task()
    before = task.loss.evaluate(task.model, 50).mean()
    es.fit(task.model, task.loss, steps=5, population=64, sigma=0.1, lr=0.1, progress="none")
    assert task.loss.evaluate(task.model, 50).mean() > before + 10


def test_any_number_of_workers_and_a_resume_give_the_same_bits(tmp_path, capsys):
    need_run_folders()
    flags = ["train", f"{puck.__file__}:task", "--population", "12", "--chunk-size", "4", "--sigma", "0.1"]
    flags += ["--lr", "0.05", "--lr-schedule", "constant", "--out"]
    assert main([*flags, str(tmp_path / "one"), "--steps", "4"]) == 0
    assert main([*flags, str(tmp_path / "many"), "--steps", "2"]) == 0
    result = python("-m", "es", *flags, tmp_path / "many", "--steps", 4, "--workers", 2, "--resume")
    assert result.returncode == 0, result.stderr
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("one", "many")}) == 1
    summary = json.loads((tmp_path / "many" / "summary.json").read_text())
    assert 0 < summary["env_steps"] <= 4 * 12 * 4 * 50
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "many")]) == 0
    assert json.loads(capsys.readouterr().out)["return"] in (
        summary["test"]["return"],
        summary["best"]["test"]["return"],
    )
