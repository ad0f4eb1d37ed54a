"""The compiled path never gives a stale or a wrong loss.

Most tests hide the C++ compiler, so that the traced graph runs: the guards are the same, and Inductor is slow.
"""

import array
import collections
import copy
import functools
import gc
import io
import itertools
import json
import random
import time
import tomllib
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import es
from es.cli import main
from es.data.models import for_arrays, for_text
from es.evaluation.compile import backend, compiler
from tests import support
from tests.processes import PROGRAMS, printed
from tests.support import Function, classification, cross_entropy, mlp, probe, same

NO_COMPILER = "no C++ compiler"
SCALE = 1.0


class Pair:
    """A compiled trainer and an uncompiled one, on the same strategy."""

    def __init__(self, model, loss, kind=es.OpenES, chunk_size=3, precision="float32", **options):
        self.strategy = kind(model, population=8, **options)
        self.plain = es.Trainer(self.strategy, loss, chunk_size=chunk_size, precision=precision)
        self.compiled = es.Trainer(self.strategy, loss, chunk_size=chunk_size, precision=precision, compile=True)
        self.graphs = self.compiled.engine._dispatcher._fast

    def check(self, batch=None, tolerance=1e-5):
        population = self.strategy.ask()
        losses = self.compiled.evaluate(population, batch)
        torch.testing.assert_close(losses, self.plain.evaluate(population, batch), rtol=tolerance, atol=tolerance)
        self.strategy.tell(population, losses)
        return losses

    @property
    def notices(self):
        return [notice for notice in self.compiled._notified if NO_COMPILER not in notice]

    @property
    def is_compiled(self):
        return bool(self.graphs._chosen)

    @property
    def was_traced_anew(self):
        return all(chunk.generations == 1 for chunk in self.graphs._chosen.values())


def tied():
    model = nn.Sequential(nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 3), nn.Linear(3, 4))
    model[2].weight = nn.Parameter(model[1].weight.t())
    return model


def spiking(self, x):
    self.membrane = self.membrane + x @ self.weight
    return self.membrane


def stateful():
    model = Function(spiking, weight=(6, 3))
    model.membrane = torch.ones(3)
    return model


MODELS = {
    "mlp": lambda: (mlp(), torch.randn(4, 6)),
    "cnn": lambda: (for_arrays("cnn:width=4", (1, 8, 8), 3), torch.randn(4, 1, 8, 8)),
    "transformer": lambda: (for_text("transformer:width=8,depth=3")[0].double(), torch.randint(256, (2, 9))),
    "norm": lambda: (nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(4, 6)),
    "tied": lambda: (tied(), torch.arange(7)),
    "stateful": lambda: (stateful(), torch.randn(4, 6)),
    "lstm": lambda: (nn.LSTM(3, 4), torch.randn(3, 2, 3)),
}
STRATEGIES = [{}, {"rank": 2, "baseline": "leave-one-out"}, {"noise": "dense"}, {"kind": es.SepCMAES}]


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in MODELS), *itertools.product(["mlp", "tied"], STRATEGIES[1:])]
)
def test_a_trace_serves_later_batches_and_sigmas(name, options, traced_only):
    model, x = MODELS[name]()
    pair = Pair(model, probe, **options)
    for _ in range(3):
        pair.check(x.flip(0) if pair.strategy.generation % 2 else x)
        pair.strategy.sigma *= 2
    assert pair.is_compiled
    assert not pair.was_traced_anew
    assert not pair.notices


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"dtype": torch.bfloat16}, {"dtype": torch.float64}])
def test_other_precisions(options, traced_only):
    options = dict(options)
    dtype = options.pop("dtype", torch.float32)
    pair = Pair(mlp().to(dtype), lambda model, x: model(x).float().square(), **options)
    for step in range(3):
        pair.check(classification(step)[0].to(dtype))
    assert pair.is_compiled


def test_a_plain_loss_is_not_called_once_it_is_traced_and_the_missing_compiler_is_named(traced_only, caplog, capsys):
    trainer = es.Trainer(es.OpenES(mlp()), lambda *given: print("called") or cross_entropy(*given), compile=True)
    trainer.step(classification())
    assert "called" in capsys.readouterr().out
    for step in range(5):
        trainer.step(classification(step))
    assert not capsys.readouterr().out
    assert caplog.text.count(NO_COMPILER) == 1


