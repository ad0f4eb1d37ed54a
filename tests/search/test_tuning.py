"""`es minimize`, on real programs."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from es.cli import main
from es.cli.program import OutsideProgram
from tests.processes import TIMEOUT, warmed

SPACE = """
[x]
low = -1.0
high = 1.0

[n]
low = 1
high = 9
start = 2
"""
AWK = ["awk", "-v", "x={x}", "-v", "n={n}", 'BEGIN { print "working"; printf "%.17g\\n\\n", (x + 0.25)^2 + (n - 7)^2 }']


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text(SPACE)
    return lambda *arguments: main(["minimize", "space.toml", "--out", "run", *map(str, arguments)])


def logged():
    rows = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    return sorted(rows, key=lambda row: row["index"])


def summary():
    return json.loads(Path("run/summary.json").read_text())


def shell(script):
    """In the script, $1 is x and $2 is n."""
    return ["--", "sh", "-c", script, "sh", "{x}", "{n}"]


@pytest.mark.parametrize("method", ["cma", "lq"])
def test_a_program_is_tuned(tune, method, capsys):
    assert tune("--max-evaluations", 200, "--workers", 3, "--method", method, "--", *AWK) == 0
    assert summary()["best"] == {"x": pytest.approx(-0.25, abs=0.01), "n": 7}
    assert summary()["value"] == min(row["value"] for row in logged())
    assert "n = 7" in capsys.readouterr().out


def test_no_shell_sees_the_values(tune):
    options = ["a b", "$(touch pwned); '", "{x}", "--", True, 1e-7]
    Path("space.toml").write_text(f"[x]\nchoices = {json.dumps(options)}")
    assert tune("--", "sh", "-c", 'echo "$2" >> seen; echo 1', "sh", "--", "={x}") == 0
    assert sorted(Path("seen").read_text().splitlines()) == sorted(f"={x}" for x in [*options[:4], "true", "0.0000001"])
    assert not Path("pwned").exists()


def test_failures_are_counted_and_explained(tune):
    script = """echo "trouble $2" >&2; case $2 in
        1) echo 0; exit 3;; 2) echo 0; echo done;; 3) echo nan;; 4) kill -9 $$;; 5) (sleep 1; touch late) & wait;; 6) ;;
        *) echo $2;; esac"""
    Path("space.toml").write_text("[x]\nchoices = [0]\n[n]\nlow = 1\nhigh = 8")
    assert tune("--timeout", 0.5, "--workers", 8, *shell(script)) == 0
    assert (summary()["value"], summary()["failures"]) == (7, 6)
    failures = {row["x"]["n"]: row for row in logged() if row["value"] is None}
    for n, words in enumerate(["status 3", "'done'", "'nan'", "signal 9", "time-out", "nothing"], 1):
        assert words in failures[n]["error"]
        assert failures[n]["stderr"] == f"trouble {n}"
    time.sleep(0.7)
    assert not Path("late").exists()


def test_a_broken_program_stops_the_search_and_may_be_mended(tune, capsys):
    assert tune(*shell("echo no such file >&2; exit 1")) == 1
    assert "exited with status 1, and wrote:\nno such file" in capsys.readouterr().err
    assert len(logged()) == 6
    assert tune("--max-evaluations", 10, "--", *AWK) == 0
    assert summary()["failures"] == 0


def test_the_folder_of_a_program_that_was_edited_is_refused(tune, capsys):
    arguments = ["--max-evaluations", 8, "--", "sh", "program.sh", "{x}", "{n}"]
    for script, status in [("echo $2", 0), ("echo $2 # the same", 0), ("echo 1$2", 2), ("exit 4", 2)]:
        Path("program.sh").write_text(script)
        assert tune(*arguments) == status
    assert "now gives no value, as the program exited with status 4" in capsys.readouterr().err


def test_a_slow_evaluation_holds_up_no_other_of_its_generation(tune):
    wait_for_the_rest = "until [ $(wc -l < run/evaluations.jsonl) -ge 5 ]; do sleep 0.02; done"
    script = f'if [ "$1 $2" = "0.0 2" ]; then {wait_for_the_rest}; fi; echo $1'
    assert tune("--max-evaluations", 6, "--workers", 2, "--timeout", 60, *shell(script)) == 0
    assert summary()["failures"] == 0


def test_a_signal_that_lands_in_another_thread_stops_the_programs(tune, monkeypatch):
    run = OutsideProgram._run

    def signalled(*given):
        time.sleep(0.3)  # until the main thread waits
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        return run(*given)

    monkeypatch.setattr(OutsideProgram, "_run", signalled)
    assert tune(*shell("sleep 10; touch ended; echo $1")) == 130
    assert not Path("ended").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_search_resumes_on_any_number_of_workers(tune, how):
    script = "echo $$ >> calls; if [ -e trap ] && [ $(wc -l < calls) -gt 20 ]; then exec sleep 20; fi; echo $1"
    arguments = ["--max-evaluations", "40", *shell(script)]
    Path("trap").touch()
    command = [sys.executable, "-m", "es", "minimize", "space.toml", "--out", "run", "--workers", "4", *arguments]
    with subprocess.Popen(command, env=warmed(os.environ) if how != signal.SIGKILL else None) as job:
        deadline = time.monotonic() + TIMEOUT
        while not (Path("calls").exists() and Path("calls").read_text().count("\n") > 20):
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        job.send_signal(how)
        assert job.wait(10) != 0
    finished = len(logged())
    assert all(row["value"] is not None for row in logged())
    Path("trap").unlink()
    Path("calls").unlink()
    assert tune("--workers", 2, *arguments) == 0
    assert (
        Path("calls").read_text().count("\n") <= 40 - finished + 2 + 3
    )  # two are checked, and a killed search's may still write
    resumed = [row["x"] for row in logged()]
    Path("run").rename("resumed")
    assert tune("--workers", 4, *arguments) == 0
    assert [row["x"] for row in logged()] == resumed


@pytest.mark.parametrize(
    ("space", "command", "words"),
    [
        (SPACE, [], "after two dashes"),
        (SPACE, ["echo", "{x}"], "does not use the variable n"),
        (SPACE, ["echo", "{x}", "{nn}"], "did you mean 'n'"),
        (SPACE, ["./absent", "{x}", "{n}"], "no program"),
        (SPACE, ["space.toml", "{x}", "{n}"], "make it executable"),
        ("", AWK, "0 variables"),
        ("x = 1", AWK, "variable x: it must be a table"),
        ("[x]\nlow = 1", AWK, "has no high"),
        ("[x]\nlow = 1\nhihg = 2", AWK, "did you mean 'high'"),
        ("[x]\nlow = 0\nhigh = 1\nstart = 0.5", AWK, "low = 0.0"),
        ("[x]\nlow = 0\nhigh = 1\nlog = true", AWK, "above 0"),
        ("[x]\nlow = 1\nchoices = [1]", AWK, "cannot have low"),
        ("[x]\nchoices = [[1]]", AWK, "each choice"),
        ("[x.y]\nlow = 0\nhigh = 1", AWK, "in quotes"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tune, space, command, words, capsys):
    Path("space.toml").write_text(space)
    assert tune("--", *command) == 2
    assert words in capsys.readouterr().err
    assert not Path("run").exists()


def test_the_last_line_gives_objectives_and_constraints(tune, capsys):
    line = 'awk -v x=$1 -v n=$2 \'BEGIN { print "[" (x + 1) * n ",", x^2 + (n - 9)^2 ", " x - 0.5 "]" }\''
    flags = "--objectives", "max,min", "--constraints", 1, "--workers", 3, "--asynchronous", "on"
    assert tune(*flags, "--max-evaluations", 200, *shell(line)) == 0
    front = summary()["front"]
    assert len(logged()) == 200
    assert {point["x"]["n"] for point in front} == {9}
    assert 0.45 < max(point["x"]["x"] for point in front) <= 0.5
    assert f"{len(front)} on the front after 200 evaluations" in capsys.readouterr().out


def test_numbers_that_were_not_announced_are_not_guessed_at(tune, capsys):
    assert tune(*shell("echo 10 $1")) != 0
    assert "for 2 numbers, set --objectives and --constraints" in capsys.readouterr().err
