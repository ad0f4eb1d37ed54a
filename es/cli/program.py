"""An outside program as the function of a search. Copies of it run side by side, each watched by a thread."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import IO, Any

import numpy as np

from es.core.errors import InputError, check_choice
from es.core.space.variables import Variables
from es.search.folder import Outcome, Outcomes
from es.search.pools import Pool

_SIGNAL_SECONDS = 0.2
_KEPT_BYTES = 4096  # of each output's end
_LOOKS_LIKE_A_NAME = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")


class OutsideProgram(Pool):
    """Runs up to `workers` copies at a time. Only `{name}`, for a variable's name, is replaced: other braces stay."""

    def __init__(self, command: list[str], variables: Variables, workers: int, timeout: float, numbers: int) -> None:
        super().__init__(self)
        self._command, self._variables, self.size, self._timeout = command, variables, workers, timeout
        self._numbers = numbers  # that its last line must have
        self._threads = ThreadPoolExecutor(workers)
        self._placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in variables.by_name))
        self._stopping = threading.Event()
        names, text = variables.by_name, "\0".join(command)
        if unused := [name for name in names if f"{{{name}}}" not in text]:
            for name in _LOOKS_LIKE_A_NAME.findall(text):
                check_choice("variable in the command", name, names)
            raise InputError(f"the command does not use the variable {unused[0]}: put {{{unused[0]}}} in it")
        program = command[0]
        if not self._placeholder.search(program) and shutil.which(program) is None:
            hint = f": make it executable, and call it as {os.path.join('.', program)}" * os.path.isfile(program)  # noqa: PTH113, PTH118
            raise InputError(f"there is no program {program!r} that can be run{hint}")

    def __call__(self, rows: np.ndarray, span: range) -> Outcomes:
        with contextlib.closing(self):
            places = {self._threads.submit(self._outcome, rows[place]): place for place in span}
            while places:
                future = _next_done(places)
                yield places.pop(future), future.result()

    def start(self, row: np.ndarray) -> None:
        self.running[self._threads.submit(self._outcome, row)] = row

    def collect(self) -> tuple[np.ndarray, Outcome]:
        future = _next_done(self.running)
        return self.running.pop(future), future.result()

    def close(self) -> None:
        """Those that are cut short are never collected, so they do not count as failures. It can be used again."""
        self._stopping.set()
        self._threads.shutdown(cancel_futures=True)
        self._threads, self._stopping = ThreadPoolExecutor(self.size), threading.Event()

    def _outcome(self, row: np.ndarray) -> Outcome:
        values = self._variables.to_labels(row)
        arguments = [
            self._placeholder.sub(lambda at: _as_argument(values[at[0][1:-1]]), word) for word in self._command
        ]
        began = time.perf_counter()
        # Pipes would be held open by whatever the program leaves running.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            error = self._run(arguments, stdout, stderr)
            last = "".join(_end_of(stdout).splitlines()[-1:])
            numbers = _numbers_in(last)
            if error := error or self._fault_in(last, numbers):
                numbers = [math.nan] * self._numbers
            return Outcome(np.array([numbers]), time.perf_counter() - began, error, error and _end_of(stderr))

    def _fault_in(self, last: str, numbers: list[float]) -> str | None:
        if len(numbers) == self._numbers and all(map(math.isfinite, numbers)):
            return None
        wanted = "no finite number" if self._numbers == 1 else f"not {self._numbers} finite numbers"
        hint = f": for {len(numbers)} numbers, set --objectives and --constraints" * (
            len(numbers) not in (0, self._numbers)
        )
        return f"ended its output with {last!r}, which is {wanted}{hint}" if last else "printed nothing"

    def _run(self, arguments: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> str | None:
        """What went wrong, if anything did."""
        try:
            words = [word.encode(errors="surrogateescape") for word in arguments]  # UTF-8, in any locale
            job = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except (OSError, ValueError) as error:
            return f"could not be started: {error}"
        began = time.perf_counter()
        while (status := job.poll()) is None:
            seconds = time.perf_counter() - began
            if self._stopping.wait(min(2e-4 + seconds / 100, 0.1)) or seconds > self._timeout:  # a delay of about 1%
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(job.pid, signal.SIGKILL)  # with all that it has started
                job.wait()
                return f"ran past the time-out of {self._timeout:g} s"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else None


def _next_done(futures: Collection[Future[Outcome]]) -> Future[Outcome]:
    """A signal that lands in another thread would not end a wait with no time-out."""
    while not (done := wait(futures, _SIGNAL_SECONDS, FIRST_COMPLETED).done):
        pass
    return next(future for future in futures if future in done)


def _numbers_in(line: str) -> list[float]:
    """Parted by spaces or commas, and perhaps in brackets, as a list is printed. Empty if it has anything else."""
    try:
        return [float(word) for word in re.split(r"\s*,\s*|\s+", line.strip("[]() \t"))]
    except ValueError:
        return []


def _as_argument(value: Any) -> str:
    """A float has no exponent, since many programs take -1e-05 for a flag, and all the digits that it needs."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read().decode("utf-8-sig", errors="replace").strip()
