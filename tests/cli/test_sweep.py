"""`es sweep`: the plan that a file makes, and one tiny sweep for real."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import numpy as np
import pytest

from es.cli import main
from es.cli.sweep.plan import plan
from es.run import migrate, presets
from tests.processes import TIMEOUT, warmed


def planned(tmp_path, text, **overrides):
    (tmp_path / "plan.toml").write_text(text)
    return plan(str(tmp_path / "plan.toml"), overrides)


def test_lists_are_axes_tables_beat_the_top_and_one_worker_runs_once(tmp_path):
    text = """task = "digits"\nworkers = [1, 4]\nseed = [0, 1]\nbatch-size = 8\nfreeze = ["a", "b"]
    [es]\nbatch_size = 16\npopulation = 32\nweak = [false, true]
    [[baseline]]\nparallel = ["zero2", "zero3"]\nweak = true"""
    configs = [choices[0].run.config for choices in planned(tmp_path, text)]
    assert [config["seed"] for config in configs] == [0] * 6 + [1] * 6
    assert {tuple(config["freeze"]) for config in configs} == {("a", "b")}
    assert [(c.get("population") or c["parallel"], c["workers"], c["batch_size"]) for c in configs[:6]] == [
        (32, 1, 16),
        (32, 4, 16),
        (128, 4, 16),
        ("ddp", 1, 8),
        ("zero2", 4, 32),
        ("zero3", 4, 32),
    ]


def test_a_run_keeps_its_folder_when_the_file_grows_and_trials_are_shared(tmp_path):
    small = planned(tmp_path, 'task = "digits"\nseed = 1\nsteps = 9\n[es]\nlr = 0.1')
    text = 'task = "digits"\nseed = [1, 2]\nsteps = [9, 99]\n[es]\ntune = { lr = [0.1, 0.2], seconds = 1 }'
    choices = [choice for one in planned(tmp_path, text) for choice in one]
    assert small[0][0].run.identity == choices[0].run.identity
    assert len({choice.run.identity for choice in choices}) == 8
    trials = {choice.trial.identity: choice.trial.config for choice in choices}
    assert [(c["lr"], c["seed"], c["seconds"], "steps" in c) for c in trials.values()] == [
        (0.1, 1000, 1, False),
        (0.2, 1000, 1, False),
    ]


class TinySweep:
    """Its plan is in `home`, and its runs are made in this process."""

    def __init__(self, home, capsys):
        self.home, self.out, self.capsys = home, home / "out", capsys
        self.top = 'task = "digits"\nmodel = "linear"'

    def left(self, settings=""):
        (self.home / "plan.toml").write_text(f"{self.top}\nsteps = 1\n[es]\n{settings}")
        self.capsys.readouterr()
        assert main(["sweep", str(self.home / "plan.toml"), "--out", str(self.out), "--dry-run"]) == 0
        out, self.said = self.capsys.readouterr()
        return [shlex.split(line)[4:] for line in out.splitlines()[1:]]

    def finish(self, settings=""):
        """Returns the flag that names the folder of its one run."""
        (command,) = self.left(settings)
        assert main(command) == 0
        assert self.left(settings) == []
        return command[-1]


@pytest.fixture
def sweep(tmp_path, capsys):
    (tmp_path / "home").mkdir()
    return TinySweep(tmp_path / "home", capsys)


def test_a_finished_run_counts_when_a_default_changes_but_not_for_other_settings(sweep, monkeypatch):
    sweep.finish("rank = 2")
    monkeypatch.setitem(presets.OPENES, ("digits", "linear"), {"lr": 0.5})
    plans = "rank = 2", "rank = [1, 2]", "", "rank = 2\nlr = 0.5", "rank = 2\nseed = 0"
    assert [len(sweep.left(settings)) for settings in plans] == [0, 1, 1, 1, 0]


def test_a_run_that_is_resumed_by_hand_counts_only_if_its_limits_stay(sweep):
    out = sweep.finish('sigma = "auto"')
    assert main(["train", out, "--resume", "--threads=1", "--device=cpu"]) == 0
    assert sweep.left('sigma = "auto"') == []

    out = sweep.finish()
    assert main(["train", out, "--resume", "--steps=2"]) == 0
    assert len(sweep.left("steps = 2")) == 1  # Its schedule has not spanned two steps.
    assert len(sweep.left()) == 1
    assert "does not count" in sweep.said
    assert sweep.finish() == f"{out}-2"
    assert main(["train", f"{out}-2", "--resume", "--patience=3"]) == 0
    assert len(sweep.left()) == 1


def test_a_released_sweep_has_a_tuned_default_in_its_digest():
    run = next(choices[0].run for choices in plan("quick", {}) if choices[0].run.label == "openes")
    assert migrate.sweep_digest(run.decisive, run.given, run.program.presets(run.given)) == "44915722"


def test_weak_scaling_multiplies_nothing_else(tmp_path):
    text = 'task = "gym:CartPole-v1"\nworkers = [1, 4]\n[es]\nweak = true'
    one, four = (choices[0].run.config for choices in planned(tmp_path, text))
    assert four == one | {"workers": 4, "population": 4 * one["population"]}


OWN_TASK = """
import es, torch
def task():
    return es.Task(model=torch.nn.Linear(2, 1), loss=lambda net, x: net(x).mean(), batch=lambda *_: torch.ones(4, 2))
