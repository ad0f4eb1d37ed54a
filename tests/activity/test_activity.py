"""ActivityES: its estimate against autograd, and what it does with awkward modules."""

import copy
import gc
import itertools
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import es
from es.cli import main
from es.data.builtin import next_byte_loss
from es.data.models import for_text
from tests.support import Function, classification, mlp, same


def each_example(model, x):
    out = model(x)
    out = (out[0] if isinstance(out, tuple) else out).reshape(len(x), -1)
    return (torch.sin(out + torch.arange(out.shape[1])) + (out + 1).square()).sum(1)


def errors(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def estimate(model, loss, batch, probes, estimator=None):
    """One step of SGD at rate 1 moves the weights by the estimate. Also returns the notices."""
    model = copy.deepcopy(model)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    strategy = es.ActivityES(model, probes=probes, sigma=1e-6, lr=1, optimizer="sgd", damping=0, estimator=estimator)
    trainer = es.Trainer(strategy, loss)
    trainer.step(batch)
    return {name: before[name] - p.detach() for name, p in model.named_parameters()}, " ".join(trainer._notified)


def gradients(model, loss, batch, precision="float32", **options):
    trainer = es.Trainer(es.ActivityES(model, **options), loss, precision=precision)
    trainer._gathered(trainer.engine.ask(), batch)
    return trainer.strategy._gradients(trainer.engine._estimates, None)


def misses(model, loss, batch, probes, estimator=None):
    """Each parameter's distance from the true gradient, over that gradient's length."""
    model = model.double()
    batch = batch.double() if isinstance(batch, torch.Tensor) and batch.is_floating_point() else batch
    found, notices = estimate(model, loss, batch, probes, estimator)
    loss(model, batch).mean().backward()
    floor = 1e-3 * max(p.grad.norm() for p in model.parameters() if p.requires_grad)
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {name: float((found[name] - p.grad).norm() / p.grad.norm().clamp(min=floor)) for name, p in named}, notices


class Attention(nn.Module):
    def __init__(self, cross=False):
        super().__init__()
        self.attention, self.cross = nn.MultiheadAttention(4, 2, batch_first=True), cross

    def forward(self, x):
        other = x.flip(1).cos() if self.cross else x
        return self.attention(x, other, other, need_weights=self.cross)[0]


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    return model


def twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


def frozen_weight():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    model[0].weight.requires_grad_(False)
    return model


def pooled(**options):
    return nn.Sequential(nn.Conv2d(2, 4, 3, **options), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1))


def residual(m, x):
    z = F.linear(x, m.a)
    return F.linear(z.relu(), m.b) + z


def in_place_statement(m, x):
    z = F.linear(x, m.a)
    z.relu_()
    return F.linear(z * 2, m.b)


def in_place_sum(m, x):
    total = x.clone()
    total += F.linear(x, m.a)
    return total


VECTORS, TOKENS, IMAGES = (6, 4), (6, 3, 4), (6, 2, 6, 6)
CASES = {
    "linear": (lambda: nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3)), VECTORS),
    "in-place ReLU": (lambda: nn.Sequential(nn.Linear(4, 9), nn.ReLU(True), nn.Linear(9, 3), nn.ReLU(True)), VECTORS),
    "in-place statement": (lambda: Function(in_place_statement, a=(5, 4), b=(2, 5)), VECTORS),
    "in-place sum": (lambda: Function(in_place_sum, a=(4, 4)), VECTORS),
    "residual": (lambda: Function(residual, a=(4, 4), b=(4, 4)), VECTORS),
    "linear on tokens": (lambda: nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 2)), TOKENS),
    "matmul": (lambda: Function(lambda m, x: (x @ m.a).tanh() @ m.b.T + m.c, a=(4, 5), b=(3, 5), c=(3,)), VECTORS),
    "addmm": (lambda: Function(lambda m, x: torch.addmm(m.b, x.view(-1, 4), m.a), a=(4, 5), b=(5,)), TOKENS),
    "conv1d": (lambda: nn.Conv1d(3, 2, 2, padding="same"), TOKENS),
    "conv2d, pooled": (lambda: pooled(padding=1), IMAGES),
    "conv2d, channels last": (lambda: pooled().to(memory_format=torch.channels_last), IMAGES),
    "conv2d, grouped": (lambda: nn.Conv2d(2, 4, 2, stride=2, dilation=2, groups=2), IMAGES),
    "conv3d": (lambda: nn.Conv3d(1, 2, 2), (6, 1, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 2, 2, stride=2, padding=1, output_padding=1), (6, 2, 3, 3)),
    "embedding, tied": (tied, None),
    "used twice": (twice, VECTORS),
    "frozen weight": (frozen_weight, VECTORS),
    "self-attention": (Attention, TOKENS),
    "cross-attention": (lambda: Attention(cross=True), TOKENS),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), TOKENS),
    "layer norm": (lambda: nn.Sequential(nn.LayerNorm((3, 4)), nn.LayerNorm(4), nn.Linear(4, 2)), TOKENS),
    "rms norm": (lambda: nn.RMSNorm(4), TOKENS),
    "written-out norm": (lambda: Function(lambda m, x: m.w * x / x.norm(dim=-1, keepdim=True), w=(4,)), TOKENS),
    "group norm": (lambda: nn.GroupNorm(1, 2), IMAGES),
    "instance norm": (lambda: nn.InstanceNorm2d(2, affine=True), IMAGES),
    "batch norm, eval": (lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)).eval(), IMAGES),
    "batch norm, first": (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), VECTORS),
}


