"""No option that only saves memory changes the result, and a step or a save that fails changes nothing."""

import copy
import json
import random
import resource
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import es
from backprop_baseline import Trainer
from backprop_baseline.cli import main
from tests.support import classification, cross_entropy, mlp, same


class Drifting(nn.Linear):
    """Its output depends on a buffer that it changes, and on Python's generator."""

    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return torch.tanh(super().forward(x) * (self.calls + random.random()))


def around(*layers):
    return nn.Sequential(nn.Linear(6, 16), *layers, nn.Linear(16, 3))


def trained(start, loss, batch=classification, **options):
    """The model after three steps, and their losses."""
    model = copy.deepcopy(start)
    torch.manual_seed(1)
    random.seed(1)
    trainer = Trainer(model, loss, optimizer="sgd", lr=0.1, **options)
    losses = [trainer.step(batch(step)).loss for step in range(3)]
    return model.state_dict(), losses


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(16),
    "cumulative batch norm": lambda: nn.BatchNorm1d(16, momentum=None),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "dropout": lambda: nn.TransformerEncoderLayer(16, 2, 8, dropout=0.5),
    "drifting": Drifting,
}


@pytest.mark.parametrize("option", ["recompute", "offload"])
@pytest.mark.parametrize("layer", LAYERS)
def test_recompute_and_offload_give_the_same_bits(layer, option):
    start = around(LAYERS[layer]())
    assert same(trained(start, cross_entropy)[0], trained(start, cross_entropy, **{option: True})[0])


def test_offload_keeps_what_the_caller_does_to_the_weights():
    start = mlp()
    models = [copy.deepcopy(start) for _ in range(2)]
    for model, offload in zip(models, (False, True), strict=True):
        trainer = Trainer(model, cross_entropy, offload=offload)
        model[0].weight.data.clamp_(-0.1, 0.1)
        trainer.step(classification())
    assert same(*models)


def labelled(step):
    x, y = classification(step)
    return {"x": x, "y": y.tolist(), "kept": torch.tensor([0, 0, 0, 1, 1, 1, 0, 1]).bool()}


def each(model, batch):
    return F.cross_entropy(model(batch["x"]), torch.tensor(batch["y"]), reduction="none")


def ignoring(model, batch, **options):
    return F.cross_entropy(model(batch["x"]), torch.tensor(batch["y"]).masked_fill(~batch["kept"], -100), **options)


def penalty(model):
    return 0.1 * model[0].weight.square().sum()


MEANS = {
    "a list of labels": each,
    "ignored labels": ignoring,
    "smoothed labels": lambda model, batch: ignoring(model, batch, label_smoothing=0.1),
    "class weights": lambda model, batch: ignoring(model, batch, weight=torch.tensor([1.0, 5.0, 0.2])),
    "selected values": lambda model, batch: each(model, batch)[batch["kept"]],
    "their scaled mean": lambda model, batch: 2 * each(model, batch)[batch["kept"]].mean(),
    "a masked sum": lambda model, batch: (each(model, batch) * batch["kept"]).sum() / batch["kept"].sum(),
    "no gradient": lambda model, batch: F.cross_entropy(model(batch["x"]), model(batch["x"]).softmax(1).detach()),
    "a penalty": lambda model, batch: each(model, batch).mean() + penalty(model),
}


@pytest.mark.parametrize("name", MEANS)
def test_microbatches_take_the_step_of_the_whole_batch(name):
    start = mlp()
    whole = trained(start, MEANS[name], labelled)
    torch.testing.assert_close(trained(start, MEANS[name], labelled, microbatches=2), whole, rtol=1e-5, atol=1e-6)


def test_a_microbatch_may_be_all_padding_and_a_resumed_run_weighs_alike(tmp_path):
    start = mlp()
    whole = trained(start, ignoring, labelled)
    torch.testing.assert_close(trained(start, ignoring, labelled, microbatches=4), whole, rtol=1e-5, atol=1e-6)

    even = labelled(1) | {"kept": torch.tensor([1, 1, 1, 0] * 2).bool()}
    models = [mlp(), mlp()]
    first, second = (Trainer(model, ignoring, microbatches=2) for model in models)
    first.step(labelled(0))
    first.save(tmp_path)
    second.load(tmp_path)
    assert first.step(even).loss == second.step(even).loss
    assert same(*models)


@pytest.mark.parametrize(
    ("layer", "loss", "message"),
    [
        (nn.BatchNorm1d(16), each, "the batch norm '1'"),
        (Drifting(), each, "the buffer Drifting.calls"),
        (nn.Dropout(), lambda model, batch: each(model, batch).sum(), "no mean over examples"),
        (nn.Tanh(), lambda model, batch: model(batch["x"]).log_softmax(0), "no mean over examples"),
        (nn.Tanh(), lambda model, batch: ignoring(model, batch) + penalty(model), "means over different counts"),
    ],
)
def test_what_microbatches_would_change_is_refused_by_name(layer, loss, message):
    model = around(layer)
    before = copy.deepcopy(model)
    with pytest.raises(es.InputError, match=f"microbatches=2 would change .*{message}"):
        Trainer(model, loss, microbatches=2).step(labelled(0))
    assert same(model, before)
    assert all(part.training for part in model.modules())


def noisy(model, x):
    return F.normalize(model(x + 0.3 * torch.randn_like(x)))


def contrastive(model, x):
    return F.cross_entropy(5 * noisy(model, x) @ noisy(model, x).T, torch.arange(len(x)))


@pytest.mark.parametrize("loss", [contrastive, lambda model, x: noisy(model, x).abs().sum()])
@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_hide_a_loss_that_is_no_mean(loss, seed):
    torch.manual_seed(seed)
    with pytest.raises(es.InputError, match="no mean over examples"):
        Trainer(around(), loss, microbatches=8).step(torch.randn(48, 6))


