"""No file of the user's is deleted, and what a killed run leaves is cleared or resumed."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import es
from backprop_baseline.cli import main as baseline_main
from es.cli import main as es_main
from tests.processes import PROGRAMS, python

TASK = [f"{PROGRAMS / 'user_task.py'}:tied", "--steps", 2, "--device", "cpu"]
STORED = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture(params=[es_main, baseline_main], ids=["es", "baseline"])
def train(request):
    return lambda *arguments: request.param(["train", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"mine": 1}\n')
    return [folder / name for name in names]


def small_trainer(model=None):
    return es.Trainer(es.OpenES(model or nn.Linear(2, 1), population=4), lambda model, _: model.bias.sum())


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("names", [[], ["metrics.jsonl"]])
def test_a_project_folder_is_not_taken_for_a_run(tmp_path, capsys, train, flag, names):
    (tmp_path / "config.toml").write_text('format = 1\ntask = "digits"\nsteps = 2\n')
    plant(tmp_path, "checkpoints/best.pt", "tensorboard/events", *names)
    before = contents(tmp_path)
    assert train("digits", flag, "--out", tmp_path) == 2
    assert "is not a run folder" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "summary.json", "model.safetensors", "journal.log", "provenance.json"]
)
def test_a_copy_of_a_runs_config_does_not_make_the_files_beside_it_the_runs(tmp_path, capsys, flag, name):
    shutil.copy(STORED / "config.toml", tmp_path)
    plant(tmp_path, name)
    before = contents(tmp_path)
    assert es_main(["train", "digits", flag, "--out", str(tmp_path)]) == 2
    assert name in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_overwriting_takes_the_runs_files_and_leaves_the_users(tmp_path, train):
    assert train(*TASK, "--tensorboard", "on", "--out", tmp_path) == 0
    (events,) = (tmp_path / "tensorboard").iterdir()
    with SummaryWriter(tmp_path / "tensorboard", filename_suffix=".mine") as writer:
        writer.add_scalar("loss", 1.0)
    mine = [*(tmp_path / "tensorboard").glob("*.mine")]
    mine += plant(tmp_path, "checkpoints/best.pt", "checkpoints/.tmpbackup", "tensorboard/notes", "config.json")
    mine += plant(tmp_path, "checkpoints/shards-mine/notes", "checkpoints/checkpoint-000000.safetensors")
    mine.append(
        shutil.copy(max(tmp_path.glob("checkpoints/checkpoint-*")), tmp_path / "checkpoints/checkpoint-2.safetensors")
    )
    before = {path: path.read_bytes() for path in mine}
    assert train(*TASK, "--steps", 1, "--overwrite", "--out", tmp_path) == 0
    assert train("--steps", 1, "--resume", "--checkpoint-seconds", 0, "--out", tmp_path) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 1
    assert {path: path.read_bytes() for path in mine} == before
    assert not events.exists()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_linked_copy_of_a_run_leaves_the_original_alone(tmp_path, train, link):
    first = tmp_path / "first"
    assert train(*TASK, "--out", first) == 0
    before = contents(first)
    resumed, replaced = (shutil.copytree(first, tmp_path / name, copy_function=link) for name in ("a", "b"))
    assert train("--resume", "--steps", 4, "--out", resumed) == 0
    assert train(*TASK, "--steps", 1, "--overwrite", "--out", replaced) == (0 if link is os.link else 2)
    assert contents(first) == before


@pytest.mark.parametrize("through_links", [False, True])
def test_a_run_does_not_overwrite_the_model_that_it_starts_from(tmp_path, capsys, through_links):
    base = run = shutil.copytree(STORED, tmp_path / "ft")
    plant(run, "config.json")
    if through_links:
        base = shutil.copytree(run, tmp_path / "view", copy_function=os.symlink)
    before = contents(tmp_path)
    assert es_main(["train", "p.jsonl", "--model", str(base), "--overwrite", "--out", str(run)]) == 2
    assert "which --overwrite would destroy" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_run_that_is_killed_at_any_moment_of_its_start_goes_on(tmp_path, monkeypatch, train, flags):
    """A copy of the folder, taken before each change to it, is what a kill would have left."""
    run, snapshots = tmp_path / "run", []
    if flags:
        assert train(*TASK, "--out", run) == 0

    def watched(change):
        def call(*arguments, **options):
            if not (run / "metrics.jsonl").exists() or flags or not (run / "metrics.jsonl").stat().st_size:
                state = {path: len(data) for path, data in contents(run).items()}
                if state not in snapshots:
                    snapshots.append(state)
                    shutil.copytree(run, tmp_path / f"killed{len(snapshots)}")
            return change(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "truncate"):
            patch.setattr(os, name, watched(getattr(os, name)))
        assert train(*TASK, *flags, "--out", run) == 0
    assert len(snapshots) >= 6
    for folder in tmp_path.glob("killed*"):
        assert train(*TASK, *["--resume"] * (folder / "config.toml").exists(), "--out", folder) == 0, folder
        assert (folder / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
        assert not list(folder.rglob(".*"))


LOST_AT_THE_FIRST_LINE = """
import os, torch, es
from es.run.writer import RunWriter