@pytest.mark.parametrize("name", CASES)
def test_the_full_estimate_converges_to_the_gradient(name):
    build, shape = CASES[name]
    model, x = build(), torch.randint(7, (6, 3)) if shape is None else torch.randn(shape)
    rough, _ = misses(copy.deepcopy(model), each_example, x, 1, "full")
    probes = 2048 if name in ("layer norm", "group norm", "instance norm") else 512  # Those three converge slowly.
    fine, notices = misses(model, each_example, x, probes, "full")
    assert max(fine.values()) < min(0.3, max(rough.values()) / 4), (rough, fine)
    assert "weight noise" not in notices
    assert ("one probe at a time" in notices) == (name == "in-place sum")


@pytest.mark.parametrize("name", [*CASES, "before a batch norm"])
def test_the_local_estimate_reaches_the_gradient(name):
    build, shape = CASES.get(name, (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh()), IMAGES))
    found, notices = misses(
        build(), each_example, torch.randint(7, (6, 3)) if shape is None else torch.randn(shape), 64
    )
    assert max(found.values()) < 0.01, found
    assert "weight noise" not in notices


def test_a_probe_for_every_unit_gives_the_gradient_itself():
    x, y = classification()
    assert max(misses(mlp(), errors, (x.double(), y), 64, "full")[0].values()) < 1e-4


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *itertools.product(["linear", "in-place sum", "conv2d, pooled", "batch norm, first"], ["autocast", "weights"]),
        ("weight noise", "autocast"),
    ],
)
def test_bfloat16_does_not_round_the_full_estimators_probes(name, how):
    build, shape = CASES.get(name, (lambda: Function(lambda m, x: F.linear(x + m.a, m.b), a=(3, 4), b=(2, 4)), TOKENS))
    model, x = build().bfloat16(), torch.randn(shape).bfloat16()
    exact = gradients(copy.deepcopy(model).float(), each_example, x.float(), estimator="full", sigma=1e-3)
    if how == "autocast":
        found = gradients(model.float(), each_example, x.float(), "bfloat16", estimator="full", sigma=1e-3)
    else:
        found = gradients(model, each_example, x, estimator="full", sigma=1e-3)
        assert torch.float32 not in {buffer.dtype for buffer in model.buffers()}
    assert min(F.cosine_similarity(found[i].flatten(), exact[i].flatten(), 0) for i in exact) > 0.99


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_before_an_activation_does_not_send_probes_to_another_layer(dtype):
    def forward(m, x):
        return F.linear(F.linear(F.linear(x, m.a).to(dtype).tanh(), m.b).tanh(), m.c)

    model, x = Function(forward, a=(4, 4), b=(4, 4), c=(4, 4)), torch.randn(8, 4)
    found = gradients(model, each_example, x, "bfloat16", estimator="full", sigma=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        each_example(model, x).mean().backward()
    assert (
        min(F.cosine_similarity(found[i].flatten(), p.grad.flatten(), 0) for i, p in enumerate(model.parameters()))
        > 0.99
    )


def test_a_loss_that_casts_to_half_precision_does_not_round_the_probes():
    model, x = nn.Linear(1, 1), torch.zeros(4, 1)
    model.bias.detach().fill_(6)
    found = gradients(model, lambda model, x: model(x).bfloat16().float().square(), x, estimator="full")
    assert found[1].item() == pytest.approx(12, rel=0.01)


@pytest.mark.parametrize("estimator", ["local", "full"])
@pytest.mark.parametrize(
    "later",
    [lambda each: each.sum(1), lambda each: each + each.roll(-1, 1), lambda each: each + each.roll(1, 0)],
    ids=["by example", "earlier tokens", "other examples"],
)
def test_probes_are_planned_anew_when_the_loss_changes(later, estimator):
    def loss(model, x):
        each = F.binary_cross_entropy_with_logits(model(x)[..., 0], x[..., 0].sigmoid(), reduction="none")
        return later(each) if has_changed else each

    model, x = nn.Linear(4, 1), torch.randn(8, 5, 4)
    trainer, fresh = (es.Trainer(es.ActivityES(model, lr=0, estimator=estimator), loss) for _ in range(2))
    for has_changed in (False, False, False, True):  # noqa: B007
        trainer.step(x)
    fresh.step(x)
    assert trainer.engine._plan == fresh.engine._plan


def test_a_mixing_that_one_choice_of_examples_hides_is_found():
    strategy = es.ActivityES(nn.Linear(4, 1), estimator="full")
    trainer = es.Trainer(strategy, lambda model, x: model(x).flip(0) * x[:, :1])
    for _ in range(3):
        trainer.step(torch.randn(8, 4))
    assert "reaches other examples' losses" in " ".join(trainer._notified)


def test_token_losses_are_used_and_a_shared_embedding_gets_weight_noise():
    model, _ = for_text("transformer:width=4,depth=1,heads=1,context=4")
    windows = torch.randint(4, (3, 5))
    found, notices = misses(model, next_byte_loss, windows, 1024, "full")
    assert max(found.values()) < 0.3, found
    assert "used for positions.weight:" in notices

    trainer = es.Trainer(
        es.ActivityES(model, estimator="full"), lambda model, batch: next_byte_loss(model, batch).flatten()
    )
    trainer.prepare(windows)
    reach = [plan.layout.tokens for plan in trainer.engine._plan.layers.values()]
    assert reach == ["later"] * 3 + ["own"] * 6  # up to the attention, and after it


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)), "0.weight: its output reaches other"),
        (lambda: Function(lambda m, x: F.linear(x, m.a) * m.b.sum(), a=(2, 4), b=(2, 2)), "b: read by sum"),
        (lambda: Function(lambda m, x: F.linear(x, m.a) + m.a.square().sum(), a=(2, 4)), "a: read by square"),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.PReLU(2)), "1.weight: read by prelu"),
    ],
)
def test_parameters_with_no_rule_learn_from_weight_noise(build, cause):
    found, notices = misses(build(), each_example, torch.randn(6, 4), 2048, "full")
    assert max(found.values()) < 0.3, found
    assert cause in notices


