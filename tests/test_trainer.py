import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import es
from es.core import checkpoint, journal
from es.core.batches import fingerprint
from es.core.population import Candidates
from es.core.protocols import Options, as_objective
from es.core.space.parameters import Space
from es.distributed.transport import deal, updated_speeds
from es.evaluation.engine import scorer
from es.evaluation.vmap.chunk import Survey
from es.evaluation.vmap.sizes import default_chunk_size, size_for_enough_chunks
from tests.support import classification, cross_entropy, mlp, same


@pytest.mark.parametrize("noise", ["lowrank", "dense"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_learns(noise, precision):
    model = mlp()
    strategy = es.OpenES(model, population=64, lr=0.03, sigma=0.05, noise=noise)
    trainer = es.Trainer(strategy, cross_entropy, precision=precision, chunk_size=32)
    for step in range(60):
        report = trainer.step(classification(step, 32))
    x, y = classification(999, 500)
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    assert (report.step, report.evaluations, report.bytes_sent, trainer.rank) == (60, 64, 0, 0)


def test_a_loss_that_has_no_gradient_can_be_maximised():
    def accuracy(model, batch):
        return model(batch[0]).sign().argmax(1) == batch[1]

    trainer = es.Trainer(es.OpenES(mlp(), population=64, lr=0.03, sigma=0.1, maximize=True), accuracy, chunk_size=64)
    losses = [trainer.step(classification(step, 64)).loss for step in range(80)]
    assert losses[-1] > losses[0] + 0.25


def test_step_is_ask_evaluate_tell():
    first = mlp()
    second = copy.deepcopy(first)
    es.Trainer(es.OpenES(first), cross_entropy).step(classification())
    strategy = es.OpenES(second)
    population = strategy.ask()
    strategy.tell(population, es.Trainer(strategy, cross_entropy).evaluate(population, classification()))
    assert same(first, second)


def noisy(model, batch):
    return cross_entropy(model, batch) * (torch.rand(()) + np.random.rand() + random.random())


def test_a_seed_fixes_the_run_and_the_global_generators_are_untouched():
    start, results = mlp(), []
    for outside, seed in [(1, 0), (2, 0), (1, 2**32)]:
        torch.manual_seed(outside), np.random.seed(outside), random.seed(outside)
        states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
        trainer = es.Trainer(es.OpenES(model := copy.deepcopy(start), population=8, seed=seed), noisy)
        results.append((model, [trainer.step(classification(step)).loss for step in range(2)]))
        assert torch.equal(states[0], torch.get_rng_state())
        assert np.array_equal(states[1], np.random.get_state()[1])
        assert states[2] == random.getstate()
    assert same(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert not same(results[0][0], results[2][0])


def test_a_loss_that_is_always_nan_stops_at_once_and_keeps_the_state():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    trainer = es.Trainer(es.OpenES(model, population=8), cross_entropy)
    trainer.step(classification())
    before = checkpoint.encode(trainer.state_dict())
    with pytest.raises(es.TrainingError, match="all 8 losses of generation 1 are NaN"):
        trainer.step((torch.full((8, 6), math.nan), classification()[1]))
    assert checkpoint.encode(trainer.state_dict()) == before


def test_a_loss_that_raises_leaves_the_mean_in_the_module():
    model = mlp()
    before, calls = copy.deepcopy(model), []

    def loss(model, batch):
        calls.append(cross_entropy(model, batch).item())
        return 1 / (6 - len(calls))

    with pytest.raises(ZeroDivisionError):
        es.Trainer(es.OpenES(model), loss).step(classification())
    assert same(model, before)


def test_the_loss_never_runs_in_inference_mode():
    modes = set()
    trainer = es.Trainer(
        es.OpenES(mlp(), population=2),
        lambda m, b: modes.add((torch.is_inference_mode_enabled(), torch.is_grad_enabled())) or 0,
    )
    with torch.inference_mode():
        trainer.step()
    assert modes == {(False, False)}


@pytest.mark.parametrize("loss", [cross_entropy, lambda m, b: cross_entropy(m, b).item()])
def test_autocast_never_serves_stale_weights(loss):
    strategy = es.OpenES(mlp(), population=8, sigma=0.3, lr=0.3)
    exact, rough = es.Trainer(strategy, loss), es.Trainer(strategy, loss, precision="bfloat16")
    for step in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            losses = rough.evaluate(population := strategy.ask(), classification(step))
            with torch.autocast("cpu", enabled=False):
                torch.testing.assert_close(
                    losses, exact.evaluate(population, classification(step)), atol=0.05, rtol=0.02
                )
            strategy.tell(population, losses)


@pytest.mark.parametrize("value", [None, "0.5", (torch.ones(1), torch.ones(1)), {"loss": None}, {}, torch.ones(0)])
def test_a_loss_that_returns_no_number_is_named(value):
    with pytest.raises(es.InputError, match="the loss"):
        es.Trainer(es.OpenES(mlp()), lambda m, b: value).step()


@pytest.mark.parametrize("options", [{"chunk_size": 0}, {"comm": "world"}, {"comm": 2}, {"precision": "half"}])
def test_bad_options_are_named(options):
    with pytest.raises(es.InputError, match=next(iter(options))):
        es.Trainer(es.OpenES(mlp()), cross_entropy, **options)


def test_a_replaced_parameter_is_noticed():
    trainer = es.Trainer(es.OpenES(model := mlp()), cross_entropy)
    model.load_state_dict(mlp().state_dict(), assign=True)
    with pytest.raises(es.InputError, match=r"0\.weight was replaced"):
        trainer.step(classification())


def stateful_trainer(dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(dtype)
    model[0].weight.requires_grad_(False)
    return model, es.Trainer(
        es.OpenES(model, population=8, **options), lambda m, b: cross_entropy(m, (b[0].to(dtype), b[1]))
    )


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"optimizer": torch.optim.AdamW}])
def test_resume_is_exact(tmp_path, options):
    model, trainer = stateful_trainer(**options, seed=3)
    for step in range(10):
        if step == 5:
            trainer.strategy.lr, trainer.strategy.sigma = 0.01, 0.05
            trainer.save(tmp_path)
        trainer.step(classification(step))
    other, resumed = stateful_trainer(**options)
    resumed.load(tmp_path)
    for step in range(5, 10):
        resumed.step(classification(step))
    assert same(model, other)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog):
    _, trainer = stateful_trainer()
    for step in range(3):
        trainer.step(classification(step))
        trainer.save(tmp_path)
    older, newer = sorted(tmp_path.iterdir())
    data = bytearray(newer.read_bytes())
    data[len(data) // 2] ^= 1
    newer.write_bytes(data)
    trainer.load(tmp_path)
    assert trainer.strategy.generation == 2
    assert "is damaged" in caplog.text
    older.write_bytes(b"")
    with pytest.raises(es.InputError, match="every checkpoint"):
        trainer.load(tmp_path)


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    _, trainer = stateful_trainer()
    trainer.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        trainer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_loading_what_does_not_fit_names_the_difference(tmp_path):
    es.Trainer(es.OpenES(mlp()), cross_entropy).save(tmp_path)
    with pytest.raises(es.InputError, match="population was 256 and is now 8"):
        es.Trainer(es.OpenES(mlp(), population=8), cross_entropy).load(tmp_path)
    with pytest.raises(es.InputError, match=r"0.weight was 'float32\[16, 6\]'"):
        es.Trainer(es.OpenES(nn.Sequential(nn.Linear(6, 3))), cross_entropy).load(tmp_path)
    with pytest.raises(es.InputError, match="no checkpoint"):
        es.Trainer(es.OpenES(mlp()), cross_entropy).load(tmp_path / "nowhere")


def test_checkpoints_keep_every_kind_of_value():
    plain = {0: (1, [2.5, math.inf, None]), "tensor": "é", "big": 2**64 - 1, "empty": {}}
    tensors = {
        str(t): torch.ones(2, 3).T.to(t) for t in (torch.bool, torch.int8, torch.uint8, torch.bfloat16, torch.float64)
    }
    tensors |= {"scalar": torch.tensor(3.0), "none": torch.ones(0)}
    decoded = checkpoint.decode(checkpoint.encode([plain, tensors]))
    assert decoded[0] == plain
    torch.testing.assert_close(decoded[1], tensors, rtol=0, atol=0)


@given(st.lists(st.floats(1, 9), max_size=40), st.lists(st.floats(0.1, 3), min_size=1, max_size=13))
def test_shares_cover_the_jobs_in_order(costs, speeds):
    edges = deal(np.array(costs), np.array(speeds))
    assert (len(edges), edges[0], edges[-1], np.diff(edges).min() >= 0) == (len(speeds) + 1, 0, len(costs), True)
    counts = np.diff(deal(np.ones(len(costs)), np.ones(len(speeds))))
    assert (sum(counts), max(counts) - min(counts) <= 1) == (len(costs), True)


@given(st.integers(0, 60), st.lists(st.floats(0.01, 3), min_size=1, max_size=13))
def test_no_job_would_be_done_sooner_by_another_worker(jobs, speeds):
    counts = np.diff(deal(np.ones(jobs), np.array(speeds)))
    assert (counts / speeds).max() <= ((counts + 1) / speeds).min() * (1 + 1e-12)


@given(st.lists(st.floats(1, 1000), min_size=13, max_size=20), st.integers(1, 13))
def test_like_workers_all_get_a_job_however_unlike_the_jobs(costs, workers):
    assert np.diff(deal(np.array(costs), np.ones(workers))).min() >= 1


def test_shares_follow_the_speeds_and_an_idle_worker_gets_another_try():
    speeds, history = np.ones(2), []
    for true in [(3, 1)] * 20 + [(1, 0.001)] * 30 + [(1, 1)] * 100:
        counts = np.diff(deal(np.ones(8), speeds))
        speeds = updated_speeds(speeds, counts, counts / true)
        history.append(counts.tolist())
    assert (history[0], history[19], history[-1]) == ([4, 4], [6, 2], [4, 4])
    assert [8, 0] in history[20:50]


def test_chunks_are_bounded_by_bytes_and_leave_some_to_share():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert [default_chunk_size(1024, size, cpu) for size in (1, 2**16, 2**20)] == [256, 128, 8]
    assert default_chunk_size(2**20, 2**14, cpu) == default_chunk_size(2**16, 2**14, cpu)
    assert default_chunk_size(1024, 2**40, cpu) == 1
    on_a_gpu = default_chunk_size(1024, 2**14, gpu)
    assert [size_for_enough_chunks(1024, on_a_gpu, workers) for workers in (1, 2, 6, 8)] == [1024, 512, 172, 128]


def deep_model():
    return nn.Sequential(*(layer for _ in range(60) for layer in (nn.Linear(6, 6), nn.Tanh())))


@pytest.mark.parametrize(
    ("population", "options", "chunk_size", "is_batched"),
    [(16, {}, 16, True), (2, {}, 1, False), (2, {"chunk_size": 2}, 2, True), (2, {"precision": "bfloat16"}, 2, True)],
)
def test_a_deep_pass_is_one_chunk_and_for_two_members_is_plain(population, options, chunk_size, is_batched):
    trainer = es.Trainer(es.OpenES(deep_model(), population=population, sigma=0.3), cross_entropy, **options)
    trainer.step(classification())
    plan = trainer.state_dict()["plan"]
    assert (plan["chunk_size"], plan["batched"]) == (chunk_size, is_batched)
    assert not any("slow path" in notice for notice in trainer._notified)


def test_a_deep_pass_of_large_products_keeps_chunks_to_share():
    light, heavy = (Survey(calls=200, multiplications=count) for count in (2**20, 2**28))
    assert [default_chunk_size(64, 2**10, torch.device("cpu"), survey) for survey in (light, heavy)] == [64, 16]


def test_episodes_keep_chunks_to_share():
    strategy = es.OpenES(nn.Sequential(nn.Linear(3, 1)), population=16, maximize=True)
    assert es.Trainer(strategy, es.Episodes("Pendulum-v1")).prepare() == 4


def test_chunks_shrink_when_batches_grow():
    trainer = es.Trainer(es.OpenES(nn.Linear(6, 2**12), population=64), cross_entropy)
    assert trainer.prepare(classification(rows=2)) > trainer.prepare(classification(rows=512))


def test_fingerprints_tell_batches_apart():
    x = torch.arange(6.0)
    batches = [x, x.view(2, 3), x.view(3, 2).T, x.bfloat16(), [x, 1], [x, 2], {"a": x}, {"b": x}, "a", x.numpy() + 1]
    assert len({fingerprint(batch) for batch in batches}) == len(batches)
    assert fingerprint({"a": x, "b": object()}) == fingerprint({"b": object(), "a": x.clone()})


class Counting(es.Objective):
    """Its loss only orders the members."""

    columns = ("steps", "reported")

    def __call__(self, model, batch):
        return 1e6 * cross_entropy(model, batch)[None].expand(8)

    def measured(self, member):
        return [member, 0.5]


@pytest.mark.parametrize("centre", [False, True])
def test_a_members_row_reaches_the_report_and_the_journal_but_not_the_update(centre):
    start = mlp()
    models = [copy.deepcopy(start) for _ in range(3)]
    losses = Counting(), lambda model, batch: Counting()(model, batch), Counting()
    counted, plain, follower = (
        es.Trainer(es.OpenES(model, population=8), loss, centre=centre)
        for model, loss in zip(models, losses, strict=True)
    )
    assert counted.step(classification()).loss == 0.5
    assert plain.step(classification()).loss > 1e5
    assert len(plain.entry()["float32"]) == 4 * 8
    rows = np.frombuffer(counted.entry()["float32"], "<f4").reshape(8, 3)
    assert rows[:, 1:].tolist() == [[member, 0.5] for member in range(8)]
    follower.redo(journal.from_line(journal.to_line(counted.entry())))
    assert [same(model, models[0]) for model in (start, *models[1:])] == [False, True, True]


def test_a_row_of_the_wrong_length_is_refused():
    objective = Counting()
    objective.columns = ("steps",)
    with pytest.raises(es.InputError, match=r"one number for each of the columns \['steps'\]"):
        es.Trainer(es.OpenES(mlp(), population=8), objective).step(classification())


@pytest.mark.parametrize("loss", [cross_entropy, lambda m, b: cross_entropy(m, b).item()], ids=["batched", "alone"])
def test_any_matrix_of_candidates_is_evaluated_with_no_strategy(loss):
    model, batch = mlp(), classification()
    space = Space(model)
    rows = torch.randn(5, space.size)
    found = scorer(space, as_objective(loss), Options(chunk_size=2), lambda: batch)(Candidates(space, rows, 0, 0))
    for row, value in zip(rows, found, strict=True):
        nn.utils.vector_to_parameters(row, model.parameters())
        assert value == pytest.approx(cross_entropy(model, batch).mean().item(), rel=1e-5)
