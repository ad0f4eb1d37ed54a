"""A user's loaders give what a plain loop would see, and held-out data give the whole set's loss."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, TensorDataset

import es
from es.cli import main
from es.data import held_out

ROWS = torch.arange(64.0)[:, None]
_draws = torch.Generator().manual_seed(0)
X = torch.randn(1100, 4, generator=_draws)
Y = (X[:, :3] + torch.randn(1100, 3, generator=_draws) + torch.tensor([1.5, 0, -1])).argmax(1)
SORTED = X[Y.argsort()], Y.sort().values


def batches(data, count, size=16):
    task = es.Task(model=nn.Linear(1, 1), loss=print, data=data)
    return [task.batch(step, size) for step in range(count)]


class Scaling(DataLoader):
    def __iter__(self):
        return (batch / 100 for batch in super().__iter__())


class Quarter(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(16 * self.epoch, 16 * self.epoch + 16))


class Counting(Quarter):
    set_epoch = property()

    def __iter__(self):
        rows = super().__iter__()
        self.epoch += 1
        return rows


class Sharded(IterableDataset):
    set_epoch = Quarter.set_epoch

    def __iter__(self):
        return iter(ROWS.chunk(4)[self.epoch])


@pytest.mark.parametrize(
    ("data", "scale"),
    [
        (Scaling(ROWS, 16), 100),
        (DataLoader(ROWS, 8, sampler=Quarter()), 1),
        (Scaling(ROWS, 8, sampler=Quarter()), 100),
        (DataLoader(ROWS, batch_sampler=torch.utils.data.BatchSampler(Quarter(), 8, False)), 1),
        (DataLoader(Sharded(), 8), 1),
        (DataLoader(ROWS, 16, sampler=DistributedSampler(ROWS, 1, 0, shuffle=False)), 1),
    ],
)
def test_a_loader_gives_what_a_plain_loop_over_its_epochs_would(data, scale):
    assert torch.equal(torch.cat(batches(data, 64 // (data.batch_size or 8))), ROWS / scale)


@pytest.mark.parametrize("run", ["scaling", "turning"])
def test_a_stored_run_that_bypassed_its_loader_resumes_on_the_same_data(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "stored/release_0_2_0/own_loop", ".", dirs_exist_ok=True)
    for path in (Path(run, "config.toml"), Path(run, "provenance.json")):
        path.write_text(path.read_text().replace("@INPUTS@", str(tmp_path)))
    code = Path("task.py").read_text()
    Path("task.py").write_text(code.replace("arange(32.0)", "arange(1.0, 33.0)"))
    assert main(["train", "--resume", f"--out={run}", "--steps=3"]) == 2
    assert "data have changed" in capsys.readouterr().err
    Path("task.py").write_text(code)
    for steps in (3, 4):
        assert main(["train", "--resume", f"--out={run}", f"--steps={steps}"]) == 0
    assert main(["replay", run, "--out=again.safetensors"]) == 0


def test_counting_an_epochs_steps_uses_up_no_epoch_of_the_sampler():
    feed = es.Task(model=nn.Linear(1, 1), loss=print, data=DataLoader(ROWS, 8, sampler=Counting())).batch
    assert feed.steps_per_epoch(8) == 2
    feed.begin(0)
    assert torch.equal(torch.cat([feed(step, 8) for step in range(8)]), ROWS)


def test_a_subclass_shuffles_by_the_seed_and_not_by_its_own_generator():
    first, second = (
        torch.cat(batches(Scaling(ROWS, 16, shuffle=True, generator=torch.Generator().manual_seed(seed)), 8))
        for seed in (1, 2)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first[:64], first[64:])


@pytest.mark.parametrize("examples", [list(X[:8]), list(X[:4].double().numpy()), list(X[:1]), list(X[:2, 0])])
def test_a_short_list_of_arrays_is_one_of_examples(examples):
    (batch,) = batches(examples, 1)
    assert batch.dtype == torch.float32
    assert sorted(batch.tolist()) == sorted(example.tolist() for example in examples)


def test_fit_trains_on_eight_examples_and_refuses_a_list_that_could_be_columns():
    model = nn.Linear(4, 1)
    es.fit(model, lambda f, x: (f(x) - 1).square(), list(X[:8]), steps=60, population=32, progress="none")
    assert (model(X[:8]) - 1).square().mean() < 0.05
    with pytest.raises(es.InputError, match="could be examples or columns"):
        batches([X, X + 1], 1)


def macro_f1(model, batch):
    guess, truth = F.one_hot(model(batch[0]).argmax(1), 3), F.one_hot(batch[1], 3)
    return 2 * (guess * truth).sum(0) / (guess + truth).sum(0).clamp(min=1)


def recall(model, batch):
    return int(((model(batch[0]).argmax(1) == 2) & (batch[1] == 2)).sum()) / int((batch[1] == 2).sum())


def each(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


OF_THE_SET = {
    "macro-F1": lambda model, batch: macro_f1(model, batch).mean(),
    "F1 by class": macro_f1,
    "recall": recall,
    "root": lambda model, batch: each(model, batch).mean().sqrt(),
    "sum": lambda model, batch: each(model, batch).sum(),
}
MEANS = {
    "each": each,
    "mean": lambda model, batch: each(model, batch).mean(),
    "selected": lambda model, batch: each(model, batch)[batch[1] > 0],
    "ignored": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], ignore_index=0),
    "masked": lambda model, batch: (each(model, batch) * (batch[1] > 0)).sum() / (batch[1] > 0).sum(),
}


class Once(IterableDataset):
    def __init__(self, x, y):
        self.examples = zip(x, y, strict=True)

    def __iter__(self):
        return self.examples


class Halving(DataLoader):
    def __iter__(self):
        return ((x / 2, y) for x, y in super().__iter__())


FORMS = {
    "tensors": lambda x, y: (x, y),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 128),
    "sampler that is read once": lambda x, y: DataLoader(TensorDataset(x, y), 128, sampler=iter(range(len(x)))),
    "subclass": lambda x, y: Halving(TensorDataset(2 * x, y), 128),
    "stream that is read once": Once,
}


def guesser():
    model = nn.Linear(4, 3, bias=False)
    nn.init.eye_(model.weight)
    return model


def validated(model, loss, data, times=1):
    task = es.Task(model=model, loss=loss, validation=data)
    return [task.evaluate(model, "validation")["loss"] for _ in range(times)]


@pytest.mark.parametrize("form", FORMS)
def test_validation_gives_the_sets_own_value_and_takes_a_mean_in_pieces(form, caplog):
    model, sizes = guesser(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for name, loss in (OF_THE_SET | MEANS).items():
        for data in ((X, Y), SORTED):
            expected = torch.as_tensor(loss(model, data)).mean().item()
            sizes.clear()
            assert validated(model, loss, FORMS[form](*data), 2) == [pytest.approx(expected, rel=1e-5)] * 2, name
            assert max(sizes) <= 512 or name in OF_THE_SET, name
    assert caplog.text == ""


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("form", [list, Streamed])
def test_a_loaders_own_function_collates_the_whole_set(form):
    def time_first(examples):
        x, y = zip(*examples, strict=True)
        return pad_sequence(x), torch.stack(y)

    def loss(model, batch):
        return macro_f1(model, (batch[0].sum(0), batch[1])).mean()

    examples = [(X[row : row + 1 + row // 40], Y[row]) for row in range(200)]
    expected = loss(guesser(), time_first(examples)).item()
    assert (
        validated(guesser(), loss, DataLoader(form(examples), 32, collate_fn=time_first), 2)
        == [pytest.approx(expected)] * 2
    )


def test_a_noisy_loss_draws_the_same_at_the_first_validation_as_later():
    loader = DataLoader(X.split(100), batch_size=None)
    task = es.Task(model=guesser(), loss=lambda model, batch: torch.rand(len(batch)), validation=loader)

    def validate():
        torch.manual_seed(0)
        return task.evaluate(task.model, "validation")

    assert validate() == validate()


def test_a_noisy_mean_stays_in_pieces():
    def loss(model, batch):
        assert len(batch[0]) <= 512
        return (each(model, batch) + torch.randn(len(batch[0]))).mean()

    torch.manual_seed(0)
    assert validated(guesser(), loss, (X, Y)) == [pytest.approx(each(guesser(), (X, Y)).mean().item(), abs=0.15)]


def test_batches_that_cannot_be_joined_give_a_mean_and_refuse_anything_else():
    cuts = [(slice(0, 100), 1), (slice(100, 400), 2), (slice(400, None), 6)]
    ragged = DataLoader(Streamed([(X[cut, None].expand(-1, length, 4), Y[cut]) for cut, length in cuts]), None)

    def pooled(loss):
        return lambda model, batch: loss(model, (batch[0].mean(1), batch[1]))

    for name, loss in MEANS.items():
        expected = loss(guesser(), (X, Y)).mean().item()
        assert validated(guesser(), pooled(loss), ragged) == [pytest.approx(expected, rel=1e-5)], name
    for loss in OF_THE_SET.values():
        with pytest.raises(es.InputError, match="its batches cannot be joined"):
            validated(guesser(), pooled(loss), ragged)


def test_a_loss_that_needs_one_size_of_batch_is_averaged_over_its_batches():
    def loss(model, batch):
        return (each(model, batch) * torch.ones(100)).mean()

    expected = each(guesser(), (X, Y)).mean().item()
    assert validated(guesser(), loss, DataLoader(TensorDataset(X, Y), 100)) == [pytest.approx(expected)]


def test_a_whole_set_that_would_fill_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(held_out, "_ROOM", 4 * 200**2)
    with pytest.raises(es.InputError, match="already makes a tensor of"):
        validated(guesser(), lambda f, x: (x @ x.T).numel(), DataLoader(X, 64))
    assert validated(guesser(), lambda f, x: (x @ x.T).numel(), DataLoader(X, len(X))) == [len(X) ** 2]


def test_a_stream_that_is_read_once_and_is_too_large_to_keep_is_refused(monkeypatch):
    monkeypatch.setattr(held_out, "_KEPT_ELEMENTS", 100)
    with pytest.raises(es.InputError, match="gave 0 batches this time"):
        validated(guesser(), each, Once(X, Y), 2)