class BlackBox(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy().round(1).clip(-1, 1))


class Sign(nn.Module):
    def forward(self, x):
        return x.sign()


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.Dropout(0.1), Sign(), BlackBox()], ids=lambda layer: str(layer))
@pytest.mark.parametrize("estimator", ["local", "full"])
def test_it_trains_the_layer_before_any_function(layer, estimator):
    model = nn.Sequential(nn.Linear(6, 16), layer, nn.Linear(16, 3).requires_grad_(False))
    model[2].weight.mul_(3)
    trainer = es.Trainer(es.ActivityES(model, probes=8, sigma=0.3, lr=0.03, estimator=estimator), errors)
    for step in range(60):
        trainer.step(classification(step, 32))
    x, y = classification(999, 500)
    with torch.no_grad():
        assert (model.eval()(x).argmax(1) == y).float().mean() > 0.8
    assert all(p.grad is None for p in model.parameters())


def normalised_and_pooled(m, x):
    z = F.linear(F.layer_norm(x, (4,), m.gain), m.a).relu_()
    return F.linear(F.max_pool1d(F.conv1d(z, m.b).tanh(), 2), m.c.view(2, 2))


def test_full_probes_skip_the_calls_that_alone_read_a_layer():
    model = Function(normalised_and_pooled, gain=(4,), a=(5, 4), b=(3, 3, 2), c=(4,))
    trainer = es.Trainer(es.ActivityES(model, estimator="full"), each_example)
    trainer.prepare(torch.randn(TOKENS))
    assert [full.entry.name for full in trainer.engine._full] == ["linear", "relu", "max_pool2d_with_indices", "linear"]
    assert not trainer._notified


def test_attention_with_dropout_is_rerun_with_its_mask():
    trainer = es.Trainer(
        es.ActivityES(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), estimator="full"), each_example
    )
    trainer.step(torch.randn(TOKENS))
    assert not trainer._notified


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("estimator", ["local", "full"])
def test_only_what_torchscript_reads_gets_weight_noise(estimator):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    scripted = torch.jit.script(model[2])
    trainer = es.Trainer(es.ActivityES(model, estimator=estimator), lambda m, x: scripted(m[:2](x)).square().sum(1))
    trainer.step(torch.randn(VECTORS))
    assert trainer.engine._plan.weight_noise.keys() == {2, 3}


def test_a_parameter_that_the_loss_writes_to_gets_weight_noise():
    model = Function(lambda m, x: F.linear(F.linear(x, m.a.clamp_(-1, 1)), m.b), a=(3, 4), b=(2, 3))
    assert "used for a: read by clamp_" in estimate(model, each_example, torch.randn(VECTORS), 4)[1]


