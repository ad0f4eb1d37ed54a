import gzip
import io
import json
import struct
import zipfile
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch

import es
from es.cli import main
from es.data import builtin, datasets, supervised
from es.data.datasets import as_examples
from es.run.config import ES
from es.run.kinds import load_task
from tests.processes import python
from tests.support import against_members, same

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(256, size=(60, 6, 7), dtype=np.uint8), np.arange(60) % 3
TEXT = "the quick brown fox jumps over the lazy dog\n" * 60


def load(name, model=None, data=None, seed=0):
    given = {"task": str(name), "model": model, "data": data and str(data), "seed": seed}
    settings = ES.resolve({key: value for key, value in given.items() if value is not None})
    return load_task(settings, torch.device("cpu"))


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def assert_same_task(first, second):
    torch.testing.assert_close(first.batch(3, 8), second.batch(3, 8), rtol=0, atol=0)
    assert first.metrics("test") == second.metrics("test")


@pytest.mark.parametrize(
    "model", ["linear", "mlp:width=8,depth=3", "cnn:width=4,depth=4", "transformer:width=8,depth=2"]
)
@pytest.mark.parametrize("shape", [(6, 7), (3, 9, 5), (9, 5, 3)])
def test_every_model_is_batched_on_every_image(tmp_path, model, shape):
    task = load(npz(tmp_path, x=RNG.random((60, *shape)), y=LABELS), model)
    assert 0 <= task.metrics("test")["accuracy"] <= 1
    x, y = task.batch(0, 4)
    assert against_members(task.task.model, (x.double(), y), task.task.loss) == ""


def test_the_default_mlp_has_two_hidden_layers_of_256():
    shapes = [list(p.shape) for p in load("digits").task.model.parameters() if p.ndim == 2]
    assert shapes == [[256, 64], [256, 256], [10, 256]]


def test_splits_are_disjoint_and_an_epoch_sees_each_example_once(tmp_path):
    task = load(npz(tmp_path, x=np.arange(100.0), y=np.arange(100) % 2), "linear")
    seen = torch.cat([task.batch(step, 20)[0] for step in range(7)]).flatten().tolist()
    assert len(set(seen[:70])) == 70
    assert sorted(seen[:70]) == sorted(seen[70:])
    assert seen[:70] != seen[70:]
    assert sorted(task.batch(0, 1000)[0].flatten().tolist()) == sorted(seen[:70])
    held_out = []
    task.task.model.register_forward_pre_hook(lambda _, inputs: held_out.extend(inputs[0].flatten().tolist()))
    task.metrics("validation"), task.metrics("test")
    assert sorted(seen[:70] + held_out) == list(range(100))


@pytest.mark.parametrize("x", [IMAGES, np.arange(60.0), np.eye(60)], ids=["images", "numbers", "one-hot"])
def test_equal_inputs_stay_in_one_split(x):
    splits = as_examples(datasets.Arrays("copies", np.concatenate([x] * 5), np.arange(300) % 7)).splits
    assert [len(rows) for rows in splits.values()] == [210, 30, 60]
    assert [len(set(rows % 60)) for rows in splits.values()] == [42, 6, 12]


def test_copies_of_a_given_test_are_not_trained_on():
    examples = as_examples(datasets.Arrays("copies", IMAGES, LABELS, IMAGES[:9], LABELS[:9]))
    assert sorted([*examples.splits["train"], *examples.splits["validation"]]) == list(range(9, 60))
    assert examples.splits["test"].tolist() == list(range(60, 69))
    assert examples.notes == ["examples that both x and x_test have, left out of one: 9"]
    same_twice = as_examples(datasets.Arrays("copies", IMAGES, LABELS, IMAGES, LABELS))
    assert sorted(np.concatenate(list(same_twice.splits.values()))) == list(range(60))


