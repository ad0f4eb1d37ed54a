"""Lost, stalled, slow and lying workers, killed jobs and full disks, with real processes and real signals."""

import json
import os
import sys

import pytest

from es.cli import main
from es.distributed.mpi.launch import mpirun_command
from tests.processes import PROGRAMS, printed, python, run, warmed

TRAIN = ["train", f"{PROGRAMS / 'hazards.py'}:task", "--population", "16", "--chunk-size", "2", "--steps", "30"]
TRAIN += ["--validate-every", "10"]


def train(out, hazard, *flags, env=None, cold=False):
    return python("-m", "es", *TRAIN, *flags, "--out", out, env={"HAZARD": hazard, **(env or {})}, cold=cold)


def outcome(folder):
    """All that must not depend on what happened to the workers."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    summary = json.loads((folder / "summary.json").read_text())
    files = [(folder / name).read_bytes() for name in ("model.safetensors", "journal.log", "start.safetensors")]
    return files, [(row["step"], row["loss"], row.get("validation")) for row in rows], summary["evaluations"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert main([*TRAIN, "--out", str(folder)]) == 0
    return outcome(folder)


@pytest.mark.parametrize(("workers", "rank", "moment"), [(3, 0, 17), (2, 1, 3), (2, 0, "start"), (2, 0, "test")])
def test_the_others_finish_with_the_same_bits_when_a_worker_is_killed(tmp_path, undisturbed, workers, rank, moment):
    result = train(tmp_path, f"kill {rank} {moment}", "--workers", workers)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"worker {rank} was lost") == result.stdout.count("saved in") == 1
    assert outcome(tmp_path) == undisturbed


def test_a_worker_that_dies_before_mpi_has_started_does_not_hang_the_job(tmp_path, undisturbed):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('OMPI_COMM_WORLD_RANK') == '1' and not os.path.exists(__file__ + '.done'):\n"
        "    open(__file__ + '.done', 'w').close()\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    result = train(tmp_path / "run", "none 0 0", "--workers", 2, env={"PYTHONPATH": str(tmp_path)}, cold=True)
    assert (result.returncode, "they start again" in result.stderr) == (0, True), result.stderr
    assert outcome(tmp_path / "run") == undisturbed


def test_a_script_survives_under_the_documented_flags(openmpi):
    command, env = mpirun_command(str(openmpi.mpirun), 3, survive=True)
    lines = printed(run([*command, sys.executable, PROGRAMS / "train.py", "killed"], warmed(env)))
    assert [line["workers"] for line in lines] == [2, 2]
    assert {line["weights"] for line in lines} == {printed(python(PROGRAMS / "train.py"))[0]["weights"]}


@pytest.mark.parametrize(("library", "who"), [("openmpi", "all"), ("mpich", "1")])
def test_a_job_that_dies_fails_and_resumes_at_the_step_in_flight(request, tmp_path, undisturbed, capsys, library, who):
    mpi = request.getfixturevalue(library)
    result = train(tmp_path, f"kill {who} 17", "--workers", 2, env=mpi.env | {"SEEDWISE_MPIRUN": str(mpi.mpirun)})
    assert (result.returncode, "--resume" in result.stderr) == (1, True), result.stderr
    assert main(["train", "--resume", "--out", str(tmp_path), "--workers", "1", "--progress", "lines"]) == 0
    first = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("step"))
    assert first.startswith("step 18," if who == "all" else ("step 17,", "step 18,"))
    assert outcome(tmp_path) == undisturbed


def test_a_full_disk_is_named_and_its_torn_line_dropped(tmp_path, undisturbed, caplog):
    result = train(tmp_path, "fill 0 1")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"cannot write to {tmp_path}: File too large" in result.stderr
    assert main(["train", "--resume", "--out", str(tmp_path)]) == 0
    assert "is torn or damaged after step" in caplog.text
    assert outcome(tmp_path) == undisturbed


def test_a_stalled_worker_is_named(mpi, tmp_path):
    """Cold, so that the stopped process is the launcher's own child, which it can leave behind."""
    env = mpi.env | {"SEEDWISE_MPIRUN": str(mpi.mpirun)}
    result = train(tmp_path, "stall 1 5", "--workers", 2, "--timeout", 5, env=env, cold=True)
    assert (result.returncode, result.stderr.count("worker 1 has stalled")) == (1, 1), result.stderr


def test_a_slow_worker_gets_fewer_chunks_and_an_audit_of_honest_ones_changes_nothing(tmp_path, undisturbed):
    result = train(tmp_path, "slow 0 0", "--workers", 2, "--audit", 0.1)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    header, observations, audit = 21, 128 * (2 * 4 + 1), 12
    returns = 2 * 2 * 4  # two chunks of eight, not four
    assert min(row["bytes_sent"] for row in rows[10:]) <= header + returns + observations + audit
    assert outcome(tmp_path) == undisturbed


@pytest.mark.parametrize(("workers", "named"), [(3, "that worker 1 gave"), (2, "that worker 0 or worker 1 gave")])
def test_an_audit_names_a_worker_that_lies(tmp_path, workers, named):
    result = train(tmp_path, "lie 1 4", "--workers", workers, "--audit", 1)
    assert (result.returncode, result.stderr.count(named)) == (1, 1), result.stderr
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 4


def test_the_doctor_passes_this_installation_and_explains_a_mismatch(mpich):
    healthy = python("-m", "es", "doctor")
    assert (healthy.returncode, "two ranks: a gather takes" in healthy.stdout) == (0, True), healthy.stdout
    wrong = {"SEEDWISE_MPIRUN": str(mpich.mpirun), "OMP_NUM_THREADS": str(os.cpu_count() + 1)}
    sick = python("-m", "es", "doctor", env=wrong)
    assert (sick.returncode, sick.stdout.count("FAULT"), "it is not of Open MPI" in sick.stdout) == (1, 2, True)
