"""The learned optimizer, and ES on an objective that trains with it."""

import copy
import json
import math
import signal

import pytest
import safetensors.torch
import torch

import es
from backprop_baseline import LearnedOptimizer, Trainer
from backprop_baseline.cli import main
from backprop_baseline.learned import SHIPPED, Network
from tests.support import classification, cross_entropy, mlp, same


def train(model, optimizer, steps, sign=1):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = sign * cross_entropy(model, classification(step, 32))
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
    return cross_entropy(model, classification(999, 500)).item()


def test_untrained_it_is_adam_and_the_shipped_weights_do_better():
    untrained, adam, shipped = (copy.deepcopy(model) for model in [mlp()] * 3)
    train(untrained, LearnedOptimizer(untrained.parameters(), 60, weights=Network()), range(60))
    plain = train(adam, torch.optim.Adam(adam.parameters()), range(60))
    torch.testing.assert_close(untrained.state_dict(), adam.state_dict())
    assert train(shipped, LearnedOptimizer(shipped.parameters(), 60), range(60)) < plain / 2
    assert SHIPPED.stat().st_size < 2**20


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
    network = Network()
    torch.nn.init.constant_(network.rate.weight, 0.2)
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
    def objective(network, _):
        member = es.member_numbers()[0]
        torch.manual_seed(member // 2)
        model = mlp()
        loss = train(model, LearnedOptimizer(model.parameters(), 4, weights=network), range(4))
        return math.nan if member == 0 else loss + 100 * (member // 2)

    network = Network().requires_grad_(False)
    network.rate.bias.requires_grad_(True)
    trainer = es.Trainer(es.OpenES(network, population=8, sigma=0.1, lr=0.1, shaping="signs"), objective)
    assert [trainer.step().nonfinite for _ in range(4)] == [1] * 4
    assert network.rate.bias.item() > 0.3  # Four steps want a far larger rate than 1e-3.
