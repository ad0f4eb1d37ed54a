"""Generations on a GPU: they give what the CPU gives, and the host waits for the device only so often."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import es
from es.core import journal
from es.core.batches import quick_fingerprint, to_device
from tests.evaluation.test_contractions import MODELS, chunk_losses
from tests.gpu.flows import CPU, FLOWS
from tests.gpu.traffic import counting, traffic_of
from tests.support import classification, cross_entropy, mlp, same

SETTLING = 3  # generations, in which fast paths are checked, traced and captured
# The most waits and uploads in an `ask` and a `tell`.
ASKED = {es.SNES: (4, 1), es.PGPE: (5, 2), es.SepCMAES: (5, 2), es.LMMAES: (5, 4), es.CMAES: (7, 2), es.ARS: (3, 1)}


@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_gives_what_the_cpu_gives_with_few_waits(name, device):
    flow = FLOWS[name]
    (trainer, batch), (twin, twins_batch) = flow.start(device), flow.start(CPU)
    start = twin.strategy.mean.clone()
    for _ in range(SETTLING):  # The twin takes the same losses, so that rounding cannot change their ranks.
        trainer.step(batch)
        twin.redo(journal.from_line(journal.to_line(trainer.entry())), twins_batch)
    assert not torch.equal(twin.strategy.mean, start)
    torch.testing.assert_close(trainer.strategy.mean, twin.strategy.mean.to(device), rtol=1e-4, atol=1e-4)
    if trainer.strategy.engine == "population":
        losses = trainer.evaluate(trainer.strategy.ask(), batch)
        expected = twin.evaluate(twin.strategy.ask(), twins_batch)
        torch.testing.assert_close(losses, expected, rtol=flow.rounding, atol=flow.rounding)
    assert [notice for notice in trainer._notified if flow.notice is None or flow.notice not in notice] == []
    traffic_of(trainer.step, batch).check(*flow.traffic)
    if flow.growth is None:
        return

    larger, batch = flow.start(device, depth=2, chunks=2)
    for _ in range(SETTLING):
        larger.step(batch)
    traffic_of(larger.step, batch).check(*np.add(flow.traffic, flow.growth))


@pytest.mark.parametrize("kind", ASKED)
@pytest.mark.parametrize("bounds", [{}, {"lower": -1, "upper": 2}])
def test_ask_and_tell_keep_a_vector_on_its_device(kind, bounds, device):
    strategy, twin = (kind(torch.ones(20, device=each), population=8, sigma=0.3, **bounds) for each in (device, CPU))
    for _ in range(SETTLING + 1):
        with counting() as traffic:
            population = strategy.ask()
            losses = torch.stack([member.square().sum() for member in population])
            strategy.tell(population, losses)
        twin.tell(twin.ask(), losses.cpu())
    assert losses.device == device
    torch.testing.assert_close(strategy.mean, twin.mean.to(device), rtol=1e-4, atol=1e-4)
    traffic.check(*ASKED[kind])


@pytest.mark.parametrize("noise", [{}, {"rank": 2}, {"noise": "dense"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("matmul", ["highest", "high"])
def test_a_replica_keeps_the_cpus_bits(noise, dtype, matmul, device):
    model = nn.Linear(100, 70).to(dtype)
    twin = copy.deepcopy(model).to(device)
    strategies = [es.OpenES(each, weight_decay=0.01, **noise) for each in (model, twin)]
    torch.set_float32_matmul_precision(matmul)
    try:
        for losses in np.random.default_rng(0).normal(size=(3, 256)):
            for strategy in strategies:
                strategy.tell(strategy.ask(), losses)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert same(model, twin.cpu())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rules_stay_on_their_device_and_read_no_value(name, dtype, device):
    model, x = (each.to(device, dtype) for each in MODELS[name]())
    population = es.OpenES(model, population=4).ask()
    with counting() as traffic:
        assert chunk_losses(model, x, population).device == device
    assert not traffic.waits


def test_the_devices_generator_is_untouched_and_dropout_is_seeded(device):
    strategy = es.OpenES(nn.Sequential(mlp(), nn.Dropout()).to(device), population=8)
    trainer, batch = es.Trainer(strategy, cross_entropy), to_device(classification(), device)
    first = trainer.evaluate(strategy.ask(), batch)
    torch.rand(1, device=device)
    before = torch.cuda.get_rng_state()
    assert torch.equal(trainer.evaluate(strategy.ask(), batch), first)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_workers_tell_batches_apart_where_they_lie(dtype, device):
    x = (torch.randn(300, 7) * 50).clamp(min=0).to(dtype)
    changed = x.clone()
    changed[17, 3] = not x[17, 3]
    others = [x.flip(0), x.roll(64, 0), x.flip(1), x[1:], x[:0], x[0, 0], x.view(7, 300), changed]
    marks = [quick_fingerprint({"x": tensor.to(device), "name": "a"}) for tensor in (x, *others)]
    assert len(set(marks)) == len(marks)
    assert marks[0] == quick_fingerprint({"name": "a", "x": x.T.contiguous().T})
    assert marks[0] != quick_fingerprint({"name": "b", "x": x})
    traffic_of(quick_fingerprint, to_device(others, device)).check(waits=1, uploads=0)
