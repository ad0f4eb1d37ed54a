"""One writer for a folder."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path

from es.core.errors import InputError


def locked(folder: Path, patience: float) -> int:
    """Make the folder and lock it, waiting for up to `patience` seconds. Closing the descriptor gives it up."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot make the run folder {folder}: {error.strerror}") from None
    deadline = time.monotonic() + patience
    while not _try_lock(descriptor):
        if time.monotonic() >= deadline:
            os.close(descriptor)
            raise InputError(f"another job is writing to {folder}")
        time.sleep(0.01)
    return descriptor


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return not isinstance(error, BlockingIOError)
    return True