@pytest.mark.parametrize(("inputs", "rows"), [(4, 60), (30, 3000)])
def test_common_inputs_are_all_trained_on(inputs, rows):
    x = np.c_[np.arange(rows) % inputs % 2, np.arange(rows) % inputs // 2]
    splits = as_examples(datasets.Arrays("grid", x, x.sum(1) % 2)).splits
    assert (len(np.unique(x[splits["train"]], axis=0)), len(splits["test"])) == (inputs, rows // 5)


@pytest.mark.parametrize("are_copies", [True, False])
def test_rows_that_all_repeat_often_are_spread_only_if_their_labels_differ(are_copies):
    x = np.tile(np.random.default_rng(0).normal(size=(30, 2)), (50, 1))
    splits = as_examples(datasets.Arrays("few", x, np.arange(1500) % (2 if are_copies else 7))).splits
    assert set(splits["test"] % 30).isdisjoint(splits["train"] % 30) == are_copies


@pytest.mark.parametrize("copies", [1, 5])
def test_a_model_ignores_a_counter_among_the_columns(tmp_path, copies):
    x = np.c_[np.random.default_rng(0).normal(size=60), 1000 + np.arange(60)].repeat(copies, 0)
    model = load(npz(tmp_path, x=x, y=x[:, 1] > 1030)).task.model
    first, other_counter, other_value = model(torch.tensor([[1.0, 1000], [1.0, 1059], [2.0, 1000]])).tolist()
    assert first == pytest.approx(other_counter, abs=1e-6)
    assert first != pytest.approx(other_value, abs=1e-3)


def test_the_seed_fixes_weights_and_batches():
    first, again, other = load("digits"), load("digits"), load("digits", seed=1)
    assert_same_task(first, again)
    assert not same(first.task.model, other.task.model)
    assert not torch.equal(first.batch(0, 8)[0], other.batch(0, 8)[0])


@pytest.mark.parametrize(
    "change",
    [
        {"x": IMAGES.astype(np.float64)},
        {"x": np.asfortranarray(IMAGES.astype(">i4"))},
        {"x": IMAGES[..., None]},
        {"y": LABELS + 1},
        {"y": np.eye(3)[LABELS]},
        {"y": np.eye(3, dtype=bool)[LABELS]},
        {"y": LABELS.astype(float)[:, None]},
        {"y": np.array(["ant", "bee", "cat"])[LABELS]},
    ],
)
def test_arrays_as_people_save_them(tmp_path, change):
    clean = load(npz(tmp_path, x=IMAGES, y=LABELS))
    assert_same_task(load(npz(tmp_path, **{"x": IMAGES, "y": LABELS} | change)), clean)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES, "arr_1": LABELS}, "no array 'x'; it has: arr_0, arr_1. Name the arrays"),
        ({"x": IMAGES, "X_train": IMAGES, "y": LABELS}, "both x and X_train"),
        ({"x": IMAGES, "y": LABELS, "test_x": IMAGES}, "no array 'y_test'"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES, "y_test": LABELS + 1}, "y_test has the label 3, which y lacks"),
        ({"x": np.arange(900), "y": np.arange(900.0) % 26}, "26 different whole numbers.*--kind regression"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES}, "no array 'y_test'"),
        ({"x": IMAGES, "y": LABELS[1:]}, "same number of rows"),
        ({"x": IMAGES[:3], "y": LABELS[:3]}, "at least 10"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES[:, 1:], "y_test": LABELS}, "those of x_test"),
        ({"x": np.where(LABELS == 2, np.nan, 1.0), "y": LABELS}, "x holds NaN.*row 2"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "never unpickled"),
        ({"x": LABELS.astype(str), "y": LABELS}, "real numbers"),
        ({"x": IMAGES, "y": LABELS * 0}, "nothing to learn"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    with pytest.raises(es.InputError, match=message):
        load(npz(tmp_path, **arrays))


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "X Y X_test Y_test",
        "x y test_x test_y",
        "trainX trainY testX testY",
        "train_images train_labels test_images test_labels",
    ],
)
def test_arrays_as_people_name_them(tmp_path, names):
    arrays = IMAGES[9:], LABELS[9:], IMAGES[:9], LABELS[:9]
    clean = load(npz(tmp_path, **dict(zip(["x", "y", "x_test", "y_test"], arrays, strict=True))))
    named = load(npz(tmp_path, **dict(zip(names.split(), arrays, strict=True))))
    assert_same_task(named, clean)
    assert named.about.endswith("9 test")


