"""Every low-rank rule against materialised members. An empty notice means that nothing took a slower path."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from tests.support import Function, against_members

RANKS = st.integers(1, 3)
SIZE = st.integers(1, 9)


class Gain(nn.Module):
    """Makes the next layer's input differ between members."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.1))

    def forward(self, x):
        return x * self.gain


def after(layer, batched):
    return nn.Sequential(Gain(), layer) if batched else layer


@given(SIZE, SIZE, st.lists(st.integers(1, 4), max_size=3), st.booleans(), st.booleans(), RANKS, st.integers(1, 8))
def test_linear(inputs, outputs, rows, bias, batched, rank, chunk_size):
    model = after(nn.Linear(inputs, outputs, bias), batched)
    assert against_members(model, torch.randn(*rows, inputs), rank=rank, chunk_size=chunk_size) == ""


PRODUCTS = {
    "x @ w": lambda m, x: x @ m.w,
    "x @ v.T": lambda m, x: x @ m.v.T,
    "square transpose": lambda m, x: x @ m.square.t() + x @ m.square.transpose(0, 0) + x @ m.square.permute(1, 0),
    "v @ x.T": lambda m, x: (m.v @ x.T).view(-1),
    "v @ stack": lambda m, x: torch.matmul(m.v, x.view(2, 5, 2)),
    "v @ vector": lambda m, x: m.v @ x[0] + torch.mv(m.v, x[1]),
    "vector @ w": lambda m, x: x[0] @ m.w,
    "mm": lambda m, x: torch.mm(x, m.w) + x.mm(mat2=m.v.mT),
    "addmm": lambda m, x: torch.addmm(m.b, x, m.w),
    "addmm, scaled": lambda m, x: torch.addmm(m.b, x, m.w, beta=0.5, alpha=-2),
    "addmm, matrix offset": lambda m, x: x[:, :3].addmm(x, m.w),
    "addmm, weight first": lambda m, x: torch.addmm(m.b[:, None], m.v, x.T),
    "linear, by name": lambda m, x: F.linear(input=x, weight=m.v, bias=m.b),
    "linear, scalar bias": lambda m, x: F.linear(x, m.v, m.b[0]),
    "linear, no rows": lambda m, x: F.linear(x[:0], m.v).sum() + m.b,
    "data and to": lambda m, x: F.linear(x.to(m.v), m.v.data.to(x.dtype).detach().contiguous()),
    "split": lambda m, x: torch.cat([F.linear(x, part) for part in m.square.split([2, 3])], 1),
    "chunk of columns": lambda m, x: torch.cat([x @ part for part in m.square.chunk(2, dim=1)][::-1], 1),
    "split with an empty part": lambda m, x: torch.cat([x @ part for part in m.square.split([0, 5, 0], -1)], 1),
    "views of views": lambda m, x: x @ m.square.T[:, 1:4] + x[:, :1] @ m.w[None, 2] + x @ m.v[None][0].T,
    "slices": lambda m, x: x[:, :2] @ m.square[1::2, 2:] + F.linear(x, m.square[2:]),
    "shape only": lambda m, x: x @ m.w * m.w.shape[0] / m.w.size(1) + m.w.new_ones(len(m.v)),
    "used twice": lambda m, x: torch.tanh(x @ m.square) @ m.square,
}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, batched):
    model = after(Function(PRODUCTS[name], w=(5, 3), v=(3, 5), b=(3,), square=(5, 5)), batched)
    assert against_members(model, torch.randn(4, 5), rank=1 + batched) == ""


@given(
    st.integers(2, 20), SIZE, st.lists(st.integers(1, 4), max_size=3), RANKS, st.sampled_from([torch.int32, torch.long])
)
def test_embedding(words, width, shape, rank, dtype):
    model = nn.Embedding(words, width, padding_idx=0)
    assert against_members(model, torch.randint(1, words, shape, dtype=dtype), rank=rank) == ""


def test_embedding_of_tokens_that_members_choose():
    model = Function(lambda m, x: F.embedding((x @ m.table.T).argmax(-1), m.table), table=(30, 4))
    assert against_members(model, torch.randn(3, 9, 4)) == ""