def test_layers_whose_parameters_lie_side_by_side_are_told_apart():
    model = CASES["matmul"][0]().double()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    x = torch.randn(VECTORS).double()
    found = gradients(model, each_example, x, estimator="full", sigma=1e-6)
    each_example(model, x).mean().backward()
    for index, parameter in enumerate(model.parameters()):
        torch.testing.assert_close(found[index], parameter.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("estimator", ["local", "full"])
def test_a_pass_is_freed_without_the_garbage_collector(estimator):
    model, outputs = mlp(), []
    model[0].register_forward_hook(lambda _, inputs, output: outputs.append(weakref.ref(output)))
    trainer = es.Trainer(es.ActivityES(model, estimator=estimator), errors)
    gc.disable()
    try:
        for _ in range(2):
            trainer.step(classification())
        assert outputs[0]() is None
    finally:
        gc.enable()


def test_traffic_does_not_grow_with_width():
    def numbers(width):
        model = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
        trainer = es.Trainer(es.ActivityES(model, probes=4, estimator="full"), errors)
        return trainer.work(classification()).edges[-1]

    assert numbers(4096) <= 8 * (4 + 16 + 3)


def test_maximising_a_negated_loss_and_resuming_give_the_same_bits(tmp_path):
    def run(steps, sign, folder=None):
        torch.manual_seed(0)
        strategy = es.ActivityES(model := mlp(), probes=4, maximize=sign < 0)
        trainer = es.Trainer(strategy, lambda model, batch: sign * errors(model, batch))
        if folder:
            trainer.load(folder)
        for step in range(strategy.generation, steps):
            trainer.step(classification(step, 8 - step % 2))
        trainer.save(tmp_path / str(steps))
        return model

    run(5, 1)
    assert same(run(10, 1), run(10, 1, tmp_path / "5"))
    assert same(run(10, 1), run(10, -1))


def test_a_checkpoint_keeps_the_plan_of_full_probes_and_weight_noise(tmp_path):
    first, second = (
        es.Trainer(es.ActivityES(nn.Sequential(nn.Linear(6, 3), nn.PReLU(3)), estimator="full"), errors) for _ in "ab"
    )
    first.step(classification())
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.engine._plan == first.engine._plan
    for trainer in (first, second):
        trainer.step(classification(1))
    assert same(first.strategy.space.module, second.strategy.space.module)


@pytest.mark.parametrize("estimator", ["local", "full"])
def test_a_failed_example_is_counted_and_spoils_nothing(estimator):
    trainer = es.Trainer(es.ActivityES(model := mlp(), estimator=estimator), errors)
    x, y = classification()
    x[0, 0] = torch.nan
    before = copy.deepcopy(model)
    assert trainer.step((x, y)).nonfinite == 1
    assert trainer.strategy.mean.isfinite().all()
    assert not same(before, model)
    before = copy.deepcopy(model)
    with pytest.raises(es.TrainingError, match="NaN or infinite"):
        trainer.step((x * torch.nan, y))
    assert same(before, model)


def test_whitening_evens_out_a_loud_direction():
    def final_loss(damping):
        torch.manual_seed(0)
        strategy = es.ActivityES(nn.Linear(20, 1), lr=0.02, damping=damping)
        trainer = es.Trainer(strategy, lambda model, x: (model(x) - x[:, :1] + x[:, 1:2]).square())
        return [trainer.step(torch.randn(64, 20) + 30 * torch.randn(64, 1)).loss for _ in range(150)][-1]

    assert final_loss(0.01) < final_loss(0) / 5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: es.ActivityES([1.0, 2.0]), "for a vector, use OpenES"),
        (lambda: es.ActivityES(mlp(), estimator="exact"), "estimator"),
        (lambda: es.ActivityES(mlp(), probes=0), "probes must be"),
        (lambda: es.ActivityES(mlp()).ask(), "call Trainer.step"),
        (lambda: es.Trainer(es.ActivityES(mlp(), maximize=True), es.Episodes("CartPole-v1")), "use ARS"),
        (
            lambda: es.Trainer(es.ActivityES(mlp()), lambda m, b: errors(m, b).mean()).step(classification()),
            "reduction=",
        ),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(es.InputError, match=message):
        attempt()


@pytest.mark.parametrize(("model", "least"), [("mlp", 0.9), ("cnn", 0.8), ("transformer:depth=1,width=32", 0.4)])
def test_the_command_learns_digits(tmp_path, model, least):
    flags = ["--method", "activity", "--model", model, "--steps", "60", "--batch-size", "64", "--out", str(tmp_path)]
    assert main(["train", "digits", *flags]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["test"]["accuracy"] > least
