"""The workers of one host. They are those that find the same file in its memory."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import math
import mmap
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from es.core.errors import InputError, TrainingError
from es.core.protocols import Transport

FOLDER = Path("/dev/shm")
FIRST_MARK = 1
_POLL_SECONDS = 5e-5


class Host:
    """Making one is a collective, and so is `memory`: call them within `retry`. Nothing else leaves the host.

    Workers go by their first ranks. The file begins with a byte for each, which those on this host mark and lock. It
    loses its name as soon as all have opened it, so that a job that is killed leaves no memory behind.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._workers = transport.size
        self._length = max(transport.names) + 1
        self.me = transport.names[transport.rank]
        token = transport.broadcast(os.urandom(16) if transport.rank == 0 else None)
        self.path = FOLDER / f"seedwise-{hashlib.sha256(token + os.fsencode(socket.gethostname())).hexdigest()[:32]}"
        try:
            self._on_all(self._sign_in, f"cannot make a file in {FOLDER}")
        finally:
            with contextlib.suppress(OSError):
                self.path.unlink()
        self._peers: list[int] = np.flatnonzero(list(self.marks())).tolist()

    def _sign_in(self) -> None:
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self._file)
        self.mark(self.me, FIRST_MARK)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self.me)

    def _on_all(self, action: Callable[[], object], complaint: str) -> None:
        """If the system refuses `action` to any worker, all raise."""
        code = 0
        try:
            action()
        except OSError as error:
            code = error.errno or 255
        codes = self._transport.gather(bytes([code]), np.ones(self._transport.size, int))
        if worst := max(codes):
            worker = self._transport.names[codes.index(worst)]
            raise InputError(
                f"to share the update, worker {worker} {complaint} ({os.strerror(worst)}): mend that, or do not share"
            )

    def memory(self, size: int) -> np.ndarray:
        """It is reserved now, since the system kills a process that touches a page for which it has no room."""
        start = math.ceil(self._length / mmap.PAGESIZE) * mmap.PAGESIZE

        def reserve() -> None:
            if self.me == self._peers[0]:
                os.posix_fallocate(self._file, start, size)

        self._on_all(reserve, f"needs {size / 1e6:,.0f} MB in {FOLDER}")
        return np.frombuffer(mmap.mmap(self._file, size, offset=start), np.uint8)

    def peers(self) -> list[int]:
        """This worker too, but not those that the transport has lost. So all agree on them."""
        if self._workers != self._transport.size:
            self._workers = self._transport.size
            self._peers = [peer for peer in self._peers if peer in self._transport.names]
        return self._peers

    def ended(self) -> list[int]:
        """The peers that are gone, which the transport may not know yet. A process loses its locks however it ends."""
        found = []
        for peer in self.peers():
            if peer != self.me:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
                    found.append(peer)
        return found

    def mark(self, worker: int, value: int) -> None:
        os.pwrite(self._file, bytes([value]), worker)

    def marks(self) -> bytes:
        return os.pread(self._file, self._length, 0)

    def polling(self, awaited: Callable[[], list[int]]) -> Iterator[None]:
        """Turns of a loop that waits for other workers. When the time is up it raises, naming those `awaited`."""
        timeout = self._transport.timeout
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            yield
            time.sleep(_POLL_SECONDS)
        raise TrainingError(
            f"worker {' or '.join(map(str, awaited()))} has stalled in the update: its host waited over {timeout:g} s "
            "for it. If a step can take that long, raise the timeout"
        )
