"""`es doctor`: can this installation run several workers, on what, and how well?"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator

from es.core.errors import InputError
from es.core.readers import integer
from es.core.settings import from_flags
from es.distributed.mpi.launch import find_mpirun, mpirun_command
from es.run.config import ES

_SECONDS = 60
_PER_HOST = 8
_LIBRARY = "from mpi4py import MPI; name, version = MPI.get_vendor(); print(name, '.'.join(map(str, version)))"
_ROUND_TRIP = """
import time
from es.distributed.mpi.transport import join
group = join()
group.gather(b".")
start = time.perf_counter()
if {group.gather(bytes([group.rank])) for _ in range(100)} == {bytes([0, 1])} and group.rank == 0:
    print(f"{(time.perf_counter() - start) * 1e4:.0f} us")
"""

Finding = tuple[str, str, str | None]  # the subject, what was found, and how to mend it if it is wrong


def _output(command: list[str], environment: dict[str, str] | None = None) -> tuple[bool, str]:
    """Whether it worked, and its last line."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:  # type: ignore[call-overload]
        try:
            out, err = job.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()
            return False, f"no answer in {_SECONDS} s"
    worked = job.returncode == 0 and bool(out.strip())
    lines = [line for line in (out if worked else err).splitlines() if line.strip("- \0")]
    errors = [line for line in lines if "Error" in line]
    return worked, (errors or lines or [f"exit status {job.returncode}"])[0]


def _mpi() -> Iterator[Finding]:
    install = "install the extra seedwise[mpi], or mpi4py beside your cluster's own MPI. One worker needs neither"
    loaded, library = _output([sys.executable, "-c", _LIBRARY])
    yield "MPI library", library, None if loaded else install
    if not loaded:
        return
    try:
        mpirun = find_mpirun()
    except InputError as error:
        yield "launcher", str(error), "put your MPI's mpirun on the PATH, or name it in SEEDWISE_MPIRUN"
        return
    command, environment = mpirun_command(mpirun, 2, survive=True)
    is_open = "--oversubscribe" in command
    fits = is_open == library.startswith("Open MPI")
    mend = f"it is not of {library}: name that library's own in SEEDWISE_MPIRUN, or this one's in MPI4PY_LIBMPI"
    yield "launcher", f"{mpirun} ({'Open MPI' if is_open else 'not Open MPI'})", None if fits else mend
    if fits:
        worked, found = _output([*command, sys.executable, "-P", "-c", _ROUND_TRIP], environment)
        mend = f"try `{' '.join(command)} hostname`, and check that /dev/shm and the temporary folder have room"
        yield "two ranks", f"a gather takes {found}" if worked else found, None if worked else mend
        survives = "--with-ft" in command
        yield "a lost worker", "is survived" if survives else "stops the job, as only Open MPI 5 can go on", None


def _resources() -> Iterator[Finding]:
    import torch

    from es.distributed.worker import own_cores, share_of_threads

    cores = own_cores()
    threads = share_of_threads(2)
    mend = "unset OMP_NUM_THREADS, or set it to the cores over the workers" if threads > cores else None
    yield "threads", f"{cores} cores; two workers would take {threads} each", mend
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    unused = not cards and os.access("/dev/nvidia0", os.F_OK) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    mend = "this host has an NVIDIA card that torch cannot use: install a CUDA build of torch that fits its driver"
    yield "devices", f"torch {torch.__version__}; {', '.join(cards) or 'no GPU'}", mend if unused else None


def add_flags(parser: argparse.ArgumentParser) -> None:
    ES.add_flags(parser)
    parser.add_argument("--workers-per-host", metavar="N", help=f"for the update's cost; by default {_PER_HOST}")


def run(flags: argparse.Namespace) -> int:
    given = from_flags(flags, ES.settings.values())
    if (given or flags.workers_per_host) and "task" not in given:
        raise InputError("to say what a job would lose to the update, name its task, as in: es doctor digits ...")
    config = ES.resolve(given) if given else None
    per_host = integer(1)("--workers-per-host", flags.workers_per_host or _PER_HOST)
    status = 0
    for subject, found, mend in itertools.chain(_resources(), _mpi()):
        print(f"{'FAULT' if mend else 'ok':6}{subject}: {found}" + (f"\n      {mend}" if mend else ""), flush=True)
        status |= mend is not None
    if config is not None:
        from es.cli.forecast import forecast

        for number, line in enumerate(forecast(config, per_host)):
            print(f"{'' if number else 'job':6}{line}", flush=True)
    return status
