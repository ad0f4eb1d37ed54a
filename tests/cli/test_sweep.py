"""`es sweep`: the plan that a file makes, and one tiny sweep for real."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import tomllib

import numpy as np
import pytest

from es.cli import main
from es.cli.sweep.plan import plan
from es.run import presets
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


def test_a_finished_run_counts_when_a_default_changes_but_not_for_other_settings(tmp_path, capsys, monkeypatch):
    def left(settings):
        (tmp_path / "plan.toml").write_text(f'task = "digits"\nmodel = "linear"\nsteps = 1\n[es]\n{settings}')
        assert main(["sweep", str(tmp_path / "plan.toml"), "--out", str(tmp_path / "out"), "--dry-run"]) == 0
        return [shlex.split(line) for line in capsys.readouterr().out.splitlines()[1:]]

    (command,) = left("rank = 2")
    assert main(command[4:]) == 0
    capsys.readouterr()
    monkeypatch.setitem(presets.OPENES, ("digits", "linear"), {"lr": 0.5})
    assert [len(left(settings)) for settings in ("rank = 2", "rank = [1, 2]", "", "rank = 2\nlr = 0.5")] == [0, 1, 1, 1]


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
