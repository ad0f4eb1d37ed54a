"""A run's folder shows no place on its machine, and opens wherever it is moved with its data."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import backprop_baseline.cli
import es
from es.cli import main
from es.cli.sweep.plan import plan
from es.data import user
from es.run import migrate

RELEASED = Path(__file__).parents[1] / "stored" / "release_0_2_0" / "runs"
POLICY = "import torch\ndef policy(*_): return torch.nn.Linear(4, 2)"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(RELEASED / "task.py", "task.py")
    x = np.random.default_rng(0).normal(size=(40, 4))
    np.savez("d.npz", x=x, y=x[:, 0] > 0)
    return tmp_path / "project"


def moved(project):
    """Its new place. The folders in it have been searched for the old one."""
    files = [file for file in project.glob("*/**/*") if file.is_file() and "__pycache__" not in file.parts]
    assert [file for file in files if str(project.parent).encode() in file.read_bytes()] == []
    (project.parent / "deeper").mkdir()
    return project.rename(project.parent / "deeper" / "elsewhere")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (main, "task.py:task"),
        (backprop_baseline.cli.main, "d.npz --model linear"),
        (main, "digits/ --model linear --sigma 0.1 --lr 0.1"),
        (main, "gym:CartPole-v1 --model policy.py:policy --max-steps 5 --eval-episodes 1"),
    ],
)
def test_a_run_that_is_moved_with_its_data_opens(project, command, words, monkeypatch, capsys, caplog):
    Path("policy.py").write_text(POLICY)
    for number in range(20):
        Path(f"digits/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(f"digits/{number % 2}/{number}.png")
    assert command(["train", *words.split(), "--steps=2", f"--out={project}/runs/one"]) == 0
    run = moved(project) / "runs" / "one"
    monkeypatch.chdir(project.parent)
    capsys.readouterr()
    assert main(["eval", str(run)]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out) == json.loads((run / "summary.json").read_text())["test"]
    assert command(["train", "--resume", "--steps=3", f"--out={run}"]) == 0
    assert "changed" not in caplog.text + said.err


def test_the_folder_of_fit_does_not_say_where_its_script_was(project, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(project / "task.py"), raising=False)
    task = user.import_name("task.py:task")
    es.fit(task.model, task.loss, task.data, steps=1, out=project / "run", progress="none")
    assert list(json.loads((moved(project) / "run" / "provenance.json").read_text())["files"]) == ["../task.py"]


def test_a_sweep_that_is_moved_with_its_data_has_nothing_left_to_run(project, capsys):
    Path("plan.toml").write_text('task = "d.npz"\nmodel = "linear"\nsteps = 1\n[es]')
    assert main(["sweep", "plan.toml", "--out", str(project / "sweep")]) == 0
    there = moved(project)
    assert main(["sweep", str(there / "plan.toml"), "--out", str(there / "sweep"), "--dry-run"]) == 0
    assert "of which 0 and 0 are left" in capsys.readouterr().out


def test_a_folder_with_absolute_paths_opens_in_its_sweep_and_is_rewritten_by_a_resume(project, capsys, caplog):
    Path("plan.toml").write_text('task = "task.py:task"\nsteps = 2\n[es]\npopulation = 4')
    ((choice,),) = plan("plan.toml", {})
    planned = choice.run
    digest = migrate.sweep_digest(planned.decisive, planned.given, planned.program.presets(planned.given))
    run = shutil.copytree(RELEASED / "run", project / "sweep" / f"openes-{digest}")
    for file in (run / "config.toml", run / "provenance.json"):
        file.write_text(file.read_text().replace("@INPUTS@", str(project)))
    assert main(["eval", str(run)]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(json.loads((run / "summary.json").read_text())["test"])
    assert main(["sweep", "plan.toml", "--out", "sweep"]) == 0
    assert "of which 0 and 0 are left" in capsys.readouterr().out
    assert main(["replay", str(run), "--out", "again"]) == 0
    assert Path("again/model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert main(["train", "--resume", "--steps=3", f"--out={run}"]) == 0
    assert "changed" not in caplog.text
    assert main(["eval", str(moved(project) / "again")]) == 0
