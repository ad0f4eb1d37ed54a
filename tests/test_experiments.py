"""The experiments use the source's internals and are too slow to run here, so each is at least imported.

The benchmark's own logic is tested on made-up readings.
"""

import inspect
import os
import pkgutil
import re
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from es.core.settings import without
from es.run import command_line
from es.run.settings import BUDGET
from experiments import harness
from experiments.control import report, variants
from experiments.control import run as races
from experiments.speed.gpu import run_all
from experiments.speed.measure import Setting
from experiments.speed.rows import ROWS, gpu_rows
from experiments.speed.runner import Row
from experiments.speed.table import Table

ROOT = Path(__file__).parent.parent

# These libraries are slow to import, or only `make experiments` installs them, so a mock stands in for each.
PROGRAM = """
import importlib, sys
from unittest import mock

for name in "cocoex matplotlib peft sklearn sklearn.datasets transformers".split():
    sys.modules[name] = mock.MagicMock()
for name in "matplotlib.figure matplotlib.pyplot matplotlib.ticker".split():
    sys.modules[name] = mock.MagicMock()
for name in sys.argv[1:]:
    print(importlib.import_module(name).__name__)
"""

PARTS = """
import time
from experiments.speed.measure import Contender, Reading

def fails(setting):
    raise ValueError("out of luck")

def hangs(setting):
    time.sleep(60)

def works(setting):
    yield Contender("Seedwise", lambda: Reading(2.0))
    yield Contender("slow", lambda: Reading(9.0))
    yield Contender("quick", lambda: Reading(12.0), steps=4)
"""


def python(program):
    return [sys.executable, "-c", program]


def test_every_experiment_finds_the_names_that_it_imports():
    names = sorted(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("experiments/**/*.py"))
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "experiments.methods.brightness" in done.stdout.split()


def test_every_row_of_the_benchmark_has_its_own_name_and_fits_its_case():
    for rows in (ROWS, gpu_rows(), gpu_rows(tiny=True)):
        assert len({row.name for row in rows}) == len(rows)
        for row in rows:
            inspect.signature(pkgutil.resolve_name(row.case)).bind(Setting(), **row.arguments)


def test_the_table_shows_the_worse_run_sorts_by_gap_and_keeps_earlier_rows_and_the_prose(tmp_path):
    def run(theirs, instructions, start_up=1.0):
        hardware = {"cpu": "A chip", "gpu": None, "torch": "2", "instructions": instructions}
        return {"ours": 0.5, "theirs": theirs, "beside": "it", "start_up": start_up, "hardware": hardware}

    near, far = Row("near", "f", "i", "s", "case"), Row("far", "f", "i", "s", "case", goal=8)
    page, original = tmp_path / "speed.md", (ROOT / "docs" / "results" / "speed.md").read_text()
    page.write_text(original)
    Table([near, far], tmp_path / "speed.json", page).add(near, [run(0.4, "AVX512"), run(0.45, "AVX2")])
    Table([near, far], tmp_path / "speed.json", page).add(far, [run(2.0, "AVX512", 7.0), run(1.0, "AVX2")])
    before, table, after = re.split("<!--.*-->", page.read_text())
    assert table.strip().splitlines()[-2:] == [
        "| `far` | f | i | s | 500 ms | it | 1.00 s | 2.00 (AVX2) | 8 | 7.0 s | 4.00 |",
        "| `near` | f | i | s | 500 ms | it | 400 ms | 0.80 (AVX512) | 1 | 1.0 s | 1.25 |",
    ]
    assert [before, after] == re.split("<!--.*-->", original)[::2]


