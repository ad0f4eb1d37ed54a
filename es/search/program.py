"""An outside program as the function: its arguments hold the variables, and its last line of output is the value."""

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
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import IO, Any

import numpy as np

from es.core.errors import InputError, check_choice
from es.core.space.variables import Variables
from es.search.outcome import Outcome, Outcomes

_KEPT_BYTES = 4096  # of each output's end
_LOOKS_LIKE_A_NAME = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")


def _as_argument(value: Any) -> str:
    """A float has no exponent, since many programs take -1e-05 for a flag, and all the digits that it needs."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read().decode("utf-8-sig", errors="replace").strip()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


class Program:
    """Runs up to `workers` copies at a time. Only `{name}`, for a variable's name, is replaced: other braces stay."""

    def __init__(self, command: list[str], variables: Variables, workers: int, timeout: float | None) -> None:
        self._command, self._variables, self._workers, self._timeout = command, variables, workers, timeout
        self._placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in variables.by_name))
        self._check()
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopping = False

    def _check(self) -> None:
        names, text = self._variables.by_name, "\0".join(self._command)
        if unused := [name for name in names if f"{{{name}}}" not in text]:
            for name in _LOOKS_LIKE_A_NAME.findall(text):
                check_choice("variable in the command", name, names)
            raise InputError(f"the command does not use the variable {unused[0]}: put {{{unused[0]}}} in it")
        program = self._command[0]
        if not self._placeholder.search(program) and shutil.which(program) is None:
            hint = f": make it executable, and call it as {os.path.join('.', program)}" * os.path.isfile(program)  # noqa: PTH113, PTH118
            raise InputError(f"there is no program {program!r} that can be run{hint}")

    def __call__(self, rows: np.ndarray) -> Outcomes:
        self._is_stopping = False
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                places = {pool.submit(self._outcome, row): place for place, row in enumerate(rows)}
                for future in as_completed(places):
                    yield places[future], future.result()
            finally:  # After an interruption, those that are cut short must not count as failures.
                with self._lock:
                    self._is_stopping = True
                    for process in self._running:
                        _kill(process)

    def _outcome(self, row: np.ndarray) -> Outcome:
        values = self._variables.to_labels(row)
        arguments = [
            self._placeholder.sub(lambda at: _as_argument(values[at[0][1:-1]]), word) for word in self._command
        ]
        began = time.perf_counter()
        # Pipes would be held open by whatever the program leaves running.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            error = self._run(arguments, stdout, stderr)
            value = math.nan
            if error is None:
                last = "".join(_end_of(stdout).splitlines()[-1:])
                with contextlib.suppress(ValueError):
                    value = float(last)
                if not math.isfinite(value):
                    error = f"ended its output with {last!r}, which is no finite number" if last else "printed nothing"
            return Outcome(value, [], time.perf_counter() - began, error, error and _end_of(stderr))

    def _run(self, arguments: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> str | None:
        """What went wrong, if anything did."""
        with self._lock:
            if self._is_stopping:
                return "was not started"
            try:
                words = [word.encode(errors="surrogateescape") for word in arguments]  # UTF-8, in any locale
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
                )
            except (OSError, ValueError) as error:
                return f"could not be started: {error}"
            self._running.add(process)
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            process.wait()
            return f"ran past the time-out of {self._timeout:g} s"
        finally:
            with self._lock:
                self._running.discard(process)
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else None
