"""Runs each row in a fresh process with a time-out, and keeps what it finds."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from es.core.errors import InputError
from es.distributed.mpi.launch import find_mpirun
from experiments.speed import measure
from experiments.speed.measure import Setting

ROOT = Path(__file__).parents[2]
LIMIT, PEER = 1, 2  # the usual goals
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_GRACE_SECONDS = 2  # in which a launcher can end its ranks

Result = dict[str, Any]  # a measurement, or else "failed" or "skipped" with the reason


@dataclass(frozen=True)
class Row:
    name: str
    feature: str
    interface: str
    size: str
    case: str  # MODULE:FUNCTION
    arguments: dict[str, Any] = field(default_factory=dict)
    goal: float = LIMIT  # for the rival's time over ours
    rounds: int = 9
    needs: tuple[str, ...] = ()  # packages, or "mpirun"
    timeout: float = 300
    unit: str = "seconds"  # or "bytes"


def only_avx2() -> dict[str, str]:
    """The environment in which every library leaves AVX-512 alone."""
    found = np.show_config(mode="dicts")["SIMD Extensions"]["found"]
    return {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": " ".join(name for name in found if name.startswith(("AVX512", "X86_V4"))),
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",  # or the C++ compiler would use AVX-512 by itself
    }


def execute(command: list[str], timeout: float, log: Path, environment: Mapping[str, str] = {}) -> str | None:
    """Run a command, and return why it failed, if it did. Its output goes to `log`, and its children end with it."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    everything = {**os.environ, **_ONE_THREAD, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **environment}
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, cwd=ROOT, env=everything, start_new_session=True, **streams)
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):  # On the first, Python says where it was.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)
    if status == 0:
        return None
    lines = log.read_text(errors="replace").strip().splitlines()
    print(*lines[-25:], sep="\n", flush=True)
    if status is None:
        return f"not finished after {timeout:.3g} s"
    return lines[-1][:200] if lines and status > 0 else f"exit status {status}"


def missing(needs: tuple[str, ...]) -> str | None:
    for name in needs:
        if name == "mpirun":
            try:
                find_mpirun()
            except InputError as error:
                return str(error)
        elif importlib.util.find_spec(name) is None:
            return f"{name} is not installed"
    return None


def run_row(row: Row, setting: Setting, cold: bool, environment: Mapping[str, str] = {}) -> Result:
    """If `cold`, the compiler's caches are empty. Inductor keeps its headers in TMPDIR, whatever its cache folder."""
    if reason := missing(row.needs):
        return {"skipped": reason}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder) if cold else {}
        result, start = Path(folder, "result.json"), time.monotonic()
        command = measure.command(row.case, row.arguments, replace(setting, rounds=row.rounds), result)
        reason = execute(command, row.timeout, Path(folder, "log"), {**caches, **environment})
        found = {"failed": reason} if reason else json.loads(result.read_text())
    return found | {"cost": round(time.monotonic() - start, 1)}