if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
    RunWriter.append = lambda *_: os.kill(os.getpid(), 9)
task = es.Task(model=torch.nn.Linear(2, 1), loss=lambda model, _: model.bias.sum())
"""


def test_a_worker_takes_over_a_folder_that_rank_0_has_half_prepared(tmp_path):
    (tmp_path / "lost.py").write_text(LOST_AT_THE_FIRST_LINE)
    run = tmp_path / "run"
    result = python("-m", "es", "train", f"{tmp_path}/lost.py:task", "--steps", 2, "--workers", 2, "--out", run)
    assert (result.returncode, "worker 0 was lost" in result.stderr) == (0, True), result.stderr
    assert [json.loads(line[9:])["step"] for line in (run / "journal.log").read_text().splitlines()] == [0, 1, 2]


def test_what_a_killed_write_leaves_is_removed_on_resume(tmp_path, train):
    assert train(*TASK, "--out", tmp_path) == 0
    (tmp_path / "checkpoints" / "shards-000009").mkdir()
    left = [".tmpAb3dE9", ".model.safetensors.partial", "checkpoints/.tmpZZ01xy"]
    left += ["checkpoints/.checkpoint-000009.safetensors.partial", "checkpoints/shards-000009/.tmp123456"]
    for name in left:
        save_file({"0": torch.ones(9)}, tmp_path / name)
    assert train("--resume", "--out", tmp_path) == 0
    assert [name for name in [*left, "checkpoints/shards-000009"] if (tmp_path / name).exists()] == []


def test_the_librarys_save_prunes_only_its_own_checkpoints(tmp_path):
    for name in ("checkpoint-500.safetensors", "checkpoint-000007.safetensors", ".tmpAb3dE9"):
        save_file({"weight": torch.ones(9)}, tmp_path / name)
    (tmp_path / ".checkpoint-000501.safetensors.partial").touch()
    trainer = small_trainer()
    for _ in range(3):
        trainer.save(tmp_path)
    assert sorted(path.stem[11:] for path in tmp_path.iterdir()) == ["000007", "000502", "000503", "500"]


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_the_librarys_checkpoints_are_not_taken_for_a_runs(tmp_path, capsys, flag):
    run = shutil.copytree(STORED, tmp_path / "run")
    small_trainer().save(run / "checkpoints")
    before = contents(run)
    assert es_main(["train", "digits", flag, "--out", str(run)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "written by Trainer.save" in line
    assert contents(run) == before


def test_runs_of_the_same_second_get_a_folder_each(tmp_path, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda *_: "-now")
    assert [train(*TASK) for _ in range(3)] == [0, 0, 0]
    found = sorted(path.parent.name for path in tmp_path.glob("runs/*/summary.json"))
    assert found == ["user_task-now", "user_task-now-2", "user_task-now-3"]