def test_arrays_that_are_not_used_are_named(tmp_path):
    task = load(npz(tmp_path, x=IMAGES, y=LABELS, labels=["ant", "bee", "cat"], x_val=IMAGES, y_val=LABELS))
    assert task.about.endswith("not used: labels, x_val, y_val")


@pytest.mark.parametrize(
    ("y", "about"),
    [
        (np.arange(60) * 1000.0, "regression on 1 "),
        (np.arange(60) * 1000, "regression on 1 "),
        (18.0 + np.arange(900) % 49, "regression on 1 "),
        (18 + np.arange(900) % 49, "regression on 1 "),
        ((np.arange(60) * 1000).astype(str), "60 classes"),
        (np.arange(900) % 150, "150 classes"),
        (np.eye(5)[LABELS], "5 classes"),
        (np.eye(3)[LABELS] + np.eye(3)[0], "regression on 3 "),
    ],
)
def test_y_gives_the_kind_of_task(tmp_path, y, about):
    assert load(npz(tmp_path, x=np.arange(len(y)), y=y), "linear").about.startswith(about)


@pytest.mark.parametrize(
    ("arrays", "about"),
    [
        ({"y": np.arange(60) * 1000}, "60 classes"),
        ({"y": np.arange(60) * 1000.0}, "60 classes"),
        ({"y": np.eye(3)[LABELS]}, "regression on 3 "),
        ({"y": LABELS, "x_test": IMAGES, "y_test": LABELS + 1}, "4 classes"),
        ({"y": LABELS, "test_x": IMAGES[:9], "test_y": LABELS[:9], "X": IMAGES}, "42 train, 6 validation, 12 test"),
    ],
)
def test_a_run_of_the_first_rules_keeps_its_task(tmp_path, arrays, about):
    stored = datasets.read_npz(str(npz(tmp_path, x=IMAGES, **arrays)), rules=1)
    assert about in supervised.build(as_examples(stored, by_content=False), "linear", 0).about


def test_a_run_of_the_second_rules_keeps_its_classes(tmp_path):
    stored = datasets.read_npz(str(npz(tmp_path, x=np.arange(900), y=18.0 + np.arange(900) % 49)), rules=2)
    assert len(as_examples(stored).recipe.classes) == 49


def test_cross_entropy_is_not_rounded_to_the_type_of_the_logits():
    logits, labels = torch.randn(4, 5, 256).bfloat16(), torch.randint(256, (4, 6))
    expected = -logits.float().log_softmax(2).gather(2, labels[:, 1:, None])[..., 0]
    torch.testing.assert_close(builtin.next_byte_loss(lambda _: logits, labels), expected)
    torch.testing.assert_close(supervised.cross_entropy(lambda _: logits[0], (None, labels[0, 1:])), expected[0])


def test_damaged_archives_are_refused_before_allocating(tmp_path):
    path = npz(tmp_path, x=IMAGES, y=LABELS)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(es.InputError, match=r"as an \.npz file"):
        load(path)
    for rows, message in [(10**6, "cut short"), (10**13, "over the limit")]:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows,)})
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", header.getvalue()), archive.writestr("y.npy", header.getvalue())
        with pytest.raises(es.InputError, match=message):
            load(path)


