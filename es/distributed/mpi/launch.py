"""`--workers N`: start a command under mpirun on this host, and watch it."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any, Self

from es.core.errors import InputError, TrainingError

_PR_SET_PDEATHSIG = 1
_STARTS = 3
_POLL_SECONDS = 0.1
_JOIN_SECONDS = 2.0  # for the survivors to show that they go on without a rank that died as they started
_EXIT_SECONDS = 15.0  # for the job to end once a rank has given its status
_ANNOUNCE = 'true > "$SEEDWISE_JOB/started-$$"; exec "$@"'  # sooner than Python could
# By these mpirun would find a Slurm job, and start its ranks through srun on the job's nodes, or join the shell's step.
_ALLOCATION = re.compile(r"SLURM_(JOBID|(JOB_)?NODELIST)|PMI_(FD|JOBID|RANK|SIZE)|PMIX_(NAMESPACE|RANK|SERVER_URI\d*)")
# Open MPI's notes that a rank has failed. The rank has already said why, and no flag turns them off.
_BANNER = re.compile(
    rb"-{70,}\n(?:MPI_ABORT was invoked|\w+ detected that one or more|\w+ has exited due to [^\n]* calling)"
    rb".*?-{70,}\n|\0|NBC_Progress: an error [^\n]*\n+",
    re.DOTALL,
)


def find_mpirun() -> str:
    """SEEDWISE_MPIRUN if it is set. Else the one beside this Python, which mpi4py also prefers, or on the PATH."""
    if named := os.environ.get("SEEDWISE_MPIRUN"):
        if not (found := shutil.which(named)):
            raise InputError(f"SEEDWISE_MPIRUN names {named}, which is not a program")
        return found
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)
    if not found or importlib.util.find_spec("mpi4py") is None:
        raise InputError(
            f"several workers need {'mpi4py' if found else 'mpirun'}: install the extra seedwise[mpi], "
            "or mpi4py beside your cluster's own MPI"
        )
    return found


def mpirun_command(mpirun: str, workers: int, survive: bool = False) -> tuple[list[str], dict[str, str]]:
    """The start of a command line for `workers` processes on this host, and its environment.

    With `survive`, the job goes on when a rank dies, if this MPI can do that.
    """
    environment = {name: value for name, value in os.environ.items() if not _ALLOCATION.fullmatch(name)}
    environment["SEEDWISE_UNBOUND"] = "1"
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False).stdout
    flags = []
    if "Open MPI" in version or "OpenRTE" in version:
        flags = ["--oversubscribe", "--bind-to", "none"]
        if os.geteuid() == 0:
            flags.append("--allow-run-as-root")
        environment.setdefault("OMPI_MCA_pml", "ob1")  # With these two, no second goes on looking for a network.
        recent = re.search(r"Open MPI\) ([5-9]|\d\d)", version)
        environment.setdefault("OMPI_MCA_btl", "self,sm" if recent else "self,vader")
        if survive and recent:
            flags += ["--with-ft", "ulfm", "--mca", "async_mpi_finalize", "1"]
    return [mpirun, *flags, "-n", str(workers)], environment


class Stopper(contextlib.ExitStack):
    """Within it, signals are passed on to the job that it started last.

    mpirun kills its ranks too soon after SIGINT or SIGTERM for a checkpoint. So the job gets a session of its own, and
    the first such signal reaches it as SIGUSR1, which asks the ranks to save and stop. The second ends it.
    """

    asked = False
    _job: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            previous = signal.signal(number, self._pass_on)
            self.callback(signal.signal, number, previous)
        return self

    def _pass_on(self, number: int, _: object) -> None:
        if self._job is not None:
            self._job.send_signal(signal.SIGTERM if self.asked and number != signal.SIGUSR1 else signal.SIGUSR1)
        self.asked = True

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        orphaned = _end_with_parent if sys.platform == "linux" else None
        self._job = job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=orphaned, **options
        )
        return job


def launch(workers: int, arguments: list[str], survive: bool) -> int:
    """Run `python *arguments` on `workers` ranks, and return the job's exit status.

    With fault tolerance, mpirun exits with 0 even if every rank dies. So the ranks report their progress themselves, as
    files in a temporary folder: `started-PID`, `joined-PID`, and `status-PID` with an exit status.
    """
    command, environment = mpirun_command(find_mpirun(), workers, survive)
    command += ["sh", "-c", _ANNOUNCE, "sh", sys.executable, *arguments]
    with Stopper() as stopper:
        for _ in range(_STARTS):
            with tempfile.TemporaryDirectory(prefix="seedwise-") as folder:
                job = stopper.start(command, env=environment | {"SEEDWISE_JOB": folder}, stderr=subprocess.PIPE)
                relay = threading.Thread(target=_relay_without_banners, args=[job.stderr], daemon=True)
                relay.start()
                was_lost_at_start = _end_if_stuck(job, Path(folder))
                own = job.wait()
                _kill_leftover_ranks(Path(folder))
                relay.join()
                status = _worst_status(Path(folder))
            if status is not None and (status or "--with-ft" in command or not own):
                return status
            if stopper.asked or not was_lost_at_start:
                break
            print("seedwise: a worker was lost before the others had met, so they start again", file=sys.stderr)
    if stopper.asked:
        raise KeyboardInterrupt
    raise TrainingError("the workers died before the run was finished: if it had begun, --resume goes on with it")


def _worst_status(folder: Path) -> int | None:
    return max((int(text) for path in folder.glob("status-*") if (text := path.read_text())), default=None)


def _rank_pids(folder: Path) -> list[int]:
    return [int(path.name.removeprefix("started-")) for path in folder.glob("started-*")]


def _end_if_stuck(job: subprocess.Popen[bytes], folder: Path) -> bool:
    """Watch the job until it ends. True if it hung in MPI's start-up, which waits for ever for a rank that is gone."""
    last_healthy = time.monotonic()
    while job.poll() is None:
        has_ended = _worst_status(folder) is not None
        is_stuck = not has_ended and not any(folder.glob("joined-*")) and _has_dead_rank(folder)
        if not (has_ended or is_stuck):
            last_healthy = time.monotonic()
        elif time.monotonic() - last_healthy > (_EXIT_SECONDS if has_ended else _JOIN_SECONDS):
            job.terminate()
            return is_stuck
        time.sleep(_POLL_SECONDS / 20 if has_ended else _POLL_SECONDS)
    return False


def _has_dead_rank(folder: Path) -> bool:
    try:
        for pid in _rank_pids(folder):
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def _kill_leftover_ranks(folder: Path) -> None:
    """A launcher can leave a stopped rank behind. Its environment shows that it is ours, and no reused number."""
    for pid in _rank_pids(folder):
        with contextlib.suppress(OSError):
            if os.fsencode(f"SEEDWISE_JOB={folder}") in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                os.kill(pid, signal.SIGKILL)


def _relay_without_banners(stderr: IO[bytes]) -> None:
    pipe = stderr.fileno()
    while output := os.read(pipe, 2**16):
        while b"-" * 70 in output and select.select([pipe], [], [], 0.1)[0] and len(output) < 2**16:
            if not (rest := os.read(pipe, 2**16)):  # a banner can come in pieces
                break
            output += rest
        sys.stderr.buffer.write(_BANNER.sub(b"", output))
        sys.stderr.buffer.flush()


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