class Settings:
    shared = 1.0

    def __init__(self):
        self.own = 1.0
        self.unrelated = []

    @property
    def doubled(self):
        return 2 * self.own

    def loss(self, model, x):
        return probe(model, x) * self.doubled * self.shared


def closure(monkeypatch):
    scale = 1.0

    def change():
        nonlocal scale
        scale += 1

    return lambda model, x: probe(model, x) * scale, change


def a_global(monkeypatch):
    def helper(value):
        return value * SCALE

    return lambda model, x: helper(probe(model, x)), lambda: monkeypatch.setitem(globals(), "SCALE", SCALE + 1)


def an_attribute(monkeypatch):
    settings = Settings()
    return settings.loss, lambda: setattr(settings, "own", settings.own + 1)


def a_class_attribute(monkeypatch):
    return Settings().loss, lambda: monkeypatch.setattr(Settings, "shared", Settings.shared + 1)


def a_computed_name(monkeypatch):
    bag, part = types.SimpleNamespace(weight_a=1.0), "a"
    return lambda m, x: probe(m, x) * getattr(bag, f"weight_{part}"), lambda: setattr(bag, "weight_a", bag.weight_a + 1)


def a_nested_container(monkeypatch):
    table = {"scales": [1.0]}
    loss = functools.partial(lambda model, x, table: probe(model, x) * sum(table["scales"]), table=table)
    return loss, lambda: table["scales"].append(1.0)


def an_array(monkeypatch):
    values = np.ones(3, np.float32)
    return lambda model, x: model(x) * torch.tensor(values) + values[0], lambda: values.__iadd__(1)


def a_tensor_in_place(monkeypatch):
    tensor = torch.ones(3)
    return lambda model, x: model(x) * tensor, lambda: tensor.add_(1)


def a_tensors_data(monkeypatch):
    tensor = torch.ones(3)
    return lambda model, x: model(x) * tensor, lambda: setattr(tensor, "data", tensor + 1)


def a_tensors_item(monkeypatch):
    tensor = torch.ones(())
    return lambda model, x: model(x) * tensor.item(), lambda: tensor.add_(1)


def a_branch(monkeypatch):
    tensor = torch.ones(())
    return lambda model, x: model(x) if tensor > 0 else model(x).square(), tensor.neg_


def the_environment(monkeypatch):
    import os

    monkeypatch.setenv("SCALE", "1")
    return lambda m, x: m(x) * len(os.environ["SCALE"]), lambda: monkeypatch.setenv("SCALE", os.environ["SCALE"] + "1")


