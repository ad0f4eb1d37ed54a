"""The learned optimizer, and ES on an objective that trains with it."""

import copy
import json
import math
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import es
from backprop_baseline import LearnedOptimizer, Trainer
from backprop_baseline.cli import main
from backprop_baseline.learned import SHIPPED
from backprop_baseline.learned.controller import Controller
from experiments.learned import tasks
from experiments.learned import train as meta
from tests.support import classification, cross_entropy, mlp, same

RELEASED = Path(__file__).parent.parent / "stored" / "release_0_2_0" / "learned.safetensors"


def train(model, optimizer, steps, sign=1):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = sign * cross_entropy(model, classification(step, 32))
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
    return cross_entropy(model, classification(999, 500)).item()


def test_the_shipped_weights_do_better_than_adam_and_than_untrained_ones():
    untrained, adam, shipped = (copy.deepcopy(model) for model in [mlp()] * 3)
    plain = train(adam, torch.optim.Adam(adam.parameters()), range(60))
    first = train(untrained, LearnedOptimizer(untrained.parameters(), 60, weights=Controller()), range(60))
    assert train(shipped, LearnedOptimizer(shipped.parameters(), 60), range(60)) < min(plain / 2, first)
    assert SHIPPED.stat().st_size < 2**20


def test_the_releases_weights_train_as_they_did():
    model, x = torch.nn.Linear(3, 2), torch.arange(12.0).view(4, 3).sin()
    model.load_state_dict({"weight": torch.arange(6.0).view(2, 3) / 10, "bias": torch.tensor([0.1, -0.2])})
    optimizer = LearnedOptimizer(model.parameters(), 10, weights=RELEASED)
    for _ in range(10):
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        optimizer.step(loss=loss.item())
    then = [0.193057, -0.055122, 0.026062, 0.500818, 0.206826, 0.305873]
    assert model.weight.flatten().tolist() == pytest.approx(then, abs=1e-5)


def test_a_run_of_the_releases_network_goes_on_calmly_with_the_shipped_one():
    first = LearnedOptimizer((model := mlp()).parameters(), 60, weights=RELEASED)
    before = train(model, first, range(40))
    first.state[next(model.parameters())]["memory"][1] = 30  # An LSTM's cells may grow so far in a long run.
    second = LearnedOptimizer(model.parameters(), 60)
    second.load_state_dict(first.state_dict())
    assert train(model, second, range(40, 42)) < 1.1 * before
    assert train(model, second, range(42, 60)) < 1.1 * before


@pytest.mark.parametrize("name", ["convolution", "transformer"])
def test_meta_training_takes_the_optimizers_own_steps(name):
    torch.manual_seed(0)
    network, model = Controller(), tasks.FAMILIES[name].model()
    for parameter in (network.out, network.decays):
        torch.nn.init.normal_(parameter, std=0.05)
    x, y = (torch.randn(9, 256), torch.randint(10, [9])) if name == "convolution" else torch.randint(64, (2, 9, 16))
    rows, members = torch.randint(9, (7, 4)), torch.nn.utils.parameters_to_vector(network.parameters())[None].detach()
    expected = meta.Batched(model, False).trained(members, [p.detach().clone() for p in model.parameters()], x, y, rows)
    optimizer = LearnedOptimizer(model.parameters(), 7, weights=network)
    for picked in rows:
        optimizer.zero_grad()
        (loss := tasks.criterion(model(x[picked]), y[picked])).backward()
        optimizer.step(loss=loss.item())
    for (key, parameter), other in zip(model.named_parameters(), expected, strict=True):
        if key != "mixed.bias":  # The keys' part has no gradient, and Adam makes steps of its rounding.
            torch.testing.assert_close(parameter, other[0], rtol=0, atol=2e-4)


