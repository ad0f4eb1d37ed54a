"""`es.fit`, and the data that it and `es.Task` take."""

import copy
import json
import os
import signal
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, WeightedRandomSampler

import backprop_baseline.cli
import es
from es.cli import main
from es.distributed.mpi.launch import mpirun_command
from tests.processes import run, warmed
from tests.support import classification, cross_entropy, mlp, same

QUICK = {"population": 16, "progress": "none"}
X, Y = classification(0, 50)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Stream(IterableDataset):
    def __iter__(self):
        return ((X[row], Y[row]) for row in torch.randperm(50))


DATA = {
    "tensors": lambda: (X, Y),
    "arrays": lambda: [X.double().numpy(), Y.numpy()],
    "dataset": lambda: TensorDataset(X, Y),
    "examples": lambda: list(zip(X, Y, strict=True)),
    "loader": lambda: DataLoader(TensorDataset(X, Y), 10, shuffle=True),
    "own generator": lambda: DataLoader(TensorDataset(X, Y), 10, shuffle=True, generator=torch.Generator()),
    "sampler": lambda: DataLoader(TensorDataset(X, Y), 10, sampler=WeightedRandomSampler([1] * 50, 50, False)),
    "stream": Stream,
    "loaded stream": lambda: DataLoader(Stream(), 10),
}


@pytest.mark.parametrize("form", DATA)
def test_an_epoch_has_each_example_once_and_a_batch_follows_from_the_seed_and_the_step(form):
    task = es.Task(model=mlp(), loss=cross_entropy, data=DATA[form](), validation=DATA[form]())
    batches = [task.batch(step, 10) for step in range(10)]
    epochs = [torch.cat([x for x, _ in batches[start : start + 5]]) for start in (0, 5)]
    assert all(sorted(epoch.tolist()) == sorted(X.tolist()) for epoch in epochs)
    assert not torch.equal(*epochs)
    assert all(torch.equal(y, x[:, :3].argmax(1)) for x, y in batches)
    torch.manual_seed(5)
    assert all(torch.equal(task.batch(step, 10)[0], batches[step][0]) for step in (7, 2, 2))
    task.batch.begin(1)
    assert not torch.equal(task.batch(0, 10)[0], batches[0][0])
    assert task.evaluate(task.model, "validation") == {"loss": pytest.approx(cross_entropy(task.model, (X, Y)).item())}


def test_fit_learns_a_count_of_errors_shows_a_bar_and_leaves_nothing_behind(capsys):
    def errors(model, batch):
        return model(batch["x"]).argmax(1) != batch["y"]

    model = torch.nn.Linear(6, 3)
    train, held = (dict(zip("xy", classification(seed, 320), strict=True)) for seed in (1, 2))
    summary = es.fit(model, errors, train, epochs=8, validation=held, population=32)
    assert (summary["steps"], list(Path().iterdir())) == (80, [])
    assert errors(model, held).float().mean().item() == pytest.approx(summary["best"]["validation"]["loss"])
    assert summary["best"]["validation"]["loss"] < 0.15
    assert "100%|" in capsys.readouterr().err


def test_a_fit_with_no_folder_ends_as_one_with_a_folder_and_validates_no_step_twice(monkeypatch):
    def fitted(**options):
        torch.manual_seed(0)
        model, held = mlp(), classification(3, 7)
        validations.clear()
        options |= {"steps": 4, "validate_every": 2, "population": 8, "lr": 0.1, "sigma": 0.1, "progress": "none"}
        summary = es.fit(model, counting, (X, Y), validation=held, **options)
        return model.state_dict(), summary["validation"], summary["best"]["step"], len(validations)

    def counting(model, batch):
        validations.extend([None] * (len(batch[0]) == 7))
        return cross_entropy(model, batch)

    validations = []
    kept = fitted(out="run")
    monkeypatch.delattr("es.core.checkpoint.write")
    torch.testing.assert_close(fitted(), kept, rtol=0, atol=0)
    assert kept[-1] == 3


def test_the_model_ends_with_its_best_weights():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    rates = {"method": "activity", "lr": 0.1, "sigma": 0.01, "lr_schedule": "constant", "progress": "none"}
    data, held = ((torch.ones(4, 1), torch.full((4, 1), target)) for target in (9.0, 0.41))
    summary = es.fit(
        model, lambda f, b: (f(b[0]) - b[1]).abs(), data, validation=held, validate_every=2, patience=2, **rates
    )
    assert (summary["steps"], model.weight.item()) == (8, pytest.approx(0.4, abs=1e-3))


