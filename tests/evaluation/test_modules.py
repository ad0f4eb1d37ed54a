"""Unchanged modules and losses that no rule covers still get the right losses, and the user is told."""

import copy
import warnings
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import es
from es.evaluation.vmap.chunk import without_vmap_warnings
from tests.support import Function, against_members, classification, cross_entropy, mlp, probe, same

ONE_AT_A_TIME = "one member at a time"


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(5),
        nn.RMSNorm(5),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, momentum=None),
        nn.BatchNorm1d(4).eval(),
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        nn.PReLU(4),
    ],
    ids=str,
)
@pytest.mark.parametrize("noise", ["lowrank", "dense"])
@pytest.mark.filterwarnings("error")
def test_norms_are_batched(norm, noise):
    assert against_members(nn.Sequential(nn.Linear(5, 5), norm), torch.randn(3, 4, 5), noise=noise) == ""


def test_a_parametrized_weight():
    against_members(
        nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)), nn.Tanh()), torch.randn(3, 5)
    )


def test_vmaps_warnings_are_off_only_for_a_while():
    def loop():
        torch.vmap(torch.histc)(torch.randn(2, 3))  # an operation with no rule

    with warnings.catch_warnings(action="error"), without_vmap_warnings():
        loop()
    with pytest.warns(UserWarning, match="performance drop"):
        loop()


def test_a_weight_read_directly_is_named_once(caplog):
    def loss(model, batch):
        return cross_entropy(model, batch) + model[2].weight.square().sum()

    x, y = classification()
    notice = against_members(mlp(), (x.double(), y), loss)
    assert "2.weight (in square)" in notice
    assert "0.weight" not in notice
    caplog.clear()
    trainer = es.Trainer(es.OpenES(mlp(), population=8), loss)
    for step in range(3):
        trainer.step(classification(step, rows=4 ** (step + 1)))
    assert len(caplog.records) == 1


def gradient_penalty(model, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0].square()


def inner_training(model, x):
    student = copy.deepcopy(model)
    with torch.enable_grad():
        student(x).square().mean().backward()
    torch.optim.SGD(student.parameters(), 0.1).step()
    return student(x).square()


def clipping(model, x):
    model[0].weight.data.clamp_(-0.1, 0.1)
    return probe(model, x)


def assigning(model, x):
    model[0].weight.data = model[0].weight.data.sign()
    return probe(model, x)


def accumulating(model, x):
    total = torch.zeros((), dtype=x.dtype)
    total += probe(model, x)
    return total


UNBATCHABLE = {
    "item": lambda m, x: probe(m, x).item(),
    "numpy": lambda m, x: np.sin(m(x).numpy()),
    "list": lambda m, x: m(x)[:, 0].tolist(),
    "branch": lambda m, x: probe(m, x) if m(x).sum() > 0 else -probe(m, x),
    "mask": lambda m, x: m(x)[m(x) > 0].sum(),
    "autograd": gradient_penalty,
    "inner training": inner_training,
    "clipping": clipping,
    "assigning": assigning,
    "accumulating": accumulating,
}


@pytest.mark.parametrize("name", UNBATCHABLE)
def test_losses_that_vmap_cannot_run(name):
    assert ONE_AT_A_TIME in against_members(mlp(), torch.randn(4, 6), UNBATCHABLE[name])


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x: torch.vmap(m)(x).sin(),
        lambda m, x: torch.func.grad(lambda x: m(x).sum())(x).square(),
        lambda m, x: torch.func.functional_call(m, {name: p.sign() * p for name, p in m.state_dict().items()}, x),
        lambda m, x: nn.utils.parameters_to_vector(m.parameters()).sin(),
        lambda m, x: m[2].bias,
        lambda m, x: copy.deepcopy(m)(x),
        lambda m, x: m(x) > m(x).mean(),
        lambda m, x: torch.einsum("ij,kj->ik", x, m[0].weight).sin(),
        lambda m, x: m[2].weight @ m[0].weight,
        lambda m, x: torch.tensor(2.0) * torch.as_tensor(m[0].weight)[2:, 1],
    ],
)
def test_other_uses_of_the_weights(loss):
    against_members(mlp(), torch.randn(7, 6), loss)


def test_embedding_that_renormalises_its_table():
    assert ONE_AT_A_TIME in against_members(nn.Embedding(9, 4, max_norm=1.0), torch.randint(9, (5,)))


def losses_of(model, loss, batch, **options):
    strategy = es.OpenES(model, population=8, sigma=0.1)
    return es.Trainer(strategy, loss, **options).evaluate(strategy.ask(), batch)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["script", "script inside", "compile", "older view", "closure"])
