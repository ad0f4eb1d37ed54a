"""`Unrolled`, against plain loops over one member."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import es
from es.cli import main
from experiments.unrolls.problems import Numbers, influence
from tests.processes import PROGRAMS, printed


def start():
    return {"x": torch.ones(3), "age": torch.zeros((), dtype=torch.int64)}


def advance(model, state, batch):
    state["x"].mul_(0.9)  # in place
    x = state["x"] + 0.1 * model(state["x"]).tanh() + batch["push"]
    return x.square() + state["age"], {"age": state["age"] + 1, "x": x}


def unbatchable(model, state, batch):
    loss, state = advance(model, state, batch)
    return loss.mean().item(), state


def batch(step):
    return {"push": torch.full([3], 0.01 * step), "name": "text"}


def trainer_for(function=advance, population=8, **options):
    torch.manual_seed(0)
    strategy = es.OpenES(nn.Linear(3, 3), population=population, sigma=0.1, lr=0.05)
    return es.Trainer(strategy, es.Unrolled(start, function, horizon=12, truncation=3), **options)


@pytest.mark.parametrize(
    ("function", "options"),
    [(advance, {"chunk_size": 3}), (advance, {"compile": True, "diagnose": True}), (unbatchable, {})],
)
def test_members_keep_their_states_and_their_noise_for_staggered_unrolls(function, options, traced_only, caplog):
    trainer = trainer_for(function, **options)
    strategy, states, noises, restarts = trainer.strategy, [None] * 8, [None] * 8, []
    for step in range(7):
        population, expected = strategy.ask(), []
        losses = trainer.evaluate(population, batch(step))
        torch.testing.assert_close(trainer.evaluate(population, batch(step)), losses)  # It has moved nothing on.
        for member, weights in enumerate(population):
            model = copy.deepcopy(strategy.space.module).requires_grad_(False)
            noise = weights["weight"] - model.weight
            model.load_state_dict(weights)
            if step == 0 or (step + member // 2) % 4 == 0:
                restarts.append(step and not torch.allclose(noise, noises[member], atol=1e-6))
                states[member], noises[member] = start(), noise
            torch.testing.assert_close(noise, noises[member])
            expected.append(0)
            for _ in range(3):
                loss, states[member] = advance(model, states[member], batch(step))
                expected[-1] += loss.mean() / 3
        torch.testing.assert_close(losses, torch.stack(expected))
        strategy.tell(population, losses)
    assert sum(restarts) >= 10  # Of the 12 later unrolls, one pair may draw its nine signs again.
    assert ("slow path" in caplog.text, "uncompiled," in caplog.text) == (function is unbatchable, False)


def test_the_estimate_is_the_gradient_of_the_whole_unroll_where_most_windows_point_the_other_way():
    def late_harm(model, state, _):
        loss = torch.where(state[1] == 7, 5 * state[0], -model.values[0])
        return loss, state + torch.stack([model.values[0], torch.ones(())])

    model, unrolled = Numbers(0.0), es.Unrolled(lambda: torch.zeros(2), late_harm, horizon=8, truncation=1)
    (gradient,) = torch.autograd.grad(unrolled(model), model.values)
    strategy = es.OpenES(model, population=16, sigma=0.1, lr=0.0, optimizer=torch.optim.SGD)
    trainer = es.Trainer(strategy, unrolled)
    for _ in range(8):
        trainer.step()
    strategy.lr = 1.0
    trainer.step()
    assert gradient == (5 * 7 - 7) / 8
    assert -model.values.item() == pytest.approx(gradient.item(), rel=1e-3)


def test_a_step_that_is_compiled_wrongly_is_not_used(traced_only, monkeypatch, caplog):
    monkeypatch.setattr(
        "es.evaluation.compile.compiler.link", lambda *_: lambda: [torch.zeros(8, 1)]
    )  # It stands still.
    assert trainer_for(compile=True).step(batch(1)).loss == pytest.approx(trainer_for().step(batch(1)).loss)
    assert "its compiled step gives another state" in caplog.text


def test_a_loss_that_wraps_it_gets_whole_unrolls():
    model, unrolled = nn.Linear(3, 3), es.Unrolled(start, advance, horizon=12, truncation=3)
    evaluator = es.Evaluator(model, lambda model, batch: unrolled(model, batch) + 1)
    scores = evaluator(evaluator.vector().repeat(2, 1), batch(1))
    assert scores.tolist() == pytest.approx([unrolled(model, batch(1)).item() + 1] * 2)


def test_influence_is_balanced():
    model, *functions = influence()
    trainer = es.Trainer(es.OpenES(model, population=16, lr=0.05), es.Unrolled(*functions, horizon=200, truncation=10))
    for _ in range(100):
        trainer.step()
    assert model.values.item() == pytest.approx(-1 / 6, abs=0.1)


def test_a_resume_is_exact_and_a_run_replays(tmp_path, monkeypatch):
    whole, parts = trainer_for(), trainer_for()
    for step in range(5):
        whole.step(batch(step))
        if step == 1:
            whole.save(tmp_path / "saved")
    parts.load(tmp_path / "saved")
    for step in range(2, 5):
        parts.step(batch(step))
    assert torch.equal(whole.strategy.mean, parts.strategy.mean)

    def fit(out, steps):
        model, *functions = influence()
        unrolled = es.Unrolled(*functions, horizon=20, truncation=5)
        options = {"population": 8, "sigma": 0.1, "lr": 0.01, "lr_schedule": "constant", "checkpoint_seconds": 1e6}
        es.fit(model, unrolled, steps=steps, out=tmp_path / out, progress="none", **options)
        return model.values.item()

    expected = fit("whole", 7)
    fit("parts", 5)
    for name in sorted((tmp_path / "parts" / "checkpoints").glob("checkpoint-*"))[1:]:
        name.unlink()  # The journal's steps must move the states on.
    assert fit("parts", 7) == expected
    assert main(["replay", str(tmp_path / "whole"), "--out", str(tmp_path / "again")]) == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "again")}) == 1
    assert json.loads((tmp_path / "parts" / "summary.json").read_text())["steps"] == 7


def test_workers_give_one_workers_bits_and_send_states_only_to_save(openmpi, tmp_path):
    (found,) = printed(openmpi.python(3, PROGRAMS / "unrolling.py", tmp_path))
    alone, resumed = (trainer_for(population=12, chunk_size=3) for _ in range(2))
    resumed.load(tmp_path)
    for step in range(6):
        alone.step(batch(step))
        if step >= 3:
            resumed.step(batch(step))
    assert found["mean"] == found["loaded"] == alone.strategy.mean.tolist() == resumed.strategy.mean.tolist()
    assert max(found["bytes"]) <= 21 + 4 * 6
    assert "every worker must call save" in found["lone save"]


def test_all_unrolls_begin_again_with_a_notice_when_a_worker_is_lost(caplog):
    trainer = trainer_for()
    trainer._caller.workers = lambda: 2
    ages = [trainer.step(batch(0)).loss for _ in range(3)]
    assert "begin again" not in caplog.text
    trainer._caller.workers = lambda: 1
    assert trainer.step(batch(0)).loss == pytest.approx(ages[0], abs=0.2)
    assert ages[2] > ages[0] + 2
    assert "all unrolls begin again at step 4" in caplog.text


REFUSED = {
    "must divide the horizon": lambda: es.Unrolled(start, advance, horizon=10, truncation=3),
    "need es.OpenES": lambda: es.Trainer(
        es.SNES(nn.Linear(3, 3)), es.Unrolled(start, advance, horizon=4, truncation=2)
    ),
    "no audit": lambda: trainer_for(audit=0.1),
    r"must return \(loss, state\)": lambda: trainer_for(lambda model, state, _: model.bias).step(),
    "keep the form of the state": lambda: trainer_for(lambda model, state, _: (0, state | {"x": model.weight})).step(),
    "may hold only tensors": lambda: es.Unrolled(lambda: [np.ones(2)], advance, horizon=1, truncation=1)(
        nn.Linear(1, 1)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused(message):
    with pytest.raises(es.InputError, match=message):
        REFUSED[message]()