@st.composite
def convolutions(draw, kinds):
    dimensions = draw(st.integers(1, 3))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dimensions))

    transposed = kinds == "ConvTranspose"
    groups = 1 if transposed else draw(st.integers(1, 3))
    options = {"stride": each(1, 2), "padding": each(0, 2), "dilation": each(1, 2), "bias": draw(st.booleans())}
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in options["stride"])
    elif draw(st.integers(0, 3)) == 0:
        options |= {"stride": 1, "padding": draw(st.sampled_from(["same", "valid"]))}
    channels = groups * draw(st.integers(1, 8)), groups * draw(st.integers(1, 3))
    layer = getattr(nn, f"{kinds}{dimensions}d")(*channels, each(1, 3), groups=groups, **options)
    x = torch.randn(*draw(st.sampled_from([(), (1,), (3,)])), channels[0], *each(5, 7))
    if dimensions == 2 and x.ndim == 4 and draw(st.booleans()):
        layer, x = layer.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    return layer, x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kinds", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("batched", [False, True])
@given(data=st.data(), rank=RANKS, chunk_size=st.integers(1, 4))
def test_convolution(kinds, batched, data, rank, chunk_size):
    layer, x = data.draw(convolutions(kinds))
    assert against_members(after(layer, batched), x, rank=rank, chunk_size=chunk_size) == ""


def test_a_convolutions_output_can_be_viewed_and_changed_in_place():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.ReLU(inplace=True), nn.Conv2d(4, 3, 3)
    )
    model[0].bias.requires_grad_(False)
    assert against_members(model, torch.randn(3, 2, 6, 6), lambda m, x: m(x).view(3, -1).sin()) == ""


@given(
    st.sampled_from([(), (2,), (2, 3), (1, 3), (2, 1, 3)]),
    st.sampled_from(["none", "causal", "square", "full", "learned"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_scaled_dot_product_attention(batch, mask, perturbed):
    assume(any(perturbed) or mask == "learned")
    masks = {"square": torch.ones(4, 4, dtype=torch.bool).triu(), "full": torch.randn(*batch, 4, 4).double()}

    def forward(m, x):
        q, k, v = (x[i] * m.gain if perturbed[i] else x[i] for i in range(3))
        chosen = m.offsets.expand(4, 4) if mask == "learned" else masks.get(mask)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=chosen, is_causal=mask == "causal", scale=0.7)

    assert against_members(Function(forward, gain=(6,), offsets=(4,)), torch.randn(3, *batch, 4, 6)) == ""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("kind", ["self", "cross", "all differ", "other widths"])
def test_multihead_attention(kind, need_weights, training):
    widths = {"kdim": 3, "vdim": 3} if kind == "other widths" else {}
    model = nn.MultiheadAttention(8, 2, batch_first=True, **widths).train(training)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])

    def loss(m, x):
        key = {"self": x, "other widths": x[..., :3]}.get(kind, x.flip(1))
        value = key * 2 if kind == "all differ" else key
        return m(x, key, value, key_padding_mask=padding, need_weights=need_weights)[0].sin()

    assert against_members(model, torch.randn(2, 5, 8), loss) == ""


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_transformer(training):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).train(training)
    assert against_members(model, torch.randn(2, 5, 8), lambda m, x: m(x, x[:, :3], tgt_is_causal=False).sin()) == ""


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("kind", ["plain", "ignored", "smoothed", "weighted", "soft", "sequence", "single"])
def test_cross_entropy(kind, reduction):
    labels = torch.tensor([0, 2, 1, 2])

    def loss(m, x):
        logits = m(x)
        arguments = {
            "plain": (logits, labels, {}),
            "ignored": (logits, labels, {"ignore_index": 2}),
            "smoothed": (logits, labels, {"label_smoothing": 0.2, "ignore_index": 0}),
            "weighted": (logits, labels, {"weight": x[0, :3].abs()}),
            "soft": (logits, x[:, :3].softmax(1), {}),
            "sequence": (logits.view(2, 2, 3).mT, labels.view(2, 2), {}),
            "single": (logits[0], labels[1], {}),
        }[kind]
        return F.cross_entropy(*arguments[:2], reduction=reduction, **arguments[2])

    assert against_members(nn.Linear(5, 3), torch.randn(4, 5), loss) == ""
