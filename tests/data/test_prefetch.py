"""A loader's workers make the batches ahead, make the same ones as no workers would, and end with the run."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, WeightedRandomSampler, get_worker_info

import es
from backprop_baseline.cli import main as baseline
from es.cli import main
from es.data.task import LoadedTask
from tests.data.test_feeds import ROWS, Counting, batches
from tests.processes import PROGRAMS, python
from tests.programs.loader_task import Augmented, Streamed

TRAIN = ["train", f"{PROGRAMS / 'loader_task.py'}:task", "--population=8", "--threads=1", "--progress=none"]
TRAIN += ["--lr=0.01", "--sigma=0.01", "--lr-schedule=constant", "--chunk-size=4"]


def drawn(loader, steps):
    task = LoadedTask(es.Task(model=nn.Linear(1, 1), loss=print, data=loader), "")
    try:
        return torch.stack([task.batch(step, 0) for step in steps])
    finally:
        task.task.batch.close()


def fit(data, loss=lambda model, batch: model(batch).square(), steps=4, **options):
    return es.fit(nn.Linear(4, 1), loss, data, steps=steps, population=4, lr=0.1, sigma=0.1, progress="none", **options)


class ByEpoch(Augmented):
    def set_epoch(self, epoch):
        self.shift = epoch + torch.rand(())

    def __getitem__(self, row):
        return super().__getitem__(row) + self.shift


@pytest.mark.parametrize("kind", [Augmented, ByEpoch])
def test_random_batches_are_the_same_with_any_workers_and_from_any_step(kind):
    steps = [0, 1, 2, 3, 4, 0, 7, 8, 9]
    plain, *others = (drawn(DataLoader(kind(), 4, shuffle=True, num_workers=count), steps) for count in range(3))
    assert all(torch.equal(plain, other) for other in others)
    assert len(plain[:5, :, 1:].unique()) == 5 * 4 * 3
    assert multiprocessing.active_children() == []


def test_reading_ahead_neither_skips_a_samplers_epoch_nor_fails_on_one_that_is_not_needed():
    found = drawn(DataLoader(ROWS, 8, sampler=Counting(), num_workers=1, prefetch_factor=3), [0, 0, 1, 2, 3])
    assert torch.equal(found[1:].flatten(0, 1), ROWS[:32])
    assert torch.equal(drawn(DataLoader(ROWS, 32, sampler=iter(range(64)), num_workers=1), [0, 1]).flatten(0, 1), ROWS)
    with pytest.raises(es.InputError, match="gives no batch"):
        drawn(DataLoader(ROWS, 32, sampler=iter(range(64)), num_workers=1), [0, 1, 2])


class Opened(Augmented):
    """It can be read only where `open_it` has been called, and counts its reads."""

    def __init__(self):
        self.reads = multiprocessing.Value("i")

    def __getitem__(self, row):
        with self.reads.get_lock():
            self.reads.value += 1
        return self.rows[row]


def open_it(_):
    get_worker_info().dataset.rows = torch.ones(12, 4)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert holds()


def test_workers_read_as_far_ahead_as_the_loader_says():
    data = Opened()
    loader = DataLoader(data, 4, num_workers=2, prefetch_factor=3, worker_init_fn=open_it)
    feed = es.Task(model=nn.Linear(1, 1), loss=print, data=loader).batch
    feed(0, 0)
    wait_until(lambda: data.reads.value == 4 * (1 + 2 * 3))
    feed.close()


def test_fit_reads_only_in_workers_and_starts_those_of_its_data_once():
    data, held = (DataLoader(Opened(), 4, num_workers=1, worker_init_fn=open_it) for _ in range(2))
    fit(data, lambda model, batch: model(batch).square().mean(), validation=held, validate_every=4)
    assert 16 <= data.dataset.reads.value <= 16 + 8
    assert multiprocessing.active_children() == []


class Staged(Augmented):
    level = 0

    def __init__(self):
        self.options, self.scale, self.shift = {"gain": [1.0]}, torch.ones(()), np.zeros(1)

    def __getitem__(self, row):
        return torch.full((4,), row * self.options["gain"][0] + self.level + STAGE + self.shift[0]) * self.scale


STAGE = 0
CURRICULA = {
    "attribute": lambda loader, _: setattr(loader.dataset, "level", 1),
    "class": lambda _, patch: patch.setattr(Staged, "level", 1),
    "global": lambda _, patch: patch.setitem(globals(), "STAGE", 1),
    "nested": lambda loader, _: loader.dataset.options["gain"].insert(0, 2.0),
    "tensor": lambda loader, _: loader.dataset.scale.mul_(2),
    "array": lambda loader, _: loader.dataset.shift.fill(1),
    "collate_fn": lambda loader, _: setattr(loader, "collate_fn", lambda rows: -torch.stack(rows)),
    "sampler": lambda loader, _: loader.sampler.weights[1:].zero_(),
}


@pytest.mark.parametrize("change", CURRICULA)
def test_a_change_to_the_data_reaches_the_same_step_as_without_workers(change):
    def found(workers, at):
        loader = DataLoader(Staged(), 4, sampler=WeightedRandomSampler(torch.ones(12), 12), num_workers=workers)
        with pytest.MonkeyPatch.context() as patch:
            return drawn(loader, ((step == at and CURRICULA[change](loader, patch), step)[1] for step in range(5)))

    assert torch.equal(found(1, 2), found(0, 2))
    assert not torch.equal(found(0, 2), found(0, None))


def test_held_out_batches_are_made_again_only_after_a_change():
    held = DataLoader(Opened(), 4, num_workers=1, worker_init_fn=open_it)
    task = es.Task(model=nn.Linear(1, 1), loss=lambda _, batch: batch, validation=held)
    assert [task.evaluate(task.model, "validation")["loss"] for _ in range(2)] == [1, 1]
    assert held.dataset.reads.value == 12
    held.collate_fn = lambda rows: -torch.stack(rows)
    assert task.evaluate(task.model, "validation")["loss"] == -1


class InOneFile(Augmented):
    def __init__(self, file):
        self.file = file

    def __getitem__(self, row):
        self.file.seek(row)
        time.sleep(0.005)
        return self.file.read(1)[0]


def test_workers_do_not_move_one_anothers_place_in_an_open_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(12)))
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        assert drawn(DataLoader(InOneFile(file), 2, num_workers=2), range(6)).flatten().tolist() == list(range(12))


class NotInWorkers(Augmented):
    """As with tensors on a GPU, or a connection that refuses another process."""

    def __init__(self, fail):
        self.fail = fail

    def __getitem__(self, row):
        if row >= 4 and get_worker_info():
            self.fail()
        return super().__getitem__(row)


@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.parametrize("cause", ["raises", "batch", "spawned", "daemon"])
def test_a_loader_whose_workers_fail_gives_the_same_batches_without_them(cause, monkeypatch, caplog):
    data = NotInWorkers(lambda: 1 / (cause != "raises"))
    weight = torch.ones((), requires_grad=cause == "batch")  # Torch cannot send a tensor with a graph.
    options = {"batch_size": 4, "collate_fn": lambda rows: torch.stack(rows) * weight}
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", cause == "daemon")
    loader = DataLoader(data, num_workers=1, multiprocessing_context="spawn" if cause == "spawned" else None, **options)
    steps = [0, 1, 2, 3, 0, 1]
    assert torch.equal(drawn(loader, steps), drawn(DataLoader(data, **options), steps))
    assert (caplog.text.count("workers are not used"), multiprocessing.active_children()) == (1, [])


class OwnGenerator(Augmented):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __getitem__(self, row):
        return super().__getitem__(row) + self.generator.random()


class Shifted(Augmented):
    def __getitem__(self, row):
        return super().__getitem__(row) + 1


def test_a_resume_refuses_other_data_but_not_a_data_set_that_draws_for_itself(tmp_path, caplog):
    fit(DataLoader(OwnGenerator(), 4, num_workers=2), out=tmp_path / "run")
    with pytest.raises(es.InputError, match="data have changed"):
        fit(DataLoader(Shifted(), 4, num_workers=2), out=tmp_path / "run", steps=5)
    assert fit(DataLoader(OwnGenerator(), 4, num_workers=2), out=tmp_path / "run", steps=5)["steps"] == 5
    assert "not the same each time" in caplog.text


class Broken(Augmented):
    def __getitem__(self, row):
        return super().__getitem__(row) if row < 8 else {}["missing"]


class Uneven(IterableDataset):
    def __iter__(self):
        number = get_worker_info().id
        time.sleep(0.1 * (1 - number))
        return iter(torch.full((8, 4), float(number)))


def test_workers_end_with_a_run_that_fails():
    with pytest.raises(KeyError, match="missing"):
        fit(DataLoader(Broken(), 4, num_workers=1))
    assert multiprocessing.active_children() == []
    for data in (Augmented(), Uneven()):
        with pytest.raises(es.TrainingError, match="NaN") as _kept_with_its_frames:
            fit(DataLoader(data, 4, num_workers=2), lambda model, batch: model(batch) * torch.nan)
        assert multiprocessing.active_children() == []


def test_a_streams_workers_keep_their_order():
    loader = DataLoader(Uneven(), 4, num_workers=2, in_order=False)
    assert drawn(loader, range(4))[:, 0, 0].tolist() == [0, 1, 0, 1]
    assert (loader.in_order, loader.worker_init_fn) == (False, None)


def test_a_streams_persistent_workers_begin_each_run_alike_and_end_with_it():
    loader = DataLoader(Streamed(), 4, num_workers=2, persistent_workers=True)
    next(iter(loader))
    assert torch.equal(drawn(loader, range(8))[5:], drawn(loader, range(5, 8)))
    assert multiprocessing.active_children() == []


def test_a_tensor_dataset_gives_what_torch_would_collate():
    data = TensorDataset(torch.randn(9, 2, 3), torch.randn(3, 9).T, torch.arange(9).to(torch.uint16))
    found, expected = (batches(DataLoader(one, 4), 3) for one in (data, Subset(data, range(9))))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert type(found[0]) is type(expected[0])


def test_a_run_has_the_same_bits_with_a_spawned_worker_and_resumed_on_mpi_with_forked_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOADERS", "0")
    assert main([*TRAIN, "--steps=5", "--out=plain"]) == 0
    for flags, env in (
        (["--steps=2"], {"LOADERS": "1", "CONTEXT": "spawn"}),
        (["--steps=5", "--workers=2", "--resume"], {"LOADERS": "2"}),
    ):
        result = python("-m", "es", *TRAIN, *flags, "--out=run", env=env, cold="CONTEXT" in env)
        assert (result.returncode, "not used" in result.stderr) == (0, False), result.stderr
    assert Path("run/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("command", "task", "moment"),
    [(main, "task", moment) for moment in ("step", "batch", "validation")]
    + [(main, "streamed", "batch"), (baseline, "task", "step")],
)
def test_a_sigterm_to_every_process_stops_the_run_in_good_order(command, task, moment, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name, value in {"LOADERS": "2", "STOP": moment, "RUN": str(os.getpid())}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("es.data.held_out._KEPT_ELEMENTS", 0)  # so that each validation has workers
    flags = ["--progress=none", "--steps=20", "--validate-every=2", "--threads=1", "--lr=0.01", "--out=run"]
    flags += ["--population=8", "--sigma=0.01"] if command is main else []
    assert command(["train", f"{PROGRAMS / 'loader_task.py'}:{task}", *flags]) == 130
    assert json.loads(Path("run/summary.json").read_text())["stop_reason"] == "signal"
    assert ("not used" in caplog.text, multiprocessing.active_children()) == (False, [])


def test_a_worker_ends_at_its_parents_sigterm():
    feed = es.Task(model=nn.Linear(1, 1), loss=print, data=DataLoader(Augmented(), 4, num_workers=1)).batch
    feed(0, 0)
    (worker,) = multiprocessing.active_children()
    worker.terminate()  # as Python does when it exits
    worker.join(60)
    assert worker.exitcode == 0
    feed.close()


def test_a_killed_run_leaves_no_worker(tmp_path):
    result = python("-m", "es", *TRAIN, "--out=run", env={"LOADERS": "1", "STOP": "kill"}, cwd=tmp_path, cold=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    worker = int(result.stdout.split()[0])
    wait_until(lambda: not os.path.exists(f"/proc/{worker}/exe"))  # noqa: PTH110 - it does not raise for a dying one