def a_scheduler(monkeypatch):
    class Rising(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [1.0 + self.last_epoch]

    schedule = Rising(torch.optim.SGD([torch.zeros(1)]))
    schedule.optimizer.step()
    return lambda model, x: model(x) * schedule.get_last_lr()[0], schedule.step


def a_user_dict(monkeypatch):
    table = type("Table", (collections.UserDict,), {})(scale=1.0)
    return lambda model, x: model(x) * table["scale"], lambda: table.update(scale=table["scale"] + 1)


def an_extensions_memory(monkeypatch):
    hidden = memoryview(bytearray(b"\1"))
    return lambda model, x: model(x) * hidden[0], lambda: hidden.__setitem__(0, hidden[0] + 1)


def a_file(monkeypatch):
    file = io.StringIO()
    return lambda model, x: model(x) * (1 + len(file.getvalue())), lambda: file.write(".")


def a_librarys_global(monkeypatch):
    monkeypatch.setattr(torch, "my_scale", 1.0, raising=False)
    return lambda model, x: model(x) * torch.my_scale, lambda: setattr(torch, "my_scale", torch.my_scale + 1)


def a_local_import(monkeypatch):
    def loss(model, x):
        from tests import support

        return model(x) * support.SCALE

    monkeypatch.setattr(support, "SCALE", 1.0, raising=False)
    return loss, lambda: setattr(support, "SCALE", support.SCALE + 1)


def a_renamed_attribute(monkeypatch):
    bag = types.SimpleNamespace(x=1.0)

    def rename():
        ((name, value),) = vars(bag).items()
        delattr(bag, name)
        setattr(bag, name + "x", value)

    return lambda model, x: model(x) * len(next(iter(vars(bag)))), rename


def a_slight_change(monkeypatch):
    """No comparison of one member's loss would see it."""
    hidden = memoryview(array.array("d", [1.0]))
    return lambda model, x: F.dropout(model(x)) * hidden[0], lambda: hidden.__setitem__(0, hidden[0] + 1e-6)


def a_gradient(monkeypatch):
    other = torch.ones(1)
    other.grad = torch.ones(1)
    return lambda model, x: model(x) * other.grad, lambda: setattr(other, "grad", other.grad + 1)


def a_tensors_length(monkeypatch):
    bank = torch.ones(1)
    return lambda model, x: model(x) * len(bank), lambda: bank.resize_(len(bank) + 1)


def a_reloaded_function(monkeypatch):
    def loss(model, x, scale=1.0):
        return model(x) * scale

    return loss, lambda: setattr(loss, "__defaults__", (loss.__defaults__[0] + 1,))


def an_array_as_a_tensor(monkeypatch):
    scale = np.ones(1, np.float32)
    return lambda model, x: model(x) * torch.from_numpy(scale), lambda: np.add(scale, 1, out=scale)


CHANGES = [
    a_renamed_attribute,
    *(a_gradient, a_tensors_length, a_reloaded_function, an_array_as_a_tensor),
    *(a_scheduler, a_user_dict, an_extensions_memory, a_file, a_librarys_global, a_local_import, a_slight_change),
    *(closure, a_global, an_attribute, a_class_attribute, a_computed_name, a_nested_container, an_array),
    *(a_tensor_in_place, a_tensors_data, a_tensors_item, a_branch, the_environment),
]


@pytest.mark.parametrize("make", CHANGES)
def test_a_changed_value_that_the_loss_reads(make, monkeypatch, traced_only):
    loss, change = make(monkeypatch)
    pair, x = Pair(mlp(), loss, chunk_size=4, lr=0), torch.randn(4, 6)
    for _ in range(3):
        pair.check(x)
    for _ in range(2):
        change()
        pair.check(x)
        assert pair.is_compiled
        assert make is a_branch or pair.was_traced_anew == (make is not a_tensor_in_place)
    assert len(pair.graphs.signatures) == 1 + (make is a_branch), "a number alone must need no new compilation"


def test_a_file_that_an_extension_reads(tmp_path, traced_only):
    path = str(tmp_path / "scale")
    pair = Pair(mlp(), lambda model, x: model(x) * load_file(path)["scale"], chunk_size=4)
    for scale in (1.0, 1.0, 2.0):
        save_file({"scale": torch.tensor(scale)}, path)
        pair.check(classification(0)[0])


def test_what_the_loss_does_not_read_may_change(traced_only):
    settings = Settings()
    pair, x = Pair(mlp(), settings.loss), torch.randn(4, 6)
    pair.check(x)
    settings.unrelated.append(1)
    pair.check(x)
    assert not pair.was_traced_anew


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model[1], "p", 0.1),
        lambda model: model.append(nn.ReLU()),
        lambda model: model[0].register_forward_hook(lambda module, inputs, output: -output),
        lambda model: setattr(model[0].weight, "data", model[0].weight.detach() * 2),
    ],
)
def test_a_changed_module(change, traced_only):
    model = nn.Sequential(nn.Linear(6, 3), nn.Dropout())
    pair, x = Pair(model, probe, chunk_size=4), torch.randn(4, 6)
    for _ in range(3):
        pair.check(x)
    change(model)
    pair.check(x)
    assert pair.is_compiled


def test_a_changed_batch(traced_only):
    def loss(model, batch):
        batch["x"].mul_(batch["scale"])
        return model(batch["x"])[:, : len(batch["name"])] * torch.as_tensor(batch["array"])

    pair = Pair(mlp(), loss, chunk_size=4)
    batch = {"x": torch.randn(4, 6), "scale": 2.0, "name": "ab", "array": np.ones(1, np.float32)}
    for change in [{}, {}, {"scale": 3}, {"x": torch.randn(5, 6)}, {"name": "a"}, {"array": np.zeros(1, np.float32)}]:
        batch |= change
        before = batch["x"].clone()
        pair.check(batch)
        assert pair.is_compiled
        assert torch.equal(batch["x"], before)