def test_a_stopped_fit_goes_on_to_the_same_bits_and_its_folder_is_a_run(caplog, capsys):
    class Stopping(TensorDataset):
        left = 120

        def __getitem__(self, row):
            Stopping.left -= 1
            if not Stopping.left:
                os.kill(os.getpid(), signal.SIGINT)
            x, y = super().__getitem__(row)
            return x + 0.1 * torch.randn(6), y

    def fit(model, out, data=(X, Y), **options):
        loader = DataLoader(Stopping(*data), 16, shuffle=True)
        return es.fit(model, cross_entropy, loader, epochs=4, validation=(X, Y), out=out, **QUICK | options)

    start = mlp()
    with pytest.raises(KeyboardInterrupt):
        fit(copy.deepcopy(start), "parts")
    assert 0 < json.loads(Path("parts/summary.json").read_text())["steps"] < 16
    resumed, whole = mlp(), copy.deepcopy(start)
    assert fit(resumed, "parts")["steps"] == fit(whole, "whole")["steps"] == 16
    assert same(resumed, whole)
    assert "going on with the run in parts" in caplog.text

    with pytest.raises(es.InputError, match="another population"):
        fit(mlp(), "parts", population=8)
    with pytest.raises(es.InputError, match="data have changed"):
        fit(mlp(), "parts", (X + 1, Y))
    assert fit(mlp(), "parts", population=8, overwrite=True)["evaluations"] == 8 * 16
    assert main(["report", ".", "--out", "report.html"]) == main(["replay", "whole", "--out", "again"]) == 0
    assert Path("again/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert main(["eval", "whole"]) == 2
    assert "this run is from es.fit" in capsys.readouterr().err


SCRIPT = """
import sys, torch, es
from torch.utils.data import DataLoader, TensorDataset
torch.set_num_threads(1)
x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
torch.manual_seed(int(__import__("os").environ.get("OMPI_COMM_WORLD_RANK", 0)))
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
loader = DataLoader(TensorDataset(x, x[:, :1]), 16, shuffle=True)
loss = lambda model, batch: (model(batch[0]) - batch[1]).square()
es.fit(model, loss, loader, steps=10, validation=loader, validate_every=3, population=16, chunk_size=4, progress="none")
sys.stdout.write(f"{es.core.batches.fingerprint(model.state_dict())} ")
"""


def test_two_workers_with_a_shuffling_loader_end_as_one_does(openmpi, capsys):
    exec(SCRIPT, {})
    result = openmpi.python(2, "-c", SCRIPT)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == 2 * capsys.readouterr().out.split()


LOSES_RANK_0 = """
import os, sys, torch, es
torch.manual_seed(0)
model, validations = torch.nn.Linear(1, 1), []
def loss(model, x):
    validations.extend([] if model.training else [x])
    if len(validations) == 7 and os.environ.get("OMPI_COMM_WORLD_RANK") == "0":
        os.kill(os.getpid(), 9)
    return (model(x * 0 + 1) - x).square()
options = {"population": 8, "chunk_size": 2, "sigma": 0.1, "lr": 0.1, "threads": 1, "progress": "none"}
held = model(torch.ones(2, 1)).detach() + 0.2  # Training goes past it.
best = es.fit(model, loss, torch.full((4, 1), 9.0), validation=held, steps=6, validate_every=1, **options)["best"]
print(best["step"], es.core.batches.fingerprint(model.state_dict()))
"""


def test_the_best_model_outlives_rank_0_in_a_run_with_no_folder(openmpi, capsys):
    exec(LOSES_RANK_0, {})
    command, env = mpirun_command(str(openmpi.mpirun), 2, survive=True)
    result = run([*command, sys.executable, "-c", LOSES_RANK_0], warmed(env))
    assert "worker 0 was lost" in result.stderr
    assert result.stdout == capsys.readouterr().out, result.stderr
    assert 0 < int(result.stdout.split()[0]) < 6


@pytest.mark.parametrize("train", [main, backprop_baseline.cli.main], ids=["es", "baseline"])
def test_a_task_with_a_loader_trains_under_both_trainers(train, caplog):
    Path("mine.py").write_text(
        "import es, torch\nx = torch.randn(40, 2)\n"
        "task = es.Task(model=torch.nn.Linear(2, 2), loss=lambda f, x: (f(x) - x).square(), validation=x, test=x[:5],\n"
        "    data=torch.utils.data.DataLoader(x, 8, shuffle=True))"
    )
    assert train(["train", "mine.py:task", "--steps=20", "--lr=0.2", "--batch-size=3", "--out=run"]) == 0
    assert "the batch size 3 is not used" in caplog.text
    assert tomllib.loads(Path("run/config.toml").read_text())["batch_size"] == 8
    assert json.loads(Path("run/summary.json").read_text())["test"]["loss"] < 0.1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:9]), {}, "same number of rows"),
        ((X, np.array(["a"] * 50)), {}, "an array of numbers"),
        (iter([X]), {}, "not a list_iterator"),
        (DataLoader(X, sampler=DistributedSampler(X, 2, 0)), {}, "every worker needs the whole batch"),
        (Stream(), {"epochs": 1}, "data that have a length"),
        ((X, Y), {"epochs": 1, "steps": 1}, "not both"),
        ((X, Y), {"populaton": 8}, "did you mean 'population'"),
        ((X, Y), {"patience": 2}, "needs validation"),
        ((X, Y), {"out": Path(__file__).parents[1]}, "is not a run folder"),
    ],
)
def test_bad_arguments_are_refused(data, options, message):
    with pytest.raises(es.InputError, match=message):
        es.fit(mlp(), cross_entropy, data, **options)
