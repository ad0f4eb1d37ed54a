"""The scripts in launch/."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from es.cli import main
from es.distributed.mpi.environment import is_launched, launcher_size
from tests.processes import PROGRAMS, TIMEOUT, run, warmed

LAUNCH = Path(__file__).parents[2] / "launch"
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"}
ISOLATED = ["unshare", "--net", "--uts", *([] if os.geteuid() == 0 else ["--map-root-user"])]


def mock(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return {**ENV, "PATH": f"{folder}:{ENV['PATH']}"}


def test_one_host_has_a_worker_for_each_gpu_and_resumes(tmp_path):
    env = mock(tmp_path, "nvidia-smi", "printf 'GPU 0: A\\nGPU 1: A\\n  MIG 1g\\nGPU 2: A\\n'")
    env.pop("CUDA_VISIBLE_DEVICES", None)
    out = tmp_path / "a $run"
    command = [LAUNCH / "one-host.sh", out, "printf", "%s|", "x y"]
    assert run(command, env).stdout == f"x y|--workers|3|--out={out}|"
    out.mkdir()
    (out / "config.toml").touch()
    assert run(command, env | {"CUDA_VISIBLE_DEVICES": "0,2"}).stdout == f"x y|--workers|2|--out={out}|--resume|"


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [("exit 0", 0, False), ("exit 1", 1, False), ("exit 130", 130, True), ("kill $PPID; exit 130", 130, False)],
)
def test_slurm_requeues_only_a_run_that_its_own_warning_stopped(tmp_path, srun, status, requeued):
    mock(tmp_path, "srun", srun)
    env = mock(tmp_path, "scontrol", 'echo "$@"') | {"SLURM_JOB_ID": "7"}
    command = [LAUNCH / "slurm.sbatch", tmp_path / "run", "es", "train", "digits"]
    result = run(command, env)
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" * requeued)
    assert "--ntasks-per-node 4" in run(command, env | {"SLURM_GPUS_ON_NODE": "4"}).stderr


@pytest.mark.parametrize(("threads", "workers"), [("1", "8"), ("4", "2"), ("2,1", "4"), ("16", "1"), ("", "8")])
def test_one_host_shares_out_the_cores(tmp_path, threads, workers):
    env = mock(tmp_path, "nproc", 'echo "${OMP_NUM_THREADS:-${OMP_THREAD_LIMIT:-8}}"')
    env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": threads, "OMP_THREAD_LIMIT": "3"}
    assert run([LAUNCH / "one-host.sh", "run", "echo", "train"], env, tmp_path).stdout.split()[2] == workers


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [(None, "signal", 130), ("signal", "signal", 130), ("signal", None, 137), (None, "steps", 137), (None, None, 137)],
)
def test_slurm_requeues_a_saved_run_whose_slower_ranks_were_killed(tmp_path, before, after, status):
    (tmp_path / "run").mkdir()
    if before:
        (tmp_path / "run" / "summary.json").write_text(json.dumps({"steps": 1, "stop_reason": before}, indent=2))
    if after:
        (tmp_path / "next").write_text(json.dumps({"steps": 2, "stop_reason": after}, indent=2))
    mock(tmp_path, "srun", "cp next run/summary.json; exit 137")
    env = mock(tmp_path, "scontrol", 'echo "$@"') | {"SLURM_JOB_ID": "7"}
    result = run([LAUNCH / "slurm.sbatch", "run", "es", "train", "digits"], env, tmp_path)
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" * (status == 130))


def test_a_hostfiles_ranks_get_all_variables_but_this_hosts_own(tmp_path):
    wanted = {"LD_LIBRARY_PATH", "MUJOCO_GL", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_DEBUG", "HF_HOME", "MY_DATA"}
    private = {"CUDA_VISIBLE_DEVICES", "SSH_AUTH_SOCK", "HOSTNAME"}
    env = mock(tmp_path, "mpirun", 'echo "Open MPI" "$@"') | dict.fromkeys(wanted | private, "1")
    (tmp_path / "hosts").touch()
    words = run([LAUNCH / "hostfile.sh", "hosts", "run", "es", "train", "digits"], env, tmp_path).stdout.split()
    passed = {name for flag, name in itertools.pairwise(words) if flag == "-x"}
    assert passed & (wanted | private) == wanted


@pytest.mark.parametrize(
    ("variables", "size", "launched"),
    [
        ({"SLURM_STEP_NUM_TASKS": "1"}, None, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1"}, None, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, None, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "2"}, 2, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "OMPI_COMM_WORLD_SIZE": "1"}, 1, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, 4, True),
    ],
)
def test_a_slurm_shell_is_no_launcher(monkeypatch, variables, size, launched):
    monkeypatch.setattr(os, "environ", variables)
    assert (launcher_size(), is_launched()) == (size, launched)


def test_workers_start_on_this_host_in_a_slurm_shell(tmp_path, mpi):
    env = mock(tmp_path, "srun", "touch srun-was-called; exit 1") | mpi.env | {"SEEDWISE_MPIRUN": str(mpi.mpirun)}
    job = {"JOBID": "7", "JOB_ID": "7", "NNODES": "2", "TASKS_PER_NODE": "1(x2)", "JOB_CPUS_PER_NODE": "1(x2)"}
    job |= dict.fromkeys(["NODELIST", "JOB_NODELIST"], "127.0.0.2,127.0.0.3")
    job |= {"STEP_NUM_TASKS": "1", "PROCID": "0"}
    env |= {f"SLURM_{name}": value for name, value in job.items()} | {"PMI_SIZE": "1", "PMI_RANK": "0"}
    flags = [f"{PROGRAMS / 'user_task.py'}:tied", "--population", "4", "--steps", "1", "--workers", "2", "--out", "run"]
    result = run([sys.executable, "-m", "es", "train", *flags], warmed(env), tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["workers"] == 2
    assert not (tmp_path / "srun-was-called").exists()


def test_two_hosts_stop_resume_and_match_one_worker(tmp_path):
    if not shutil.which("ip", path=ENV["PATH"]) or run([*ISOLATED, "true"]).returncode:
        pytest.skip("this needs iproute2, and the right to make network namespaces")
    flags = ["train", f"{PROGRAMS / 'user_task.py'}:tied", "--population", "16", "--steps", "200", "--threads", "1"]
    command = [*ISOLATED, PROGRAMS / "two_hosts.sh", LAUNCH / "hostfile.sh", "hosts", "run", "es", *flags]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(command, env=ENV, cwd=tmp_path) as job:
        deadline = time.monotonic() + TIMEOUT
        while not (metrics.exists() and metrics.stat().st_size) and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
        assert job.wait(TIMEOUT) == 130
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["stop_reason"] == "signal"
    result = run(command, ENV, tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["workers"] == 2
    assert int((tmp_path / "crossed").read_text()) > 100 * 53
    assert main([*flags, "--out", str(tmp_path / "alone")]) == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "alone")}) == 1