def counting():
    counter = itertools.count()
    return lambda model, x: model(x) + 1e-9 * next(counter)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda model, x: model(x) + 1e-7 * (time.perf_counter() % 1), "changes by itself"),
        (lambda model, x: model(x) * np.random.rand(), "generator"),
        (lambda model, x: model(x) * random.random(), "generator"),
        (lambda model, x: model(x) * x.tolist()[0][0], "tolist"),
        (lambda model, x: model(x) * x.numpy().sum(), "numpy"),
        (lambda model, x: model(x) * torch.tensor([x[0, 0]]), "list of tensors"),
        (lambda model, x: model(x) * torch.Tensor([x[0, 0]]), "list of tensors"),
        (lambda model, x: model(x)[:, [x[0, :3].argmax()]], "list of tensors"),
        (lambda model, x: model(x[x[:, 0] > -9]), "shape"),
        (lambda model, x: model(x) * (torch.rand(()).item() + 1), "chance"),
        (lambda model, x: model(x) * (es.member_numbers().start > 2), "numbers"),
        (counting(), "changes by itself"),
    ],
)
def test_what_cannot_be_traced_runs_as_before_with_one_notice(loss, reason, traced_only):
    pair = Pair(mlp(), loss, chunk_size=2)
    for step in range(3):
        pair.check(classification(step)[0])
    assert not pair.is_compiled
    assert [reason in notice for notice in pair.notices] == [True]


def test_a_loss_that_counts_its_calls_is_still_called(traced_only):
    calls = [0]

    def loss(model, x):
        calls[0] += 1
        return model(x) * (calls[0] < 30)

    trainer = es.Trainer(es.OpenES(mlp(), population=8), loss, compile=True)
    losses = [trainer.step(torch.ones(4, 6)).loss for _ in range(30)]
    assert losses[0] != 0
    assert losses[-1] == 0


TASK = """
import torch, es

class Scale:
    def __getitem__(self, _):
        return float(SCALE[0])

SCALE = {}

def batch(step, size):
    SCALE[0] = int(step < 3)
    return torch.ones(size, 2)

task = es.Task(model=torch.nn.Linear(2, 1), loss=lambda model, x: model(x) * Scale()[0], batch=batch)
"""


@pytest.mark.parametrize(
    ("holder", "expected"), [("[1]", "on"), ("[1, torch.nn.LSTM(1, 1)]", "on"), ("memoryview(bytearray(1))", "off")]
)
def test_the_command_compiles_only_what_it_can_see_into(holder, expected, tmp_path, traced_only):
    (tmp_path / "scaled.py").write_text(TASK.format(holder))
    train = ["train", f"--out={tmp_path / 'run'}", "--lr-schedule=constant"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("es.run.evolution._WORTHWHILE_SECONDS", {"cpu": 0})
        assert main([*train, f"{tmp_path / 'scaled.py'}:task", "--steps=5", "--device=cpu"]) == 0
    assert compile_setting(tmp_path / "run") == expected
    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert [row["loss"] == 0 for row in rows] == [False, False, False, True, True]


def test_too_many_shapes_stop_the_compiling_and_a_resume_keeps_the_count(traced_only, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "MOST_COMPILED", 2)
    pair = Pair(mlp(), probe, chunk_size=4)
    for rows in (4, 5):
        pair.check(torch.randn(rows, 6))
    pair.compiled.save(tmp_path)
    resumed = Pair(mlp(), probe, chunk_size=4)
    resumed.compiled.load(tmp_path)
    for rows in (6, 5, 7, 4):
        resumed.check(torch.randn(rows, 6))
        assert resumed.is_compiled == (rows < 6)
    assert "pad batches" in resumed.notices[0]


def test_repeated_blocks_are_compiled_once(traced_only, monkeypatch):
    monkeypatch.setattr(compiler, "_compiled", {})
    model = for_text("transformer:width=8,depth=6")[0].double()
    Pair(model, probe, chunk_size=4).check(torch.randint(256, (2, 9)))
    assert len(compiler._compiled) == 3  # before the blocks, a block, and after them


def test_wrong_compiled_code_is_found(monkeypatch):
    def miscompiled(graph, examples, caller):
        return lambda *inputs: [output + 1 for output in graph(*inputs)]

    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler, "_compile", miscompiled)
    pair = Pair(mlp(), probe, chunk_size=4)
    pair.check(torch.randn(4, 6))
    assert "compiled form is wrong" in pair.notices[0]