def test_on_a_gpu_a_part_that_fails_or_hangs_does_not_stop_the_later_ones(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rows = [
        Row("fails", "", "", "", "parts:fails", timeout=60),
        Row("hangs", "", "", "", "parts:hangs", timeout=0.5),
        Row("lacks", "", "", "", "parts:works", needs=("no_such_package",), timeout=60),
        Row("works", "", "", "", "parts:works", timeout=60),
        Row("too-long", "", "", "", "parts:works", timeout=1000),
    ]
    assert not run_all(rows, {"tests.txt": python("print('tested')")}, "cpu", 200, tmp_path)
    assert (tmp_path / "tests.txt").read_text() == "tested\n"
    lines = (tmp_path / "speed.md").read_text().splitlines()
    shown = [line.split(" | ") for line in lines if line.startswith("| `")]
    assert [(cells[0], *cells[4:6]) for cells in shown] == [
        ("| `fails`", "**failed**", "`ValueError: out of luck`"),
        ("| `hangs`", "**failed**", "`not finished after 0.5 s`"),
        ("| `works`", "2.00 s", "quick"),
        ("| `lacks`", "**skipped**", "`no_such_package is not installed`"),
        ("| `too-long`", "**skipped**", "`too little time was left`"),
    ]


@pytest.mark.parametrize("status", [0, 1])
def test_on_a_gpu_tests_that_fail_decide_the_outcome_and_do_not_stop_later_ones(tmp_path, status):
    tests = {"first.txt": python(f"exit({status})"), "second.txt": python("print('tested')")}
    assert run_all([], tests, "cpu", 60, tmp_path) == (status == 0)
    assert (tmp_path / "second.txt").read_text() == "tested\n"


def test_the_queue_stores_each_job_once_and_passes_over_those_that_fail_or_are_too_long(tmp_path):
    path, calls, cores = tmp_path / "results.json", [], os.sched_getaffinity(0)

    def job(name, most_seconds):
        def measure():
            calls.append(name)
            if name == "fails":
                raise subprocess.CalledProcessError(1, name)
            return {"cores": len(os.sched_getaffinity(0))}

        return harness.Job(path, {"name": name}, measure, most_seconds)

    jobs = [job("long", 1000), job("fails", 1), job("short", 1)]
    assert harness.work_through(jobs, time.monotonic() + 500) == jobs[:2]
    assert harness.load(path) == [{"name": "short", "cores": 1}]
    assert harness.work_through(jobs) == [jobs[1]]
    assert sorted(calls) == ["fails", "fails", "long", "short"]
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize("group", races.GROUPS.values(), ids=races.GROUPS)
def test_a_race_gives_each_trainer_its_defaults_for_the_environment_but_for_the_stated_changes(group):
    for entrant in group.entrants.values():
        parser, commands = command_line.make_parser("train", None)
        command_line.add_train_flags(commands.add_parser("train"), entrant.program, "")
        for task in group.tasks:
            words = ["train", races.command_of(task), *harness.flags(races.settings_of(task, entrant))]
            used = command_line.train_request(parser.parse_args(words), entrant.program).config
            usual = entrant.program.resolve({"task": f"gym:{task.environment}"})
            changed = ("task", "given", "target", "validate_every", *BUDGET, *entrant.changes, *entrant.finer)
            assert without(used, *changed) == without(usual, *changed)
            assert used.get("seconds") == task.limit
            if "gamma" in entrant.finer:
                assert used["gamma"] ** variants.FINER == pytest.approx(usual["gamma"])


def rewards_of(env, actions):
    env.reset(seed=0)
    return [env.step(action)[1:4] for action in actions]


def test_a_delayed_reward_is_the_return_and_comes_with_a_true_end():
    actions, delayed = np.ones((200, 1)), variants.PaidAtTheEnd(gym.make("Pendulum-v1"))
    total = sum(reward for reward, *_ in rewards_of(gym.make("Pendulum-v1"), actions))
    for _ in range(2):
        assert rewards_of(delayed, actions) == [(0, False, False)] * 199 + [(pytest.approx(total), True, False)]


def test_a_finer_time_step_keeps_the_duration_and_the_total_reward(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings in the current folder.
    usual, fine, actions = gym.make("HalfCheetah-v5"), variants.fine_cheetah(), np.full((1000, 6), 0.5, np.float32)
    coarse_steps, fine_steps = rewards_of(usual, actions), rewards_of(fine, actions.repeat(10, 0))
    assert fine.unwrapped.data.time == pytest.approx(usual.unwrapped.data.time)
    assert [truncated for *_, truncated in fine_steps].index(True) == 9999
    assert sum(step[0] for step in fine_steps) == pytest.approx(sum(step[0] for step in coarse_steps), rel=0.05)


@pytest.mark.parametrize(
    ("missed", "shown"),
    [
        ([], "20 (10 to 30)"),
        ([30], "20 (10 to over 30)"),
        ([10], "over 20 (over 10 to over 30)"),
        ([20, 30], "over 20 (10 to over 30)"),
    ],
)
def test_a_run_that_missed_its_target_gives_only_a_lower_bound(missed, shown):
    runs = [{"target": 1, "cost": n, "stop_reason": "seconds" if n in missed else "target"} for n in (10, 20, 30)]
    assert report.spread(runs, "cost") == shown


def test_a_thinned_curve_keeps_its_last_validation():
    rows = [
        {"evaluations": 2, "env_steps": 5 * n, "train_seconds": n, "validation": {"return": n}} for n in range(1, 201)
    ]
    curve = races.curve_of([*rows, {"evaluations": 2}])
    assert curve["return"] == list(range(4, 201, 4))
    assert (curve["evaluations"][-1], curve["env_steps"][-1]) == (400, 1000)
