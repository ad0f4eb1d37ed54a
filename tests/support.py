"""Small models and the comparison of the fast path with materialised members."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import es


class Function(nn.Module):
    """`forward(self, x)` around parameters of the given shapes."""

    def __init__(self, forward, **shapes):
        super().__init__()
        self.function = forward
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.function(self, x)


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def classification(step=0, rows=8):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(step))
    return x, x[:, :3].argmax(1)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def probe(model, x):
    """A loss that notices a change in any element of the output, or in their order."""
    out = model(x)
    out = out[0] if isinstance(out, tuple) else out
    return torch.sin(out.reshape(-1) + torch.arange(out.numel(), device=out.device)).sum()


def same(first, second):
    """Whether two modules or state dicts hold the same bits."""
    first, second = (item.state_dict() if isinstance(item, nn.Module) else item for item in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def against_members(model, batch, loss=probe, *, chunk_size=3, **options):
    """Check every member's loss against a copy of the model that holds its weights. Returns what the user is told."""
    model = model.double()
    if isinstance(batch, torch.Tensor) and batch.is_floating_point():
        batch = batch.double()
    twin, before = copy.deepcopy(model), copy.deepcopy(dict(model.named_parameters()))
    strategy = es.OpenES(model, population=8, sigma=0.1, **options)
    trainer = es.Trainer(strategy, loss, chunk_size=chunk_size)
    population = strategy.ask()
    losses = trainer.evaluate(population, batch)
    expected = []
    for member in population:
        one = copy.deepcopy(twin)
        one.load_state_dict(member, strict=False)
        with torch.no_grad():
            expected.append(torch.as_tensor(loss(one, copy.deepcopy(batch)), dtype=torch.float64).detach().mean())
    torch.testing.assert_close(losses, torch.stack(expected), rtol=1e-9, atol=1e-9)
    assert len(set(losses.tolist())) > 1, "the members did not differ, so the comparison shows nothing"
    assert same(before, dict(model.named_parameters()))
    return " ".join(trainer._notified)


def need_run_folders():
    """Skips a GPU test on a machine that lacks what writes and reads a run's settings."""
    pytest.importorskip("tomli_w")
    pytest.importorskip("bs4")