def test_compiled_code_that_fails_gives_way_to_vmap(monkeypatch):
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler, "_compile", lambda *_: lambda *inputs: 1 / 0)
    pair = Pair(mlp(), probe, chunk_size=4)
    pair.check(torch.randn(4, 6))
    assert pair.notices == ["the loss runs uncompiled, as its compiled form fails: division by zero"]
    assert pair.compiled.chunk_size == 4


def test_other_kinds_of_generation_say_that_they_are_not_compiled(caplog):
    def each(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    for strategy in (
        es.ActivityES(mlp(), estimator="full"),
        es.CompactGA(mlp(), confidence=0.9),
        es.CMAES(np.zeros(3)),
    ):
        caplog.clear()
        loss = each if strategy.space.module else lambda x, _: x.sum()
        es.Trainer(strategy, loss, compile=True).step(classification())
        assert caplog.text.count("uncompiled") == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.xdist_group("inductor")  # A process's first compilation is by far its slowest.
def test_inductor_gives_the_losses_and_a_resume_its_bits(device, tmp_path):
    start = nn.Sequential(mlp(), nn.Dropout()).to(device)

    def batch(step):
        return [part.to(device) for part in classification(step)]

    pair = Pair(copy.deepcopy(start), cross_entropy, chunk_size=4)
    for step in range(4):
        pair.check(batch(step))
        if step == 1:
            pair.compiled.save(tmp_path)
    assert pair.is_compiled
    assert not pair.compiled._notified

    resumed = es.Trainer(es.OpenES(start, population=8), cross_entropy, compile=True)
    resumed.load(tmp_path)
    for step in (2, 3):
        resumed.step(batch(step))
    assert same(start, pair.strategy.space.module)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cnn", "transformer", "tied"])
def test_cuda_graphs_follow_the_batch_and_sigma(name):
    model, x = MODELS[name]()
    pair = Pair(model.cuda(), probe, chunk_size=4)
    for step in range(4):
        pair.check(x.roll(step, 0).cuda(), tolerance=1e-3)
        pair.strategy.sigma *= 2
    assert not pair.compiled._notified
    assert [type(chunk.trace._program).__name__ for chunk in pair.graphs._chosen.values()] == ["CudaGraph"]


@pytest.mark.gpu
def test_cuda_graphs_outlive_the_first_one(monkeypatch):
    monkeypatch.setattr(backend, "_KEPT", 2)
    pair = Pair(mlp().cuda(), probe, chunk_size=4)
    for rows in (4, 4, 5, 5, 6, 6, 5, 6):
        pair.check(torch.randn(rows, 6, device="cuda"), tolerance=1e-3)
        gc.collect()
        torch.cuda.empty_cache()
    assert not pair.compiled._notified


def test_a_failed_capture_leaves_the_compiled_program_running(traced_only, monkeypatch):
    def failing(program, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr("es.evaluation.compile.compiler.CudaGraph", failing)
    pair = Pair(mlp(), probe, chunk_size=4)
    pair.check(torch.randn(4, 6))
    pair.graphs._chosen[4].trace.may_capture = True
    pair.check(torch.randn(4, 6))
    assert pair.is_compiled
    assert "capture failed" in pair.notices[0]


def compile_setting(folder):
    return tomllib.loads((folder / "config.toml").read_text()).get("compile")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("digits --steps 2", "off"),
        ("digits --steps 2 --compile on", "on"),
        ("digits --steps 1000000 --target 0 --validate-every 1", "on"),
        ("digits --seconds 1000 --target 0 --validate-every 1", "on"),
        ("digits --seconds 1000 --steps 2", "off"),
        ("digits --seconds 1000 --target 0 --validate-every 1 --method activity --estimator full", "off"),
        ("digits --seconds 1000 --target 0.3 --validate-every 1 --method activity --model=mlp", "on"),
    ],
)
def test_the_command_records_whether_it_compiles(flags, expected, tmp_path, traced_only, caplog):
    assert main(["train", "--model=linear", *flags.split(), "--device=cpu", f"--out={tmp_path}"]) == 0
    assert compile_setting(tmp_path) == expected
    assert (NO_COMPILER in caplog.text) == (expected == "on")


def test_the_bits_are_the_same_on_two_workers(openmpi):
    first, second = printed(openmpi.python(2, PROGRAMS / "compiled.py"))
    assert first["together"] == first["alone"] == second["together"]
    assert len(first["together"][1]) == 4  # two batch shapes, each with a full chunk and a shorter one