def test_uses_that_python_cannot_see_are_still_perturbed(how):
    model, x = mlp(), torch.randn(4, 6)
    expected, loss = losses_of(model, probe, x), probe
    if how == "script":
        model = torch.jit.script(model)
    elif how == "script inside":
        model = nn.Sequential(model[0], model[1], torch.jit.script(model[2]))
    elif how == "compile":
        model = torch.compile(model, backend="eager")
    else:
        weight = model[0].weight.detach() if how == "older view" else model[0].weight

        def loss(m, x):
            return probe(lambda x: m[2](torch.tanh(F.linear(x, weight, m[0].bias))), x)

    torch.testing.assert_close(losses_of(model, loss, x), expected)


def test_a_loss_that_stops_being_batchable_later(caplog):
    def loss(model, batch):
        value = cross_entropy(model, batch[:2])
        return value.item() if batch[2] else value

    models = [mlp()]
    models.append(copy.deepcopy(models[0]))
    trainers = [es.Trainer(es.OpenES(model, population=8), loss) for model in models]
    for step in range(4):
        first, second = (t.step((*classification(step), step == 2 and t is trainers[0])) for t in trainers)
        assert first.loss == pytest.approx(second.loss)
    assert caplog.text.count(ONE_AT_A_TIME) == 1


@pytest.mark.parametrize("call", [1, 2, 4])
def test_an_error_that_happens_once_is_not_taken_for_a_limit_of_vmap(call):
    calls = []

    def loss(model, batch):
        calls.append(None)
        if len(calls) == call:
            raise OSError("the simulator fell over")
        return cross_entropy(model, batch)

    with pytest.raises(OSError, match="fell over"):
        es.Trainer(es.OpenES(mlp(), population=16), loss).step(classification())


def test_a_frozen_bias_is_not_searched():
    model = nn.Linear(3, 1)
    nn.init.constant_(model.bias, 7).requires_grad_(False)
    strategy = es.OpenES(model)
    assert list(strategy.ask().state_dict(0)) == ["weight"]
    es.Trainer(strategy, probe).step(torch.randn(4, 3))
    assert model.bias == 7


def test_tied_weights_get_one_perturbation():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    assert against_members(model, torch.randint(7, (5,))) == ""
    assert list(es.OpenES(model).ask().state_dict(0)) == ["0.weight"]


def test_two_parameters_over_one_memory_are_a_tie():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    expected = losses_of(model, probe, x := torch.randn(3, 4))
    model[1].weight = nn.Parameter(model[0].weight.data)
    torch.testing.assert_close(losses_of(model, probe, x), expected)


@pytest.mark.parametrize("finish", [torch.sum, lambda value: value.sum().item()])
@pytest.mark.parametrize("attention", [False, True])
def test_members_share_a_dropout_mask_that_changes_each_generation(finish, attention):
    def forward(m, x):
        x = x + 0 * m.w
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) if attention else F.dropout(x)

    strategy = es.OpenES(Function(forward, w=(6,)), population=8)
    trainer, x, seen = es.Trainer(strategy, lambda m, x: finish(m(x)), chunk_size=3), torch.randn(2, 2, 9, 6), []
    for _ in range(2):
        losses = trainer.evaluate(population := strategy.ask(), x)
        torch.testing.assert_close(losses, losses[:1].expand(8))
        strategy.tell(population, losses)
        seen.append(losses[0])
    assert (seen[0] - seen[1]).abs() > 1e-3


@pytest.mark.parametrize("loss", [probe, UNBATCHABLE["item"]])
def test_running_statistics_come_from_the_mean_weights_only(loss):
    model, x = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)), torch.randn(9, 6)
    twin = copy.deepcopy(model)
    twin(x)
    es.Trainer(es.OpenES(model, population=8, sigma=1.0), loss).step(x)
    assert same(dict(model.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.parametrize("as_buffer", [False, True])
def test_state_that_a_forward_pass_leaves_does_not_reach_the_next_member(as_buffer):
    def forward(m, x):
        m.memory = m.memory + (x @ m.w).sum()
        return m.memory

    model = Function(forward, w=(3, 2)).eval()
    model.register_buffer("memory", torch.zeros(())) if as_buffer else setattr(model, "memory", torch.zeros(()))
    assert against_members(model, torch.randn(4, 3)) == ""
    assert model.memory == 0


Pair = namedtuple("Pair", "x scale")


@dataclass(frozen=True)
class Example:
    pair: Pair
    words: list


def test_a_batch_is_any_nesting_and_the_loss_may_spoil_it():
    def loss(model, batch):
        example = batch.pop("example")
        example.pair.x.mul_(example.pair.scale)
        batch["array"] += 1
        return probe(model, example.pair.x) * len(example.words.pop()) * batch["array"][0]

    x = torch.randn(4, 6).double()
    batch = UserDict(example=Example(Pair(x.clone(), 2), [None, "word"]), array=np.ones(2))
    assert against_members(mlp(), batch, loss) == ""
    assert torch.equal(batch["example"].pair.x, x)
