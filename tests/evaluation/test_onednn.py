"""oneDNN's products give the losses that torch's own give."""

import pytest
import torch
from torch import nn

import es
from es.evaluation import onednn
from tests.support import Function, probe

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


def frozen_base():
    return nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4).requires_grad_(False))


MODELS = {
    "linear": lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4)),
    "transposed, on a strided input": lambda: Function(lambda self, x: (x * self.a)[..., ::2] @ self.b, a=6, b=(3, 4)),
    "frozen": frozen_base,
    "recurrent": lambda: nn.LSTM(6, 5, 2),
}


@pytest.fixture
def products(monkeypatch):
    """Even tiny products go to oneDNN. Lists their weights."""
    seen, linear = [], onednn.linear
    monkeypatch.setattr(onednn, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(onednn, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(onednn, "linear", lambda x, weight: seen.append(weight) or linear(x, weight))
    return seen


def check(model, compile=False):
    strategy, x = es.OpenES(model, population=8, sigma=0.1), torch.randn(3, 2, 6)
    trainer = es.Trainer(strategy, probe, chunk_size=4, compile=compile)
    plain = es.Trainer(strategy, lambda model, x: probe(model, x).item())
    population = strategy.ask()
    torch.testing.assert_close(trainer.evaluate(population, x), plain.evaluate(population, x), rtol=1e-4, atol=1e-4)
    assert not trainer._notified


@pytest.mark.parametrize("name", MODELS)
def test_members_have_their_true_losses(name, products):
    model = MODELS[name]()
    check(model)
    assert {weight.numel() for weight in products} == {p.numel() for p in model.parameters() if p.ndim == 2}


def test_inductor_compiles_them(products):
    check(frozen_base(), compile=True)
    assert products


def test_other_precisions_are_left_to_torch(products):
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    assert onednn.pays(x, weight)
    assert not onednn.pays(x.double(), weight.double())
    with torch.autocast("cpu", torch.bfloat16):
        assert not onednn.pays(x, weight)
