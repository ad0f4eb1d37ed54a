"""Under a real mpirun."""

from functools import cache

import pytest

from tests.processes import PROGRAMS, Mpi, printed, python

SCRIPT = PROGRAMS / "train.py"


def outcomes(result):
    return {(line["weights"], line["loss"]) for line in printed(result)}


@cache
def alone(*arguments):
    return outcomes(python(SCRIPT, *arguments))


def test_two_workers_give_the_same_bits_and_send_few_bytes(mpi):
    result = mpi.python(2, SCRIPT)
    assert outcomes(result) == alone()
    assert [0 < line["bytes"] <= 8 * 10 for line in printed(result)] == [True, True]
    assert result.stderr == ""


@pytest.mark.parametrize("workers", [3, 12])
def test_any_number_of_workers_gives_the_same_bits(openmpi, workers):
    result = openmpi.python(workers, SCRIPT)
    assert len(printed(result)) == workers
    assert outcomes(result) == (alone("--min-chunks", 12) if workers == 12 else alone())
    assert result.stderr.count("sit idle") == result.stderr.count("min_chunks is 12") == (workers == 12)


def test_resume_in_a_new_process_on_other_workers(openmpi, tmp_path):
    printed(python(SCRIPT, "--steps", 5, "--folder", tmp_path / "saved"))
    assert outcomes(openmpi.python(2, SCRIPT, "--folder", tmp_path / "saved")) == alone()


def test_all_workers_stop_batching_together(openmpi):
    result = openmpi.python(2, SCRIPT, "late item")
    assert outcomes(result) == alone("late item")
    assert result.stderr.count("one member at a time") == 1


def test_replicas_stay_identical_on_unlike_cpus(openmpi):
    result = openmpi.python(2, SCRIPT, "scalar cpu", "--steps", 40, cold=True)
    assert len(outcomes(result)) == 1
    assert {line["rank"]: line["cpu"] for line in printed(result)}[1] == "DEFAULT"


def test_a_replica_that_drifts_is_repaired_and_reported(openmpi):
    result = openmpi.python(2, SCRIPT, "drift", "--steps", 40)
    assert len(outcomes(result)) == 1
    assert result.stderr.count("workers 0 and 1 had drifted apart") == 1


def test_unseeded_models_are_aligned_with_a_notice(openmpi):
    result = openmpi.python(2, SCRIPT, "unseeded model")
    assert outcomes(result) == alone()
    assert result.stderr.count("different weights") == 1


@pytest.mark.parametrize(("comm", "ranks", "workers"), [("pairs", 4, 2), ("local", 2, 1)])
def test_independent_runs_in_one_job(openmpi, comm, ranks, workers):
    result = openmpi.python(ranks, SCRIPT, comm)
    assert {line["workers"] for line in printed(result)} == {workers}
    assert len(outcomes(result)) == 2
    assert alone() < outcomes(result)


@pytest.mark.parametrize("fault", ["one raises", "all raise", "raises before the trainer"])
def test_an_error_ends_the_job_with_one_traceback(mpi, fault):
    result = mpi.python(2, SCRIPT, fault)
    assert result.returncode != 0
    assert result.stderr.count('KeyError: "the user\'s own fault"') == 1
    assert result.stderr.count("Traceback") == 1


def test_a_worker_that_exits_early_does_not_hang_the_rest(mpi):
    result = mpi.python(3, SCRIPT, "one exits")
    assert result.returncode != 0
    assert "worker 1 has exited" in result.stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unseeded batches", "batches differ between workers 0 and 1. Every worker must pass the same batch: seed"),
        ("other lr", "lr, sigma or chunk size differs"),
        ("other shapes", "shapes or the strategy's settings"),
    ],
)
def test_workers_that_disagree_are_stopped(openmpi, fault, message):
    result = openmpi.python(2, SCRIPT, fault, "--steps", 40)
    assert result.returncode != 0
    assert result.stderr.count(message) == 1


def test_a_launcher_of_another_library_is_refused_before_any_file(mpich, tmp_path):
    result = Mpi(mpich.mpirun, {}).python(2, "-m", "es", "train", "digits", "--out", tmp_path / "run")
    assert result.returncode != 0
    assert "launcher started 2 processes but MPI sees 1" in result.stderr
    assert not any(tmp_path.iterdir())


def test_one_worker_needs_no_mpi_and_several_say_what_to_install():
    program = f"import runpy, sys; sys.modules['mpi4py'] = None; runpy.run_path({str(SCRIPT)!r})"
    assert outcomes(python("-c", program)) == alone()
    assert "install the extra seedwise[mpi]" in python("-c", program, env={"PMI_SIZE": "2"}).stderr


@pytest.mark.parametrize("flag", ["--activity=local", "--activity=full"])
def test_activity_probes_give_the_same_bits_on_any_workers_and_after_a_resume(openmpi, tmp_path, flag):
    first = printed(openmpi.python(2, SCRIPT, flag, "--steps", 5, "--folder", tmp_path / "saved"))
    assert sum(row["bytes"] for row in first) > 300  # Scores were shared, and not only headers.
    assert outcomes(openmpi.python(3, SCRIPT, flag, "--folder", tmp_path / "saved")) == alone(flag)


def test_activity_probes_need_the_same_batch_on_all_workers(openmpi):
    result = openmpi.python(2, SCRIPT, "unseeded batches", "--activity")
    assert (result.returncode != 0, result.stderr.count("the batches differ")) == (True, 1)
