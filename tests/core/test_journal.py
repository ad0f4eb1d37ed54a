"""The journal: replay, damage, and the run folder of format 1 that every release must open."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from es.cli import main
from es.run import manifest
from es.strategies.methods import METHODS
from tests.processes import PROGRAMS
from tests.support import same

HAZARDS = f"{PROGRAMS / 'hazards.py'}:task"
STORED = Path(__file__).parents[1] / "stored" / "format-1"


def es(*arguments):
    return main(list(map(str, arguments)))


def model(folder):
    return load_file(folder / "model.safetensors")


def forget_the_end(folder):
    """As after a crash: only the first checkpoint is left."""
    max((folder / "checkpoints").iterdir()).unlink()
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("method", METHODS)
def test_replay_rebuilds_any_step_with_its_running_statistics(tmp_path, method, capsys):
    shutil.copy(PROGRAMS / "hazards.py", tmp_path)
    flags = ["train", f"{tmp_path / 'hazards.py'}:task", "--method", method, "--lr-schedule", "constant"]
    for steps in (3, 6):
        assert es(*flags, "--population", 8, "--steps", steps, "--out", tmp_path / f"run{steps}") == 0
    shutil.rmtree(tmp_path / "run6" / "checkpoints")
    assert es("replay", tmp_path / "run6", "--step", 3, "--out", tmp_path / "again3") == 0
    (tmp_path / "hazards.py").unlink()
    assert es("replay", tmp_path / "run6", "--out", tmp_path / "again6") == 0
    assert es("replay", tmp_path / "run6", "--step", 2, "--out", tmp_path / "again2") == 2
    assert "this step needs the task" in capsys.readouterr().err
    for steps in (3, 6):
        assert same(model(tmp_path / f"again{steps}"), model(tmp_path / f"run{steps}"))
    assert not same(model(tmp_path / "again3"), model(tmp_path / "again6"))


AVERAGING_TASK = """
import torch, es

class Averaging(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("level", torch.ones(3))

    def forward(self, x):
        self.level.lerp_(x.mean(0), RATE)
        return super().forward(x - self.level)

def task():
    return es.Task(model=Averaging(), loss=lambda f, x: f(x).square(), batch=lambda step, size: torch.randn(size, 3))
"""


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_replay_needs_the_runs_own_data_only_if_a_buffer_moves(tmp_path, rate, capsys):
    source = tmp_path / "averaging.py"
    source.write_text(AVERAGING_TASK.replace("RATE", str(rate)))
    flags = ["train", f"{source}:task", "--lr-schedule", "constant", "--population", 8, "--freeze", "bias"]
    for steps in (2, 4):
        assert es(*flags, "--steps", steps, "--out", tmp_path / f"run{steps}") == 0
    assert es("replay", tmp_path / "run4", "--step", 2, "--out", tmp_path / "again") == 0
    assert same(model(tmp_path / "again"), model(tmp_path / "run2"))
    source.write_text(source.read_text().replace("randn(size, 3)", "randn(size, 3) + 1"))
    assert es("replay", tmp_path / "run4", "--step", 2, "--out", tmp_path / "other") == (2 if rate else 0)
    assert ("data have changed" in capsys.readouterr().err) == bool(rate)


@pytest.mark.parametrize("method", ["openes", "cma", "activity"])
def test_a_run_with_a_budget_in_seconds_is_redone_from_its_journal(tmp_path, method):
    assert es("train", HAZARDS, "--method", method, "--seconds", 0.3, "--out", tmp_path) == 0
    before, summary = model(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    forget_the_end(tmp_path)
    assert es("train", "--resume", "--out", tmp_path) == 0
    assert same(model(tmp_path), before)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == summary["steps"]


def test_a_damaged_line_stops_replay_there_and_resume_goes_round_it(tmp_path, capsys):
    run = tmp_path / "run"
    assert es("train", HAZARDS, "--steps", 6, "--population", 8, "--out", run) == 0
    before, whole = model(run), (run / "journal.log").read_bytes()
    (run / "journal.log").write_bytes(whole.replace(b'"step":4', b'"step":5'))
    assert es("replay", run, "--step", 5, "--out", tmp_path / "again") == 2
    assert "is damaged after step 3" in capsys.readouterr().err
    assert es("replay", run, "--step", 3, "--out", run) == 2
    forget_the_end(run)
    assert es("train", "--resume", "--out", run) == 0
    assert (same(model(run), before), (run / "journal.log").read_bytes()) == (True, whole)


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(tmp_path):
    assert es("train", HAZARDS, "--steps", 3, "--out", tmp_path / "whole") == 0
    (tmp_path / "cut").mkdir()
    manifest.write(tmp_path / "cut", ["config.toml"])
    shutil.copy(tmp_path / "whole" / "config.toml", tmp_path / "cut")
    assert es("train", "--resume", "--out", tmp_path / "cut") == 0
    assert same(model(tmp_path / "cut"), model(tmp_path / "whole"))


def test_a_stored_folder_of_format_1_replays_evaluates_and_resumes(tmp_path, capsys):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert es("replay", run, "--out", tmp_path / "again") == 0
    assert same(model(tmp_path / "again"), model(STORED))
    capsys.readouterr()
    assert es("eval", run, "--device", "cpu") == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(json.loads((run / "summary.json").read_text())["test"])
    forget_the_end(run)
    assert es("train", "--resume", "--out", run) == 0
    assert same(model(run), model(STORED))
    assert es("train", "--resume", "--out", run, "--steps", 8) == 0
    assert not torch.equal(model(run)["network.1.weight"], model(STORED)["network.1.weight"])


def test_a_journal_without_its_checkpoints_is_not_started_over(tmp_path, capsys):
    for name in ("config.toml", "journal.log"):
        shutil.copy(STORED / name, tmp_path)
    assert es("train", "--resume", "--out", tmp_path) == 2
    assert "there is no checkpoint" in capsys.readouterr().err
    assert (tmp_path / "journal.log").read_bytes() == (STORED / "journal.log").read_bytes()


TIED_TASK = """
import torch, es

def task():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3, padding_idx=1), torch.nn.Linear(3, 2), torch.nn.Linear(2, 3))
    model[2].weight = torch.nn.Parameter(model[1].weight.t())
    return es.Task(model=model, loss=lambda model, _: (model(torch.arange(5)) - 1).square())
"""


@pytest.mark.parametrize("method", ["openes", "sepcma"])
def test_a_replay_keeps_views_tied_and_the_padding_row_still(tmp_path, method):
    (tmp_path / "tied.py").write_text(TIED_TASK)
    run, again = tmp_path / "run", tmp_path / "again"
    assert main(["train", f"{tmp_path}/tied.py:task", f"--method={method}", "--steps=4", f"--out={run}"]) == 0
    assert main(["replay", str(run), f"--out={again}"]) == 0
    assert (again / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