def test_regression_learns_in_the_datas_own_units_and_notices_changed_data(tmp_path, capsys):
    x = RNG.normal(500, 100, (300, 3))
    y = x @ [1.0, -2.0, 0.5] + 7000
    out = ["--out", str(tmp_path / "run")]
    flags = ["--model", "linear", "--steps", "150", "--population", "16", "--lr", "0.05"]
    assert main(["train", str(npz(tmp_path, x=x, y=y)), *flags, *out]) == 0
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["test"]["loss"] < 0.01 * y.var()
    npz(tmp_path, x=x, y=-y)
    assert main(["train", "--resume", *out]) == 2
    assert "data have changed" in capsys.readouterr().err
    assert main(["eval", out[1]]) == 2
    assert "could now be held out" in capsys.readouterr().err


def write_idx(folder, suffix=""):
    for stem, array in {
        "train-images": IMAGES,
        "train-labels": LABELS,
        "t10k-images": IMAGES[:9],
        "t10k-labels": LABELS[:9],
    }.items():
        data = (
            bytes([0, 0, 8, array.ndim])
            + struct.pack(f">{array.ndim}I", *array.shape)
            + array.astype(np.uint8).tobytes()
        )
        (folder / f"{stem}-idx{array.ndim}-ubyte{suffix}").write_bytes(gzip.compress(data) if suffix else data)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_zipped_or_not(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    expected = load(npz(tmp_path, x=IMAGES, y=LABELS, x_test=IMAGES[:9], y_test=LABELS[:9]))
    assert_same_task(load("fashion-mnist", data=tmp_path), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:6], "not an IDX file"),
        (lambda data: data[:4] + b"\xff" * 12, "over the limit"),
        (lambda data: gzip.compress(data)[:-20], "cannot read"),
    ],
)
def test_damaged_idx_files_are_named(tmp_path, damage, message):
    write_idx(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(es.InputError, match=message):
        load("mnist", data=tmp_path)


def test_without_data_mnist_comes_from_openml(monkeypatch):
    server = SimpleNamespace(up=True)

    def fetch_openml(name, **options):
        if not server.up:
            raise URLError("no route")
        assert name == "mnist_784"
        return RNG.integers(256, size=(60, 784)).astype(float), LABELS.astype(str).astype(object)

    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch_openml)
    monkeypatch.setattr("es.data.datasets._MNIST_TRAIN_SIZE", 50)
    assert "3 classes; examples: 45 train, 5 validation, 10 test" in load("mnist").about
    server.up = False
    with pytest.raises(es.InputError, match=r"cannot fetch mnist.*--data"):
        load("mnist")


def test_text_is_batched_causal_and_read_however_it_was_saved(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    task, other = (load(tmp_path / name, "transformer:width=8,depth=1,context=12") for name in ("a.txt", "b.txt"))
    assert_same_task(task, other)
    windows = task.batch(0, 3)
    assert all(bytes(window.tolist()).decode() in TEXT for window in windows)
    torch.testing.assert_close(task.task.model(windows[:, :12])[:, :5], task.task.model(windows[:, :5]))
    assert against_members(task.task.model, windows, task.task.loss) == ""


def test_a_language_model_learns(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    flags = ["--model", "transformer:width=16,depth=1,context=8", "--population", "64", "--steps", "60", "--lr", "0.03"]
    assert main(["train", str(tmp_path / "a.txt"), *flags, "--chunk-size", "32", "--out", str(tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["test"]["bits_per_byte"] < 6.5


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        (b"short", None, "has 5 bytes"),
        (TEXT.encode(), "cnn", "use transformer"),
    ],
)
def test_bad_text_is_named(tmp_path, data, model, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(es.InputError, match=message):
        load(tmp_path / "a.txt", model)


def test_a_wrong_name_is_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "wrong.py").write_text(
        "import sys, es.cli, backprop_baseline.cli\n"
        "statuses = [cli.main(['train', 'digts']) for cli in (es.cli, backprop_baseline.cli)]\n"
        "print(statuses, 'torch' in sys.modules)"
    )
    assert python("wrong.py", cwd=tmp_path, cold=True).stdout.strip() == "[2, 2] False"
