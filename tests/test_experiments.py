"""The experiments use the source's internals and are too slow to run here, so each is at least imported.

The benchmark's own logic is tested on made-up readings.
"""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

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

for name in "cocoex matplotlib matplotlib.pyplot matplotlib.ticker peft sklearn sklearn.datasets transformers".split():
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
