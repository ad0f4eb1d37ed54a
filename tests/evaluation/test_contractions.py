"""`einsum`, stacks of matrices and weight norm against materialised members, and all later rules when traced."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import es
from es.evaluation.vmap import batched
from es.evaluation.vmap.chunk import Survey, without_vmap_warnings
from tests.evaluation.test_compile import Pair
from tests.evaluation.test_rules import after
from tests.support import Function, against_members, probe

pytestmark = pytest.mark.filterwarnings("error", "ignore:`torch.nn.utils.weight_norm` is deprecated")

NOISES = [{}, {"rank": 2}, {"noise": "dense"}]


@given(st.data(), st.booleans(), st.integers(1, 2))
def test_any_einsum_of_two(data, varies, rank):
    sizes = {label: data.draw(st.sampled_from([2, 3, 1])) for label in "abcd"} | {"t": 33}
    weights = data.draw(st.permutations("abcd"))[: data.draw(st.integers(2, 4))]
    inputs = data.draw(st.lists(st.sampled_from("tabcd"), max_size=4, unique=True))
    output = data.draw(st.lists(st.sampled_from(sorted({*weights, *inputs})), unique=True))
    equation = f"{''.join(inputs)},{''.join(weights)}->{''.join(output)}"
    model = Function(lambda m, x: torch.einsum(equation, x, m.w), w=[sizes[label] for label in weights])
    assert against_members(after(model, varies), torch.randn([sizes[label] for label in inputs]), rank=rank) == ""


# x is [3 experts, rows, 5]. The stack w is [3, 5, 4], and v is [3, 4, 5].
USES = {
    "einsum, weight first": lambda m, x: torch.einsum("oi, eti -> teo", m.matrix, x),
    "einsum, implicit": lambda m, x: torch.einsum("eti,Oi", x, m.matrix),
    "einsum, ellipsis": lambda m, x: torch.einsum("...i,oi->...o", [x, m.matrix]),
    "einsum, numbered": lambda m, x: torch.einsum(x, [..., 0], m.matrix.T, [0, 1], [..., 1]),
    "einsum, stretched": lambda m, x: torch.einsum("eti,eio->eto", x[:1], m.w),
    "einsum, own rows": lambda m, x: torch.einsum("eti,eoi->toe", x, m.v),
    "einsum, same rows": lambda m, x: torch.einsum("ti,eio->teo", x[0], m.w),
    "einsum, summed": lambda m, x: torch.einsum("eti,eio->to", x, m.w),
    "bmm": lambda m, x: torch.bmm(x, m.w).view(-1).relu_(),
    "bmm, transposed": lambda m, x: x.bmm(mat2=m.v.transpose(1, 2)) + x @ m.v.mT + x @ m.v.detach().permute(0, 2, 1),
    "bmm, weight first": lambda m, x: torch.bmm(m.v, x.mT),
    "baddbmm": lambda m, x: torch.baddbmm(x[..., :4], x, m.w),
    "matmul, broadcast": lambda m, x: x.unsqueeze(1) @ m.w + x[0] @ m.w,
    "matmul, vector": lambda m, x: m.v @ x[0, 0] + x[1, 0] @ m.w,
    "some experts": lambda m, x: x[1:] @ m.w[1:] + x[:2] @ m.w[::2] + x[:1] @ m.w[:1],
    "linear of one": lambda m, x: F.linear(x, m.v[1], m.biases[1]),
    "matmul of one": lambda m, x: x @ m.w[-1] + x @ m.v[0].T + x[..., 1:] @ m.w[torch.tensor(1), 1:],
    "mm of one": lambda m, x: torch.addmm(m.biases[0], x[0], m.w[0]) + x[1].mm(m.v[2].t()),
    "loop": lambda m, x: torch.stack([rows @ w + b for rows, w, b in zip(x, m.w, m.biases, strict=True)]),
    "split": lambda m, x: torch.mul(*(x @ half for half in m.w.chunk(2, -1))) + x[:1] @ m.w.split(1)[2][..., :2],
    "across the experts": lambda m, x: F.linear(x, m.v[:, 1]) + x @ m.w[..., 2].T,
    "halves": lambda m, x: (x @ m.w[..., :2]) * (x @ m.w[..., 2:]),
    "one, read directly": lambda m, x: x.sum() * m.w[1].sin(),
}
SHAPES = {"w": (3, 5, 4), "v": (3, 4, 5), "matrix": (4, 5), "biases": (3, 4)}


@pytest.mark.parametrize(("noise", "rows", "varies"), [({}, 2, False), ({"rank": 2}, 2, True), ({"rank": 2}, 16, True)])
@pytest.mark.parametrize("name", USES)
def test_stacks(name, noise, rows, varies):
    model = after(Function(USES[name], **SHAPES), varies)
    assert against_members(model, torch.randn(3, rows, 5), **noise) == ""


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("equation", ["eti,eio->eto", "eti,eio->toe"])
def test_a_large_stack_with_many_rows_an_expert(equation, varies):
    model = Function(lambda m, x: torch.einsum(equation, x, m.w), w=(3, 2, 70))
    assert against_members(after(model, varies), torch.randn(3, 16, 2), rank=2) == ""


@pytest.mark.parametrize("frozen", [False, True])
def test_stacks_with_dense_noise_or_none(frozen):
    def forward(m, x):
        return torch.cat([use(m, x).flatten() for use in USES.values()])

    model = after(Function(forward, **SHAPES).requires_grad_(not frozen), True)
    assert against_members(model, torch.randn(3, 2, 5), noise="lowrank" if frozen else "dense") == ""


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: x @ m.w[x.sum((1, 2)).argsort()],
        lambda m, x: x @ m.w[(x @ m.matrix.T)[0, 0, :3].argsort()],
        lambda m, x: torch.einsum("eii,eti->t", m.w[:, :4], x[..., :4]),
        lambda m, x: torch.einsum("eti,eio,eo->t", x, m.w, m.biases),
        lambda m, x: m.w @ m.v,
        lambda m, x: m.w[1:].mT.sin(),
    ],
)
def test_other_uses_of_a_stack_are_copied_and_named(use):
    assert "copied for each member" in against_members(Function(use, **SHAPES), torch.randn(3, 2, 5))


@pytest.mark.parametrize("rows", [2, 32])
def test_a_large_stack_is_never_copied_whole(rows):
    model = Function(lambda m, x: torch.bmm(x, m.w), w=(8, 160, 160))
    population = es.OpenES(model, population=4).ask()
    survey = Survey(measures=True)
    with torch.no_grad():
        batched.batched_losses(population, range(4), lambda: model(torch.ones(8, rows, 160)), torch.mean, survey)
    assert not survey.copied
    assert survey.member_bytes == 4 * max(160 * 160, 8 * rows * 160)  # one expert's noise, or the output


NORMALISED = {
    "linear": lambda: (nn.Linear(4, 3), torch.randn(2, 5, 4)),
    "one input": lambda: (nn.Linear(1, 3), torch.randn(2, 1)),
    "convolution": lambda: (nn.Conv1d(4, 6, 3, stride=2, groups=2), torch.randn(2, 4, 7)),
    "one image": lambda: (nn.Conv2d(2, 3, 2, bias=False), torch.randn(2, 4, 4)),
    "transposed": lambda: (nn.ConvTranspose1d(4, 3, 2, stride=2), torch.randn(2, 4, 5)),
}


@given(
    st.sampled_from(list(NORMALISED)),
    st.sampled_from([parametrizations.weight_norm, nn.utils.weight_norm]),
    st.sampled_from([0, 1, None]),
    st.sampled_from(NOISES),
    st.sampled_from([None, None, "v", "g"]),
    st.booleans(),
)
def test_weight_norm(name, wrap, dim, noise, frozen, varies):
    layer, x = NORMALISED[name]()
    with torch.no_grad():  # The older form keeps the weight, which can be copied only if it has no history.
        wrap(layer, dim=dim)
    *_, g, v = layer.parameters()
    g.requires_grad_(frozen != "g")
    v.requires_grad_(frozen != "v")
    assert against_members(after(layer, varies), x, **noise) == ""


def test_other_uses_of_a_normalised_weight_are_copied_and_named():
    def changed(model, x):
        weight = model.weight
        weight.mul_(2)
        return F.linear(x, weight).sin()

    layer = parametrizations.weight_norm(nn.Linear(4, 3))
    assert "original1 (in mul_)" in against_members(layer, torch.randn(2, 4), changed)
    by_tap = parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=2)
    assert "original1 (in conv1d)" in against_members(by_tap, torch.randn(2, 2, 6))


MODELS = {
    "lstm": lambda: (nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(3, 2, 3)),
    "gru cell": lambda: (nn.GRUCell(3, 4), torch.randn(2, 3)),
    "bmm": lambda: (Function(USES["bmm, transposed"], **SHAPES), torch.randn(3, 2, 5)),
    "many rows": lambda: (Function(USES["bmm"], w=(3, 5, 130)), torch.randn(3, 32, 5)),
    "loop": lambda: (Function(USES["loop"], **SHAPES), torch.randn(3, 2, 5)),
    "einsum": lambda: (Function(USES["einsum, ellipsis"], **SHAPES), torch.randn(3, 2, 5)),
    "weight norm": lambda: (parametrizations.weight_norm(nn.Linear(5, 4)), torch.randn(3, 5)),
}


def chunk_losses(model, x, population):
    with torch.no_grad(), without_vmap_warnings():
        return batched.batched_losses(population, range(4), lambda: probe(model, x), torch.mean)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_close(name, autocast):
    model, x = MODELS[name]()
    model.bfloat16().float()

    def outputs(x):
        population = es.OpenES(model, population=4, sigma=0.1).ask()
        with torch.no_grad():
            return batched.batched_losses(population, range(4), lambda: model(x)[0], torch.Tensor.float)

    expected = outputs(x)
    with torch.autocast("cpu", enabled=autocast):
        dtype = torch.float32 if autocast else torch.bfloat16
        model.to(dtype)
        found = outputs(x.to(dtype))
    assert 0 < (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_a_trace_holds_for_another_batch(name, traced_only):
    model, x = MODELS[name]()
    pair = Pair(model, probe, chunk_size=4, sigma=0.1)
    pair.check(x, tolerance=1e-4)
    pair.check(x + 1, tolerance=1e-4)
    assert pair.is_compiled
    assert not pair.was_traced_anew
