"""Recurrent layers and cells against materialised members. An empty notice means that nothing took a slower path."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, rnn

import es
from es.core.batches import tensors_in
from es.evaluation.vmap.batched import WriteGuard
from tests.support import against_members

pytestmark = pytest.mark.filterwarnings("error", "ignore:LSTM with projections is not supported with oneDNN")

NOISES = st.sampled_from([{}, {"rank": 2}, {"noise": "dense"}])
LAYERS = [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {}), (nn.RNN, {"nonlinearity": "relu"})]
CELLS = [(nn.LSTMCell, {}), (nn.GRUCell, {}), (nn.RNNCell, {}), (nn.RNNCell, {"nonlinearity": "relu"})]


class Holder(nn.Module):
    """A layer, and a gain with which its input or its state can be made to differ between members."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.gain = nn.Parameter(torch.tensor(1.1))


def summary(model, *results):
    """Notices a change in any element or in their order, and differs between members even if all else is frozen."""
    values = torch.cat([tensor.reshape(-1) for tensor in tensors_in(results)])
    return torch.sin(values + torch.arange(len(values))).sum() + model.gain


def freeze_some(draw, layer):
    kind = draw(st.sampled_from(["none", "some", "all"]))
    for parameter in layer.parameters():
        parameter.requires_grad_(kind == "none" or (kind == "some" and draw(st.booleans())))


def first_state(model, given, shapes):
    if given == "no":
        return None
    parts = [torch.randn(shape, generator=torch.Generator().manual_seed(1)).double() for shape in shapes]
    if given == "by member":
        parts[0] = parts[0] * model.gain
    return tuple(parts) if len(parts) == 2 else parts[0]


@pytest.mark.parametrize(("kind", "options"), LAYERS)
@settings(max_examples=15)
@given(data=st.data(), noise=NOISES, chunk_size=st.sampled_from([1, 3, 8]))
def test_layers(kind, options, data, noise, chunk_size):
    draw = data.draw
    depth = draw(st.integers(1, 2))
    switches = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    layer = kind(3, 4, depth, **switches, **options)
    freeze_some(draw, layer)
    form = draw(st.sampled_from(["padded", "single", "packed", "sorted"]))
    given = draw(st.sampled_from(["no", "shared", "by member"]))
    varies = draw(st.booleans())
    steps = draw(st.sampled_from([1, 5, 9]))
    lengths = [draw(st.integers(1, steps)) for _ in range(3)]
    rows = () if form == "single" else (3,)
    widths = [layer.proj_size or 4, 4] if kind is nn.LSTM else [4]
    shapes = [(depth * (1 + layer.bidirectional), *rows, width) for width in widths]

    def loss(model, x):
        x = x * model.gain if varies else x
        x = x.transpose(0, 1) if layer.batch_first and rows else x
        if form == "packed":
            x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
        elif form == "sorted":
            x = rnn.pack_padded_sequence(x, sorted(lengths, reverse=True), layer.batch_first)
        out, state = model.layer(x, first_state(model, given, shapes))
        if form in ("packed", "sorted"):
            out = rnn.pad_packed_sequence(out, layer.batch_first, padding_value=0.5, total_length=steps)
        return summary(model, out, state)

    assert against_members(Holder(layer), torch.randn(steps, *rows, 3), loss, chunk_size=chunk_size, **noise) == ""


@pytest.mark.parametrize(("kind", "options"), CELLS)
@settings(max_examples=8)
@given(data=st.data(), noise=NOISES, bias=st.booleans(), rows=st.sampled_from([(), (1,), (3,)]))
def test_cells(kind, options, data, noise, bias, rows):
    cell = kind(3, 4, bias, **options)
    freeze_some(data.draw, cell)
    given = data.draw(st.sampled_from(["no", "shared", "by member"]))

    def loss(model, x):
        state = first_state(model, given, [(*rows, 4)] * (2 if kind is nn.LSTMCell else 1))
        state = model.layer(x[0], state)
        return summary(model, model.layer(x[1] * model.gain, state))

    assert against_members(Holder(cell), torch.randn(2, *rows, 3), loss, **noise) == ""


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("training", [False, True])
def test_every_member_has_the_dropout_mask_of_a_plain_call(kind, training):
    def loss(model, x):
        torch.manual_seed(3)
        return summary(model, model.layer(x))

    model = Holder(kind(3, 4, 3, dropout=0.5, bidirectional=True)).train(training)
    assert against_members(model, torch.randn(4, 2, 3), loss) == ""


@pytest.mark.parametrize("dim", [0, 1, None])
def test_a_layer_with_weight_norm(dim):
    layer = nn.LSTM(3, 4)
    for name in ("weight_ih_l0", "weight_hh_l0"):
        parametrizations.weight_norm(layer, name, dim)
    with torch.no_grad():
        layer.double()  # It keeps the normalised weights, which can be copied only if they have no history.
        assert against_members(layer, torch.randn(5, 2, 3), rank=2) == ""


def test_weights_that_lie_side_by_side_as_cudnn_keeps_them():
    layer = nn.GRU(3, 4, 2).double()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(layer.parameters()).detach(), layer.parameters())
    strategy = es.OpenES(layer, population=8, sigma=0.1)
    assert len({weight.untyped_storage().data_ptr() for weight in layer.parameters()}) == 1
    trainer = es.Trainer(strategy, lambda model, x: model(x)[0].sum())
    assert trainer.prepare(torch.randn(5, 2, 3).double()) > 1


@pytest.mark.parametrize(("kind", "options"), LAYERS[:4])
@pytest.mark.parametrize("noise", ["lowrank", "dense"])
def test_autocast_stays_batched_and_close(kind, options, noise):
    model = nn.Sequential(nn.Linear(3, 3), kind(3, 4, 2, **options))
    strategy = es.OpenES(model, population=8, sigma=0.3, noise=noise)
    x = torch.randn(5, 2, 3)
    found = []
    for precision in ("float32", "bfloat16"):
        trainer = es.Trainer(strategy, lambda model, x: model(x)[0].float().square(), precision=precision)
        found.append(trainer.evaluate(strategy.ask(), x))
        assert not trainer._notified
    torch.testing.assert_close(*found, rtol=0.05, atol=0)
    assert not torch.equal(*found)


def test_the_trial_call_does_not_move_the_weights_for_cudnn(monkeypatch):
    layer = nn.LSTM(3, 4)
    space = es.OpenES(layer).space
    calls = []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: calls.append(self))
    WriteGuard(space).audit(lambda: layer.flatten_parameters())
    assert not calls
    layer.flatten_parameters()
    assert calls == [layer]