"""


@pytest.mark.parametrize("task", ["task.npz", "task.py:task"])
def test_runs_count_after_a_move_with_or_without_their_task_but_not_for_another_of_its_name(sweep, tmp_path, task):
    def write_task(seed):
        x = np.random.default_rng(seed).normal(size=(100, 4))
        np.savez(sweep.home / "task.npz", x=x, y=x[:, 0] > 0)
        (sweep.home / "task.py").write_text(f"{OWN_TASK}# {seed}")

    write_task(0)
    sweep.top = f'task = "{task}"\npopulation = 4'
    sweep.finish()
    sweep.home = sweep.home.rename(tmp_path / "moved")
    sweep.out = sweep.home / "out"
    assert (sweep.left(), sweep.said) == ([], "")
    sweep.out = shutil.move(sweep.out, tmp_path / "archive")
    assert (sweep.left(), sweep.said) == ([], "")
    write_task(1)
    (command,) = sweep.left()
    assert command[-1].endswith("-2")


def test_the_options_for_many_workers_go_to_the_runs_of_es_alone(tmp_path, capsys):
    (tmp_path / "plan.toml").write_text('task = "digits"\nworkers = 8\nmin-chunks = 64\n[es]\n[baseline]')
    assert main(["sweep", str(tmp_path / "plan.toml"), "--share-update=on", "--dry-run", f"--out={tmp_path}/o"]) == 0
    ours, theirs = (set(shlex.split(line)) for line in capsys.readouterr().out.splitlines()[1:])
    assert {"es", "--share-update=on", "--min-chunks=64"} <= ours - theirs


@pytest.mark.parametrize("preset", ["quick", "full"])
def test_the_presets_are_valid_and_a_dry_run_writes_nothing(tmp_path, capsys, preset):
    flags = ["--workers", "1,8", "--launcher", "env 'A=b c' N={workers}", "--dry-run", "--out", str(tmp_path / "out")]
    assert main(["sweep", preset, *flags]) == 0
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()[1:]]
    assert {command[6] for command in commands} == {"es", "backprop_baseline"}
    assert {tuple(command[:3]) for command in commands if "--workers=8" in command} == {("env", "A=b c", "N=8")}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "names no trainer"),
        ("[basline]", [], "did you mean 'baseline'"),
        ("es = 3", [], "write [[es]]"),
        ("[es]\npopulaton = 8", [], "did you mean 'population'"),
        ("population = 8\n[es]\n[baseline]", [], "for [[baseline]]: unknown key 'population'"),
        ("[es]\nseed = []", [], "seed is an empty list"),
        ("[es]\nlr = [0.1, -1]", [], "lr must be a finite number"),
        ("[es]\nbatch-size = 1\nbatch_size = 2", [], "set twice"),
        ("[es]\ntune = 3", [], "tune must be a table"),
        ("[es]\ntune.lr = 0.1", [], "no list of values"),
        ('[es]\nmethod = "cma"\nweak = true', [], "weak multiplies the population"),
        ('[baseline]\nparallel = "zero3"\npowersgd = 2', [], "powersgd is for parallel=ddp"),
        (f"[es]\nseed = {list(range(999))}\nsteps = {list(range(999))}", [], "over the limit of 20,000"),
        ("[es]", ["--workers", "1,x"], "--workers must be a whole number"),
        ("[es]", ["--launcher", "env"], "where the number of workers goes"),
        ("[es]", ["--launcher", "no-such-program {workers}"], "is not a program"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_plan_is_refused_before_any_run(tmp_path, capsys, text, flags, message):
    (tmp_path / "plan.toml").write_text(f'task = "digits"\n{text}')
    assert main(["sweep", str(tmp_path / "plan.toml"), *flags, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_tiny_sweep_is_stopped_goes_on_tunes_passes_a_failure_and_skips_what_is_done(tmp_path, capsys, monkeypatch):
    for name, value in warmed(os.environ).items():
        monkeypatch.setenv(name, value)
    x = np.random.default_rng(0).normal(size=(400, 4))
    np.savez(tmp_path / "it's $x.npz", x=x, y=x[:, 0] > 0)
    text = """task = "it's $x.npz"\nmodel = "linear"\nthreads = 1\nsteps = 20
    [[es]]\nworkers = 2\npopulation = 16\nsteps = 300
    [[baseline]]\ntune.lr = [0, 0.1]\n"""
    (tmp_path / "plan.toml").write_text(text + "[[baseline]]\nmicrobatches = 7")
    out = tmp_path / "out"
    arguments = ["sweep", str(tmp_path / "plan.toml"), "--out", str(out)]
    with subprocess.Popen([sys.executable, "-m", "es", *arguments]) as job:
        deadline = time.monotonic() + TIMEOUT
        while not any(path.stat().st_size for path in out.glob("*/metrics.jsonl")) and time.monotonic() < deadline:
            time.sleep(0.005)
        job.send_signal(signal.SIGINT)
        assert job.wait(TIMEOUT) == 130
    assert [json.loads(path.read_text())["stop_reason"] for path in out.rglob("summary.json")] == ["signal"]

    assert main(arguments) == 1
    said = capsys.readouterr()
    assert "1 of the runs failed" in said.err
    assert re.search(r"ddp: lr 0.1 won, with validation accuracy .*\n  lr 0.1  [\d.]+\n  lr 0.0  ", said.out)
    assert sorted(path.name[:-9] for path in out.glob("trials/ddp*")) == ["ddp-lr=0.0", "ddp-lr=0.1"]
    assert main(["report", str(out), "--out", str(tmp_path / "again.html")]) == 0
    assert all("lr 0.1 won" in page.read_text() for page in (tmp_path / "again.html", out / "report.html"))
    assert json.loads(next(out.glob("openes-*/summary.json")).read_text())["steps"] == 300
    assert [tomllib.loads(path.read_text())["lr"] for path in out.glob("ddp-*/config.toml")] == [0.1]
    assert "Runs: 2," in (out / "report.html").read_text()

    before = {path: path.stat().st_mtime_ns for path in out.rglob("summary.json")}
    (tmp_path / "plan.toml").write_text(text)
    assert main(arguments) == 0
    assert "2 runs and 2 trials, of which 0 and 0 are left" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in out.rglob("summary.json")} == before
