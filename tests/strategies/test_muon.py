"""Muon: its step against torch's, and the same step under ES and backprop."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import backprop_baseline
import es
from es.cli import main
from es.core import muon
from es.core.muon import Role
from es.data.builtin import next_byte_loss
from es.data.models import for_text
from es.strategies import optimizers
from tests.activity.test_activity import errors
from tests.support import classification, mlp, same


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_a_step_is_that_of_torchs_muon(shape, exact):
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape)
    torch.optim.Muon([weight], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()  # in bfloat16
    found = muon.matrix_steps(1e-20 * weight.grad[None], 0.1, exact)[0]
    assert (found + weight).norm() < 0.03 * found.norm()
    assert not muon.matrix_steps(torch.zeros(1, *shape), 0.1, exact).any()


def test_an_exact_step_does_not_depend_on_the_order_of_any_sum():
    matrix, rows, columns = torch.randn(1, 40, 300), torch.randperm(40), torch.randperm(300)

    def is_the_same_when_shuffled(exact):
        shuffled = muon.matrix_steps(matrix[:, rows][:, :, columns], 0.1, exact)
        return torch.equal(shuffled, muon.matrix_steps(matrix, 0.1, exact)[:, rows][:, :, columns])

    assert is_the_same_when_shuffled(True)
    assert not is_the_same_when_shuffled(False)


def test_only_hidden_matrices_are_evened():
    model, _ = for_text("transformer:depth=1")
    roles = dict(zip(dict(model.named_parameters()), muon.roles_of(model, list(model.parameters())), strict=True))
    assert [name for name in roles if roles[name] is Role.EMBEDDING] == ["positions.weight", "embed.weight"]
    assert sum(role is Role.MATRIX for role in roles.values()) == 4
    assert roles["head.1.weight"] is Role.OTHER


def test_both_trainers_take_the_same_steps_along_the_same_gradient():
    ours = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 9)).double()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    options = {"optimizer": "muon", "lr": 0.02, "weight_decay": 0.1}

    def loss(model, batch):  # It is large, so that the baseline's larger epsilon plays no part in Adam's steps.
        return 1000 * next_byte_loss(model, batch)

    forward = es.Trainer(es.ActivityES(ours, sigma=1e-6, damping=0, **options), loss)
    backward = backprop_baseline.Trainer(theirs, loss, **options)
    for batch in torch.randint(9, (4, 8, 6)):
        forward.step(batch)
        backward.step(batch)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)
    assert not any(map(torch.allclose, ours.parameters(), start.parameters()))


def test_openes_learns_with_it_and_resumes_to_the_same_bits_in_any_blocks(monkeypatch):
    def trainer():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), *(nn.Linear(24, 24) for _ in range(3)))
        return es.Trainer(es.OpenES(model, population=64, optimizer="muon", lr=0.05), errors)

    first, second = trainer(), trainer()
    losses = [first.step(classification(step, 32)).loss for step in range(30)]
    assert losses[-1] < losses[0] / 2
    second.load_state_dict(first.state_dict())
    first.step(classification())
    monkeypatch.setitem(optimizers._GRADIENT_BLOCK, "cpu", 20)
    second.step(classification())
    assert same(first.strategy.space.module, second.strategy.space.module)


def test_a_replay_knows_which_parameters_are_hidden_matrices(tmp_path):
    (tmp_path / "text.txt").write_text("abcabd" * 20)
    flags = ["--model=transformer:width=4,depth=1,heads=1,context=4", "--optimizer=muon", "--population=4", "--steps=3"]
    assert main(["train", str(tmp_path / "text.txt"), *flags, "--out", str(tmp_path / "run")]) == 0
    assert main(["replay", str(tmp_path / "run"), "--out", str(tmp_path / "again")]) == 0
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("run", "again")), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "options", [{"parallel": "zero3"}, {"parallel": "pipeline", "data_parallel": 2}, {"offload": True}]
)
def test_the_baseline_refuses_it_where_matrices_are_not_whole_on_the_device(options):
    with pytest.raises(es.InputError, match="muon"):
        backprop_baseline.Trainer(mlp(), errors, optimizer="muon", **options)