def test_meta_training_overwrites_nothing_unasked(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", "--out", str(SHIPPED), "--generations", "0"])
    with pytest.raises(SystemExit):
        meta.main()
    assert "give --overwrite" in capsys.readouterr().err


def test_odd_parameters_are_stepped_and_unused_ones_left_alone():
    model = torch.nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    twin, unused = (
        copy.deepcopy(model).to(memory_format=torch.contiguous_format),
        torch.nn.Parameter(torch.ones(20, 20)),
    )
    for each in (model, twin):
        scale = torch.nn.Parameter(torch.tensor(1.0))
        optimizer = LearnedOptimizer([*each.parameters(), scale, unused, torch.nn.Parameter(torch.ones(0))], 4)
        for _ in range(6):  # past its end
            optimizer.zero_grad()
            (loss := (scale * each(torch.arange(200.0).view(1, 8, 5, 5).sin()) - 1).square().mean()).backward()
            optimizer.step(loss=loss.item())
    torch.testing.assert_close(model.weight, twin.weight, rtol=0, atol=1e-4)
    assert (unused == 1).all()
    assert scale != 1


def test_its_state_dict_resumes_it_and_maximize_mirrors_it():
    whole, parts, mirrored = (copy.deepcopy(model) for model in [mlp()] * 3)
    train(whole, LearnedOptimizer(whole.parameters(), 8), range(8))
    first, second = (LearnedOptimizer(parts.parameters(), 8) for _ in range(2))
    train(parts, first, range(4))
    second.load_state_dict(first.state_dict())
    train(parts, second, range(4, 8))
    train(mirrored, LearnedOptimizer(mirrored.parameters(), 8, maximize=True), range(8), sign=-1)
    assert (same(whole, parts), same(whole, mirrored)) == (True, True)
    with pytest.raises(es.InputError, match="needs each step's loss"):
        first.step()


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def steps_taken(folder):
    return json.loads((folder / "summary.json").read_text())["steps"]


def test_the_command_takes_own_weights_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    network = Controller()
    torch.nn.init.constant_(network.out, 0.02)
    safetensors.torch.save_file(network.state_dict(), tmp_path / "mine.safetensors")
    flags = ["train", "digits", "--optimizer", "learned", "--steps", "6", "--checkpoint-seconds", "0", "--out"]
    mine = ["--optimizer-weights", str(tmp_path / "mine.safetensors")]
    assert main([*flags, str(tmp_path / "shipped")]) == 0
    assert main([*flags, str(tmp_path / "whole"), *mine]) == 0
    assert weights(tmp_path / "whole") != weights(tmp_path / "shipped")

    take_step = Trainer.step

    def stop_after_three(trainer, batch):
        report = take_step(trainer, batch)
        if trainer.steps == 3:
            signal.raise_signal(signal.SIGTERM)
        return report

    monkeypatch.setattr(Trainer, "step", stop_after_three)
    assert main([*flags, str(tmp_path / "cut"), *mine]) == 130
    assert 3 <= steps_taken(tmp_path / "cut") < 6
    assert main(["train", "--resume", "--out", str(tmp_path / "cut")]) == 0
    assert steps_taken(tmp_path / "cut") == 6
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parallel", "zero3"], "zero3 splits them: use ddp"),
        (["--seconds", "3"], "give it in steps"),
        (["--lr", "0.1"], "lr does not apply"),
        (["--lr-schedule", "cosine"], "has its own"),
        (["--optimizer-weights", "other.safetensors"], "does not hold weights of the learned"),
        (["--optimizer-weights", "nothing"], "is missing or damaged"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    safetensors.torch.save_file(mlp().state_dict(), "other.safetensors")
    assert main(["train", "digits", "--optimizer", "learned", *flags, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err


def test_es_meta_trains_it_with_a_task_for_each_pair_and_ranks_divergence_worst():
    def objective(network, _, member=None):
        member = member or es.member_numbers()[0]
        torch.manual_seed(member // 2)
        model = mlp()
        loss = train(model, LearnedOptimizer(model.parameters(), 4, weights=network), range(4))
        return math.nan if member == 0 else loss + 100 * (member // 2)

    network = Controller().requires_grad_(False)
    network.out.requires_grad_(True)
    before = objective(network, None, 2)
    trainer = es.Trainer(es.OpenES(network, population=8, sigma=0.03, lr=0.03, shaping="signs"), objective)
    assert [trainer.step().nonfinite for _ in range(4)] == [1] * 4
    assert objective(network, None, 2) < before
