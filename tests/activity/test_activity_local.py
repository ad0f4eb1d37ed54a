"""The local estimator of ActivityES: what its rules reach, how near the gradient it is, and its cost."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import es
from es.activity import scores
from es.core.batches import to_device
from es.core.protocols import Gathered
from es.data.builtin import next_byte_loss
from es.data.models import for_text
from tests.activity.test_activity import each_example, errors, estimate, gradients, misses
from tests.support import Function, classification, mlp, same


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def encoder(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(32, 16), blocks, nn.Linear(16, 32))


def gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    return Logits(transformers.GPT2LMHeadModel(config)).eval()


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, initializer_range=0.2, **sizes)
    return Logits(transformers.LlamaForCausalLM(config))


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3}
    return Logits(transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes)))


FAMILIES = {
    "built-in": lambda: for_text("transformer:width=16,depth=2,heads=2,context=8")[0],
    "encoder": lambda: encoder(norm_first=False),
    "pre-norm encoder": lambda: encoder(norm_first=True),
    "GPT-2": gpt2,
    "Llama": llama,
    "ResNet": resnet,
}


def problem(name):
    if name == "ResNet":
        return resnet().train(), errors, (torch.randn(8, 3, 24, 24), torch.randint(3, (8,)))
    return FAMILIES[name](), next_byte_loss, torch.randint(32, (6, 9))


def cosines(model, loss, batch, probes, sigma=1e-3, precision="float32"):
    """Of each matrix's estimate with autograd's gradient. No layer may need a pass to the loss, or weight noise."""
    trainer = es.Trainer(es.ActivityES(model, probes=probes, sigma=sigma), loss, precision=precision)
    trainer._gathered(trainer.engine.ask(), batch)
    assert not trainer._notified
    assert not trainer.engine._full
    found = trainer.strategy._gradients(trainer.engine._estimates, None)
    exact = copy.deepcopy(model).float()
    loss(exact, batch).mean().backward()
    named = enumerate(exact.named_parameters())
    return {
        n: float(F.cosine_similarity(found[i].flatten(), p.grad.flatten(), 0, 0)) for i, (n, p) in named if p.ndim > 1
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_rules_alone_reach_every_layer_and_approach_the_gradient(name):
    model, loss, batch = problem(name)
    rough, fine = (min(cosines(model, loss, batch, probes).values()) for probes in (1, 64))
    assert rough < fine
    assert fine > 0.99


@pytest.mark.parametrize("how", ["autocast", "weights"])
@pytest.mark.parametrize("name", ["built-in", "Llama"])
def test_bfloat16_does_not_round_the_probes_away(name, how):
    model, loss, batch = problem(name)
    model = model.bfloat16() if how == "weights" else model
    assert (
        min(cosines(model, loss, batch, 64, precision="bfloat16" if how == "autocast" else "float32").values()) > 0.98
    )


@pytest.mark.parametrize("estimator", ["local", "full"])
@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bfloat16_learns_from_a_loss_outside_torch(how, estimator):
    def loss(model, batch):
        logits = model(batch[0].to(next(model.parameters()).dtype)).float().numpy()
        return errors(torch.from_numpy, (logits, batch[1]))

    model = mlp().bfloat16() if how == "weights" else mlp()
    strategy = es.ActivityES(model, sigma=1e-3, lr=0.03, estimator=estimator)
    trainer = es.Trainer(strategy, loss, precision="bfloat16" if how == "autocast" else "float32")
    losses = [trainer.step(classification(step, 64)).loss for step in range(25)]
    assert losses[-1] < losses[0] / 2


def test_bfloat16_does_not_keep_the_tape_from_being_rerun_through_attention():
    model, loss, batch = problem("Llama")
    trainer = es.Trainer(es.ActivityES(model, estimator="full", probes=2), loss, precision="bfloat16")
    trainer.step(batch)
    assert not trainer._notified


def overwritten(m, x):
    z = F.linear(x, m.a)
    before = z.tanh()
    z[:, 0] = z[:, 1] * 2
    z[:, 2].zero_()
    z += before
    return F.silu(z, inplace=True) * x.mul_(2)


def attention(m, x, **options):
    query, key, value = F.linear(x.view(6, 1, 4, 1), m.a).unflatten(3, (3, 2, 2)).squeeze(1).permute(2, 0, 3, 1, 4)
    if options.get("enable_gqa"):
        key, value = key[:, :1], value[:, :1]
    return F.scaled_dot_product_attention(query, key, value, **options)


def cross_entropy(m, x):
    targets = torch.tensor([0, 1, 2, 3, -100, 1])
    weight = torch.tensor([1, 2, 3, 4.0]).to(x)
    return F.cross_entropy(F.linear(x, m.a), targets, weight, reduction="none", label_smoothing=0.1)


MASK = torch.tensor([[1, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 1], [1, 1, 1, 1]]).bool()
WAYS = {
    "writes in place": overwritten,
    "a raw position table": lambda m, x: (x[:, None] + m.a).tanh(),
    "a class token": lambda m, x: torch.cat([m.a[:1].expand(6, 4), x], 1),
    "a penalty": lambda m, x: F.linear(x, m.a) + m.a.square().sum(),
    "rearranged": lambda m, x: F.pad(F.linear(x, m.a).roll(1, 1).flip(0)[:, [0, 0, 2]].repeat(1, 2), (1, 0)),
    "a small written-out norm": lambda m, x: (z := F.linear(x, m.a) / 1e4) * z.pow(2).mean(1, keepdim=True).rsqrt(),
    "written-out attention": lambda m, x: ((z := F.linear(x, m.a).view(2, 3, 4)) @ z.mT).softmax(2) @ z,
    "an added product": lambda m, x: torch.baddbmm(m.a[0, 0], *[F.linear(x, m.a).view(6, 2, 2)] * 2, beta=2, alpha=3),
    "an einsum": lambda m, x: torch.einsum("bi,oi->bo", x, m.a.tanh()),
    "average pools": lambda m, x: F.avg_pool2d(
        F.adaptive_avg_pool2d(F.linear(x, m.a).view(6, 1, 4, 1), (2, 1)), (2, 1)
    ),
    "softmax": lambda m, x: F.linear(x, m.a).softmax(1),
    "cross-entropy": cross_entropy,
    "squared error": lambda m, x: F.mse_loss(F.linear(x, m.a), x, reduction="none"),
    "a frozen layer": lambda m, x: F.linear(F.linear(x, m.a), torch.arange(8.0).view(2, 4).to(x)),
}
ATTENTIONS = [
    {"is_causal": True},
    {"attn_mask": MASK, "scale": 2.0},
    {"attn_mask": MASK.double()},
    {"enable_gqa": True},
]


@pytest.mark.parametrize(
    "case", [*WAYS, *ATTENTIONS], ids=lambda case: case if isinstance(case, str) else next(iter(case))
)
def test_a_rule_with_a_probe_for_every_unit_gives_the_gradient(case):
    if isinstance(case, str):
        model = Function(WAYS[case], a=(4, 4))
    else:
        model = Function(lambda m, x: attention(m, x, **case), a=(12, 1))
    x = torch.randn(6, 4).double()
    found, notices = estimate(model.double(), each_example, x, 16)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        each_example(model, x).mean().backward()
    torch.testing.assert_close(found["a"], model.a.grad, rtol=1e-3, atol=1e-4)
    assert not notices


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss])
def test_targets_in_the_millions_do_not_round_the_probes_away(loss):
    def priced(model, x):
        return loss(model(x) * 1e5 + 1e6, x[:, :3] * 1e5 + 1e6, reduction="none")

    assert min(cosines(mlp(), priced, torch.randn(32, 6), 16, sigma=0.01).values()) > 0.99


NEAR_THE_EDGE = {
    "log1p": lambda z: -torch.log1p(-z.sigmoid()),
    "logit": lambda z: z.sigmoid().logit(),
    "a tiny probability": lambda z: (-8 * z).sigmoid().log(),
    "a clamped probability": lambda z: (1 - z.sigmoid().clamp(1e-7, 1 - 1e-7)).log(),
    "acos": lambda z: (z / 2).tanh().acos(),
    "xlogy": lambda z: torch.xlogy(torch.ones_like(z), (-3 * z).sigmoid()),
    "lgamma": lambda z: (-z).sigmoid().lgamma(),
    "an exponent near 0": lambda z: 2 ** (z - 6),
    "a high power": lambda z: z.sigmoid() ** 1000,
    "small corners": lambda z: (z * 1e-5).relu().abs() * 1e5,
    "a small Huber loss": lambda z: F.smooth_l1_loss(z * 1e-4, torch.zeros_like(z), reduction="none", beta=1e-5),
    "a large constant": lambda z: torch.lerp(1e6 - z, torch.full_like(z, 1e6), 0.5),
}


@pytest.mark.parametrize("name", NEAR_THE_EDGE)
@pytest.mark.parametrize("z", [6.0, 11.0])
def test_the_gradient_is_right_where_a_function_bends_within_sigma(name, z):
    model, x = nn.Linear(1, 1), torch.zeros(4, 1)
    model.bias.detach().fill_(z)
    NEAR_THE_EDGE[name](model(x)).mean().backward()
    found = gradients(model, lambda model, x: NEAR_THE_EDGE[name](model(x)), x)
    assert found[1].item() == pytest.approx(model.bias.grad.item(), rel=0.02)


@pytest.mark.parametrize("size", [1e-5, 1, 1e5])
@pytest.mark.parametrize("norm", [nn.LayerNorm((3, 2)), nn.RMSNorm(2), nn.BatchNorm1d(3), nn.GroupNorm(1, 3)], ids=str)
def test_a_norm_passes_the_gradient_on_whatever_the_sizes_of_its_rows(norm, size):
    def loss(model, x):
        return (norm(model(x).view(-1, 3, 2) * scales) * x.view(-1, 3, 2)).sum((1, 2))

    norm.requires_grad_(False).weight.normal_()
    model, x, scales = nn.Linear(6, 6), torch.randn(4, 6), size * torch.tensor([1e-2, 1, 1, 1e2]).view(4, 1, 1)
    found = gradients(model, loss, x)[0]
    loss(model, x).mean().backward()
    assert (found - model.weight.grad).norm() < 0.01 * model.weight.grad.norm()


def test_a_scale_that_starts_at_zero_is_not_taken_for_a_dead_unit():
    model = Function(lambda m, x: F.linear(F.linear(x, m.a) * m.scale, m.b), a=(16, 4), scale=(16,), b=(16, 16))
    model.scale.detach().zero_()
    found, _ = estimate(model, each_example, torch.randn(6, 4), 1)
    assert found["scale"].all()


def test_a_gpus_kind_of_dropout_keeps_its_mask():
    masks = []

    def dropped(m, x):
        out, mask = torch.native_dropout(F.linear(x, m.a), 0.5, True)
        masks.append(mask)
        return out

    x = torch.randn(6, 4)
    found, _ = estimate(Function(dropped, a=(3, 4)).double(), lambda m, x: m(x).sum(1), x.double(), 4)
    torch.testing.assert_close(found["a"].float(), 2 * masks[0].float().T @ x / 6)


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.cumsum(1), "cumsum"),
        (lambda x: x.unfold(1, 2, 1).sum(2)[:, [0, 1, 2, 0]], "unfold"),
        (lambda x: x * (x > 0), "gt"),
        (lambda x: x if x.requires_grad else torch.from_numpy(x.numpy().copy()), "numpy"),
    ],
)
def test_a_call_with_no_rule_is_named_and_the_gradient_still_gets_past_it(function, named):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), Through(function), nn.Linear(4, 2))
    found, notices = misses(model, each_example, torch.randn(6, 4), 16)
    assert max(found.values()) < 1e-3
    assert f"2.weight, 2.bias, as there is no local rule for {named}" in notices


def test_a_black_box_loss_reruns_only_the_final_norm_and_the_head():
    def loss(model, windows):
        logits = model(windows[:, :-1])
        return logits.logsumexp(2) - logits.gather(2, windows[:, 1:, None]).squeeze(2)

    model, _, batch = problem("built-in")
    for part in (model.head, model.blocks[1]):  # The gradient must get past frozen layers too.
        part.requires_grad_(False)
    trainer = es.Trainer(es.ActivityES(model, probes=4), loss)
    trainer.prepare(batch)
    (full,) = trainer.engine._full
    assert [full.layer, full.entry] == trainer.engine._sweep._tape.layers[-2:]
    assert not full.plan.is_loop
    found, _ = misses(model, loss, batch, 16)
    assert found["blocks.0.feedforward.1.weight"] < 0.3


def test_a_long_chain_of_wide_layers_gets_full_probes_on_the_way():
    layers = [part for _ in range(8) for part in (nn.Linear(64, 64), nn.Tanh())]
    trainer = es.Trainer(es.ActivityES(nn.Sequential(*layers), probes=2), each_example)
    trainer.prepare(torch.randn(8, 64))
    assert list(trainer.engine._plan.layers) == [0, 1, 2, 3, 4, 5]


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements, self.names = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func.__name__)
        self.elements += result.numel() if isinstance(result, torch.Tensor) and not func.is_view else 0
        return result


def test_the_work_is_linear_in_the_depth_and_has_no_backward_kernel():
    def counted(depth):
        model, _ = for_text(f"transformer:width=8,depth={depth},heads=1,context=4")
        trainer = es.Trainer(es.ActivityES(model, damping=0), next_byte_loss)
        trainer.prepare(batch := torch.randint(32, (2, 5)))
        with Counter() as counter:
            trainer.step(batch)
        assert not [name for name in counter.names if "backward" in name]
        return counter.elements

    two, four, six = map(counted, (2, 4, 6))
    assert 0 < six - four <= 1.01 * (four - two)


@pytest.mark.parametrize("width", [1, 3])
def test_the_fusable_scores_are_the_plain_ones(width, monkeypatch):
    monkeypatch.setattr(scores, "compile_function", lambda function, *_: lambda *tensors: [function(*tensors)])
    tensors = torch.randn(5, 7, width), torch.randn(7, width, 6), torch.randn(5, 6)
    torch.testing.assert_close(scores.Scorer(None, None, True)._compiled_scores(*tensors), scores._scores(*tensors))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.xdist_group("inductor")
def test_compiled_probes_give_the_plain_estimate(device):
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(device)
    batch = [part.to(device) for part in classification()]

    def stepped(compile):
        trainer = es.Trainer(es.ActivityES(copy.deepcopy(model), optimizer="sgd", lr=1), errors, compile=compile)
        trainer.step(batch)
        assert not trainer._notified
        return trainer.strategy.mean

    torch.testing.assert_close(stepped(True), stepped(False))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_rules_approach_the_gradient_on_a_gpu(name, precision):
    model, loss, batch = problem(name)
    found = cosines(model.cuda(), loss, to_device(batch, torch.device("cuda")), 16, precision=precision)
    assert min(found.values()) > 0.9


def test_shared_scores_give_the_bits_of_a_lone_worker(monkeypatch):
    monkeypatch.setitem(scores._TILE, "cpu", 64)
    start, loss, batch = problem("built-in")
    shared = []

    def in_reverse(work):
        shared.append(len(work.costs))
        parts = [torch.from_numpy(work.run(range(job, job + 1)).numbers) for job in reversed(range(len(work.costs)))]
        assert [len(part) for part in reversed(parts)] == list(work.edges[1:] - work.edges[:-1])
        return torch.cat(parts[::-1]).numpy()

    def gradients(exchange):
        engine = es.Trainer(es.ActivityES(start), loss).engine
        engine.work(engine.ask(), batch)
        engine.follow_up(Gathered(torch.empty(0).numpy()), exchange)
        return [each.gradient for each in engine._estimates]

    assert all(map(torch.equal, gradients(None), gradients(in_reverse)))
    assert len(shared) > 2
    assert min(shared) > 1


def test_a_saved_state_brings_its_estimator():
    def trainer(**options):
        torch.manual_seed(0)
        return es.Trainer(es.ActivityES(mlp(), probes=2, **options), errors)

    first = trainer(estimator="full")
    first.step(classification(0))
    second = trainer()
    second.load_state_dict(first.state_dict())
    for each in (first, second):
        each.step(classification(1))
    assert same(first.strategy.space.module, second.strategy.space.module)
    with pytest.raises(es.InputError, match='estimator="full", not "local"'):
        trainer(estimator="local").load_state_dict(first.state_dict())
    assert pickle.loads(pickle.dumps(trainer().strategy)).settings()["estimator"] == "local"
