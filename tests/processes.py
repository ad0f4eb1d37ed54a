"""Real processes for tests, each with a time-out."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from es.cluster.mpi.launch import mpirun_command

PROGRAMS = Path(__file__).parent / "programs"
TIMEOUT = 180


def run(command, env=None, cwd=None):
    arguments = [str(part) for part in command]
    with subprocess.Popen(
        arguments, env=env, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        try:
            out, err = job.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            job.terminate()  # a launcher passes this on to its ranks
            try:
                job.wait(10)
            finally:
                job.kill()
            raise
    return subprocess.CompletedProcess(arguments, job.returncode, out, err)


def python(*arguments, env=None, cwd=None):
    return run([sys.executable, *arguments], {**os.environ, **(env or {})}, cwd)


def printed(result):
    """The JSON lines of a job that must have succeeded."""
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


@dataclass
class Mpi:
    mpirun: Path
    env: dict

    def python(self, workers, *arguments):
        command, env = mpirun_command(str(self.mpirun), workers)
        return run([*command, sys.executable, *arguments], env | self.env)
