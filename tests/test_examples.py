"""The scripts in examples/ run as they are, and learn."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLES = Path(__file__).parent.parent / "examples"


def example(name):
    """Runs it, and returns its variables."""
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_count_errors():
    assert example("count_errors")["accuracy"] > 0.85


def test_sign_activations():
    found = example("sign_activations")
    assert found["accuracy"] > 0.93  # Training the output layer alone does not get this far.


def test_binary_weights():
    found = example("binary_weights")
    assert found["model"].weight.unique().tolist() == [-0.5, 0.5]
    assert found["accuracy"] > 0.8


def test_cartpole():
    found = example("cartpole")
    assert found["before"] < 50
    assert found["after"] > 400


def test_chiller_plant():
    found = example("chiller_plant")
    assert found["after"]["return"].mean() > found["before"]["return"].mean() + 0.5
    assert not found["after"]["violations"].any()


def test_fit_a_curve():
    found = example("fit_a_curve")
    np.testing.assert_allclose(found["result"].x, found["truth"], rtol=0.1)


def test_ask_and_tell():
    found = example("ask_and_tell")
    tracking_error = found["tracking_error"]
    assert tracking_error(found["strategy"].best.x) < tracking_error(found["start"]) / 4


def test_torch_simulator():
    found = example("torch_simulator")
    assert found["after"] > -20 > -100 > found["before"]


def test_diverse_policies():
    pytest.importorskip("ribs")  # It takes numba a while to compile, so it is not among the tools of `make dev`.
    assert example("diverse_policies")["scheduler"].result_archive.stats.coverage > 0.5


def test_tune_a_metric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = example("tune_a_metric")
    assert found["after"] > found["before"] + 0.02
    assert found["summary"]["learning"]["has_learnt"]
    curves = EventAccumulator("runs/macro-f1").Reload()
    assert [point.step for point in curves.Scalars("accuracy")] == list(range(50, 301, 50))


def test_every_example_is_tested_and_listed():
    listing = (EXAMPLES / "README.md").read_text()
    for script in EXAMPLES.glob("*.py"):
        assert f"test_{script.stem}" in globals()
        assert f"({script.name})" in listing
