"""The best model by validation: that it is kept, stops a run, and survives what a run's folder goes through."""

import json

import pytest
import torch
from safetensors.torch import load_file

import backprop_baseline.cli
import es
from es.cli import main
from es.run import kinds

# Training takes the weight past 0.35, which is what validation wants.
TASK = """
import torch, es

def task():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)

    def evaluate(model, split):
        return {"loss": abs(model.weight.item() - 0.35) + (split == "test")}

    loss = lambda model, x: -model(x)[:, 0]
    return es.Task(model=model, loss=loss, batch=lambda step, size: torch.ones(size, 1), evaluate=evaluate)
"""
FLAGS = "--lr 0.1 --lr-schedule constant --validate-every 2 --progress none --device cpu"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "overshoot.py").write_text(TASK)


def train(words, command=main):
    return command(f"train overshoot.py:task {FLAGS} --out run {words}".split())


def summary(folder):
    return json.loads((folder / "run" / "summary.json").read_text())


@pytest.mark.parametrize("words", ["--method activity", "baseline"])
def test_the_best_model_is_kept_beside_the_last_and_patience_stops_the_run(tmp_path, capsys, words):
    trainer = ("", backprop_baseline.cli.main) if words == "baseline" else (words, main)
    assert train(f"{trainer[0]} --steps 50 --patience 2", trainer[1]) == 0
    found = summary(tmp_path)
    assert (found["stop_reason"], found["steps"], found["best"]["step"]) == ("patience", 8, 4)
    assert (found["best"]["test"]["loss"], found["test"]["loss"]) == pytest.approx((1.05, 1.45), abs=1e-3)
    weights = [load_file(f"run/{name}.safetensors")["weight"].item() for name in ("best", "model")]
    assert weights == pytest.approx([0.4, 0.8], abs=1e-3)
    assert "best, at step 4: test: loss 1.05" in capsys.readouterr().out

    assert main(["eval", "run", "--best"]) == 0
    assert json.loads(capsys.readouterr().out) == found["best"]["test"]


def test_a_resumed_run_remembers_its_best_and_a_new_one_forgets_it(tmp_path):
    assert train("--method activity --steps 6") == 0
    assert main(["train", "--resume", "--out", "run", "--steps", "20", "--patience", "3"]) == 0
    assert (summary(tmp_path)["steps"], summary(tmp_path)["best"]["step"]) == (10, 4)
    (tmp_path / "run" / "best.safetensors").unlink()  # as in a folder that is older than the file
    assert main(["train", "--resume", "--out", "run", "--steps", "30", "--patience", "1"]) == 0
    assert (summary(tmp_path)["steps"], summary(tmp_path)["best"]["step"]) == (14, 12)
    assert train("--method activity --steps 1 --overwrite") == 0
    assert summary(tmp_path)["best"]["step"] == 1
    assert torch.equal(*(load_file(f"run/{name}.safetensors")["weight"] for name in ("best", "model")))


def test_a_users_own_file_of_that_name_is_never_touched(tmp_path, capsys, caplog):
    assert train("--steps 2") == 0
    (mine := tmp_path / "run" / "best.safetensors").write_bytes((tmp_path / "run" / "model.safetensors").read_bytes())
    before = mine.read_bytes()
    assert main(["train", "--resume", "--out", "run", "--steps", "4"]) == 0
    assert train("--steps 4 --overwrite") == 0
    assert mine.read_bytes() == before
    assert "is not a run's" in caplog.text
    assert "best" not in summary(tmp_path)
    assert main(["eval", "run", "--best"]) == 2
    assert "has no best model" in capsys.readouterr().err


def test_a_best_model_that_was_copied_in_from_another_run_is_the_users(tmp_path, caplog):
    assert train("--steps 4") == 0
    theirs = (tmp_path / "run").rename(tmp_path / "other") / "best.safetensors"
    assert main(["replay", "other", "--out", "run"]) == 0
    (mine := tmp_path / "run" / "best.safetensors").write_bytes(theirs.read_bytes())
    assert train("--steps 2 --overwrite") == 0
    assert mine.read_bytes() == theirs.read_bytes()
    assert ("is not a run's" in caplog.text, "best" in summary(tmp_path)) == (True, False)


@pytest.mark.parametrize("command", [main, backprop_baseline.cli.main], ids=["es", "baseline"])
def test_the_start_is_the_best_if_no_step_beats_it(tmp_path, command):
    (tmp_path / "overshoot.py").write_text(TASK.replace("- 0.35", "+ 0.35"))
    assert train("--steps 50 --patience 2", command) == 0
    found = summary(tmp_path)
    assert (found["steps"], found["best"]["step"], found["best"]["test"]["loss"]) == (4, 0, 1.35)
    assert load_file("run/best.safetensors")["weight"].item() == 0


def test_fit_never_hands_back_a_worse_model_than_it_got():
    model, x = torch.nn.Linear(3, 1), torch.randn(40, 3)
    y = model(x).detach()
    summary = es.fit(model, lambda f, b: (f(b[0]) - b[1]).abs(), (x, y), validation=(x, y), steps=4, lr=0.1, sigma=0.1)
    assert summary["validation"]["loss"] > summary["best"]["validation"]["loss"] == 0
    assert torch.equal(model(x), y)


@pytest.mark.parametrize(("kind", "winner"), [(kinds.PROMPTS, 1), (kinds.PYTHON, 2)])
def test_in_a_tie_a_higher_loss_wins_only_if_it_is_the_tasks_reward(kind, winner):
    merits = [kind.merit({"accuracy": 0.5, "loss": loss}, maximize=True) for loss in (0.5, 0.4, 0.6)]
    assert merits.index(max(merits)) == winner


def test_patience_needs_a_metric(tmp_path, capsys):
    (tmp_path / "overshoot.py").write_text(TASK.replace('"loss":', '"distance":'))
    assert train("--patience 2") == 2
    assert "--patience needs a task whose evaluate reports" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
