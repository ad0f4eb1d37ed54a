"""The curriculum, networks with no bias, `es compare`, and accuracy by frequency."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import backprop_baseline.cli
from es.cli import main
from es.data import datasets, supervised
from es.data.datasets import as_examples
from es.data.models import for_arrays
from tests.cli.test_report import Page
from tests.processes import python
from tests.support import against_members, same


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_early_images_are_the_low_frequencies_and_late_ones_are_shifted():
    def waves(side, frequency):
        return np.cos(2 * np.pi * frequency * np.arange(side) / side)

    image = (100 + 50 * np.outer(waves(64, 3), waves(32, 2)) + 30 * waves(32, 12))[None, None].astype(np.float32)
    curriculum = partial(supervised.curriculum, steps=100, seed=0)
    np.testing.assert_allclose(curriculum(image, 0)[0, 0], 100 + 50 * np.outer(waves(32, 3), waves(16, 2)), atol=0.05)
    assert [curriculum(image, step).shape[2] for step in (49, 60, 99, 500)] == [32, 64, 64, 64]

    dots = np.zeros((200, 2, 64, 64), np.float32)
    dots[:, 1, 30, 30] = 1
    moved = np.argwhere(curriculum(dots, 99))
    assert (moved[:, 1] == 1).all()
    assert set(moved[:, 2]) == set(moved[:, 3]) == {28, 29, 30, 31, 32}


@pytest.mark.parametrize("spec", ["cnn:width=2", "transformer:width=8,depth=1,heads=2,bias=false"])
def test_members_of_a_model_take_a_smaller_image(spec):
    against_members(for_arrays(spec, (1, 16, 12), 3), torch.randn(2, 1, 8, 6))


def test_a_curriculum_resumes_to_the_same_bits_and_runs_in_a_pipeline(capsys):
    flags = "train digits --model cnn:width=2 --curriculum on --steps 8 --batch-size 8 --threads 1 --lr 0.01"
    assert main([*flags.split(), "--method=activity", "--out=whole"]) == 0
    shutil.copytree("whole", "parts")
    max(Path("parts/checkpoints").iterdir()).unlink()
    assert main(["train", "--resume", "--out=parts"]) == 0
    assert same(*(load_file(f"{run}/model.safetensors") for run in ("whole", "parts")))

    assert backprop_baseline.cli.main([*flags.split(), "--out=one"]) == 0
    result = python("-m", "backprop_baseline", *flags.split(), "--workers=2", "--parallel=pipeline", "--out=two")
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in ("one", "two")), atol=1e-4, rtol=0)

    for words, message in [("", "images of any size"), ("--model cnn --seconds 1", "give --steps")]:
        assert main(["train", "digits", "--curriculum=on", *words.split()]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["linear:", "mlp:width=8,", "cnn:width=4,"])
def test_a_relu_network_with_no_bias_predicts_alike_at_any_brightness(name):
    examples = as_examples(datasets.read_digits())
    x = torch.from_numpy(examples.inputs(np.arange(50)))
    free, usual = (supervised.build(examples, f"{name}bias={bias}", 0).task.model for bias in ("false", "true"))
    for factor in (1e-3, 0.3, 40):
        torch.testing.assert_close(free(factor * x) / factor, free(x), atol=1e-5, rtol=1e-4)
        assert not torch.allclose(usual(factor * x) / factor, usual(x), atol=1e-2)


VALLEYS = """
import torch, es
model = torch.nn.Linear(1, 1, bias=False)
height = lambda model: (model.weight.square() - 1).square().sum()
evaluate = lambda model, split: {"loss": height(model)}
task = es.Task(model=model, loss=lambda model, batch: height(model), evaluate=evaluate)
"""


def test_compare_finds_the_barrier_between_two_valleys(capsys):
    Path("valleys.py").write_text(VALLEYS)
    for run, train, weight in (("a", main, -1.0), ("b", backprop_baseline.cli.main, 1.0)):
        assert train(["train", "valleys.py:task", "--steps=1", f"--out={run}"]) == 0
        save_file({"weight": torch.tensor([[weight]])}, f"{run}/model.safetensors")
    capsys.readouterr()
    assert main(["compare", "a", "b", "--points=5", "--out=line.svg"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["barrier"], found["metrics"]) == ({"loss": 1.0}, {"loss": [0, 0.5625, 1, 0.5625, 0]})
    assert "barrier 1<" in Path("line.svg").read_text()
    assert main(["compare", "a", "a"]) == 0
    said = capsys.readouterr()
    assert (json.loads(said.out)["barrier"], said.err) == ({"loss": 0}, "")

    for width in (2, 3):
        assert main(["train", "digits", f"--model=mlp:width={width}", "--steps=1", f"--out=w{width}"]) == 0
    refused = [("a w2", "different tasks"), ("w2 w3", "another model"), ("a b --out line.svg", "exists")]
    for words, message in [*refused, ("w2 w3", "differ in --model")]:
        assert main(["compare", *words.split()]) == 2
        assert message in capsys.readouterr().err


def test_accuracy_by_frequency_is_in_the_summary_and_the_report():
    labels = np.repeat(["common", "rare"], [97, 3])
    np.savez("d.npz", x=np.zeros(100), y=labels, x_test=np.zeros(3), y_test=["rare", "common", "rare"])
    assert backprop_baseline.cli.main(["train", "d.npz", "--model=linear", "--lr=0.3", "--steps=20", "--out=r"]) == 0
    rare, common = json.loads(Path("r/summary.json").read_text())["by_frequency"]
    assert [(row["name"], row["tested"], row["accuracy"]) for row in (rare, common)] == [
        ("rare", 2, 0),
        ("common", 1, 1),
    ]
    assert rare["in_training"] <= 3
    assert rare["in_training"] + common["in_training"] == 90
    assert any("against frequency" in title for title in Page(Path("report.html"), "r").figures)