@pytest.mark.parametrize("noise", [lambda x: torch.randn_like(x), lambda x: 5 * torch.rand(()).round()])
def test_a_noisy_mean_is_not_refused(noise):
    torch.manual_seed(0)
    trainer = Trainer(around(), lambda model, x: model(x + noise(x)).square(), microbatches=2, lr=0.02)
    losses = [trainer.step(torch.randn(8, 6)).loss for _ in range(70)]
    assert sum(losses[-10:]) < sum(losses[:10]) / 2


def test_a_term_that_couples_examples_only_later_is_refused_then():
    def loss(model, x):
        return contrastive(model, x) if trainer.steps > 9 else model(x).square()

    torch.manual_seed(0)
    trainer = Trainer(around(), loss, microbatches=2)
    for _ in range(16):
        trainer.step(torch.randn(16, 6))
    with pytest.raises(es.InputError, match="no mean over examples"):
        trainer.step(torch.randn(16, 6))


def test_an_unperturbed_copy_follows_the_weights():
    model = mlp()
    opponent = es.unperturbed(model)
    trainer = Trainer(model, lambda model, batch: model(batch[0]) - opponent(batch[0]), lr=0.1)
    assert [trainer.step(classification(step)).loss for step in range(3)] == [0, 0, 0]
    assert not same(model, opponent)


def test_microbatches_take_a_frozen_batch_norm_and_say_that_dropout_draws_other_masks(caplog):
    start = around(nn.BatchNorm1d(16).eval())
    whole = trained(start, cross_entropy)
    torch.testing.assert_close(trained(start, cross_entropy, microbatches=2), whole, rtol=1e-5, atol=1e-6)
    assert caplog.text == ""
    trained(around(nn.Dropout()), cross_entropy, microbatches=2)
    assert caplog.text.count("same distribution but other values") == 1


FAILURES = {
    "the loss of step 2 is nan": lambda out: out * torch.nan,
    "the gradient of .* is nan": lambda out: (out * 0).square().sqrt(),
    "the gradient of .* is (inf|nan)": lambda out: out.detach().mean() + (out - out.detach()).sqrt()[0, 0],
    "the gradient of .* overflows": lambda out: out * 1e25,
}


@pytest.mark.parametrize("options", [{}, {"clip": 1.0, "offload": True, "recompute": True}])
@pytest.mark.parametrize("message", FAILURES)
def test_a_step_that_is_not_finite_is_as_if_it_had_not_been_tried(message, options):
    def loss(model, batch):
        return FAILURES[message](model(batch)) if torch.is_tensor(batch) else cross_entropy(model, batch)

    model = around(nn.BatchNorm1d(16))
    twin = copy.deepcopy(model)
    tried, spared = (Trainer(one, loss, weight_decay=0.1, **options) for one in (model, twin))
    for trainer in (tried, spared):
        trainer.step(classification(0))
    with pytest.raises(es.TrainingError, match=message):
        tried.step(classification(1)[0])
    assert same(model, twin)
    for trainer in (tried, spared):
        trainer.step(classification(2))
    assert same(model, twin)


def test_gradients_from_before_a_step_do_not_enter_it():
    def loss(model, batch):
        if batch[0][0, 0].isnan():
            raise KeyError("a bad row")
        return cross_entropy(model, batch)

    model = mlp()
    twin = copy.deepcopy(model)
    cross_entropy(model, classification(5)).backward()
    trainer = Trainer(model, loss, microbatches=2)
    trainer.step(classification(0))
    x, y = classification(1)
    x[4] = torch.nan
    with pytest.raises(KeyError):
        trainer.step((x, y))
    trainer.step(classification(2))
    spared = Trainer(twin, loss, microbatches=2)
    for step in (0, 2):
        spared.step(classification(step))
    assert same(model, twin)


def test_the_command_keeps_the_last_good_weights_after_a_nan_gradient(tmp_path, capsys):
    (tmp_path / "kink.py").write_text(
        "import es, torch\n"
        "loss = lambda model, step: (model.bias * (step != 2)).square().sqrt()\n"
        "task = es.Task(model=torch.nn.Linear(2, 1), loss=loss, batch=lambda step, size: step)\n"
    )
    assert main(["train", f"{tmp_path}/kink.py:task", "--steps", "5", "--out", str(tmp_path / "run")]) == 1
    assert "the gradient of bias is nan" in capsys.readouterr().err
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["steps"], summary["stop_reason"]) == (2, "nonfinite")
    assert load_file(tmp_path / "run" / "model.safetensors")["bias"].isfinite().all()


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_gets_one_line_and_leaves_no_shards(tmp_path, capsys):
    with files_of_at_most(20_000):
        status = main(["train", "digits", "--steps", "1", "--progress", "none", "--out", str(tmp_path)])
    error = capsys.readouterr().err
    assert (status, error.count("\n"), "File too large" in error) == (1, 1, True), error
    assert list(tmp_path.rglob("shard*")) == []


def test_saving_removes_only_its_own_shards_and_never_those_of_a_checkpoint(tmp_path):
    theirs = tmp_path / "shards-000001" / "notes.txt"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    model = mlp()
    trainer = Trainer(model, cross_entropy)
    for _ in range(4):
        trainer.save(tmp_path)
    for _ in range(4):  # as if killed before the checkpoint that would list them
        trainer.write_shards(tmp_path)
    assert theirs.read_text() == "mine"
    assert len(list(tmp_path.glob("shards-*/shard-*"))) == 3
    loaded = mlp()
    Trainer(loaded, cross_entropy).load(tmp_path)
    assert same(loaded, model)
