"""How a host's workers share an update: through its memory on CPUs, and by NCCL between its GPUs."""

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
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from es.core.errors import InputError, TrainingError
from es.core.protocols import Team
from es.core.space.parameters import Space
from es.distributed.transport import Transport

_FOLDER = Path("/dev/shm")
_FIRST_MARK = 1
_POLL_SECONDS = 5e-5
_DEATH_SECONDS = 1.0  # A dying process may close its connections before it loses its locks.


def team_for(transport: Transport, space: Space, size: int) -> Team | None:
    """A collective. `size` is that of the memory that an update fills. None, with a notice, if there can be no team."""
    device = space.device
    name = device.type if space.is_on_one_device else "several"
    if name == "cuda":
        name = f"cuda {torch.cuda.get_device_properties(device).uuid}"
    names = np.frombuffer(transport.gather(name.encode()[:48].ljust(48)), "S48")
    if np.char.startswith(names, b"cpu").all():
        return MemoryTeam(transport, size)
    if np.char.startswith(names, b"cuda").all() and len(set(names)) == len(names):
        return DeviceTeam(transport, device)
    transport.notify("every worker repeats the update, as to share it all need CPUs, or each one GPU of its own")
    return None


class MemoryTeam(Team):
    """Calls fill the two halves of the memory in turn, so a worker that dies in one cannot spoil the last one's.

    A worker marks its part as done with the call's number, modulo 3: a peer is at most one call ahead or behind. The
    first of the living does the parts of the dead.
    """

    has_memory = True

    def __init__(self, transport: Transport, size: int) -> None:
        self._host = transport.retry(lambda: _HostFile(transport, 2 * size))
        self._halves = list(self._host.memory.reshape(2, -1))
        self._mark = _FIRST_MARK

    def fill(self, write: Callable[[np.ndarray, int, int], None]) -> np.ndarray:
        host, memory = self._host, self._halves[0]
        peers, before = host.peers(), self._mark
        after = before % 3 + 1

        def do_part_of(worker: int) -> None:
            write(memory, peers.index(worker), len(peers))
            host.mark(worker, after)

        def awaited() -> list[int]:
            marks = host.marks()
            return [peer for peer in peers if marks[peer] == before]

        do_part_of(host.me)
        for _ in host.polling(awaited):
            ended = host.ended()  # before the marks, as a worker may do its part and then end
            if not (unfinished := awaited()):
                break
            if host.me == next(peer for peer in peers if peer not in ended):
                for peer in set(unfinished) & set(ended):
                    do_part_of(peer)
        self._mark = after
        self._halves.reverse()
        return memory


class DeviceTeam(Team):
    """Each worker adds up some of the directions. If one is lost, the others add up all until the next generation."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport = transport
        self._device = device
        self._group: Any = None
        transport.retry(self._form)

    def _form(self) -> None:
        self._leave()
        self._host = host = _HostFile(self._transport, 0)
        self._workers, peers = self._transport.size, host.peers()
        if len(peers) > 1:
            store = torch.distributed.FileStore(f"{host.path}.store", len(peers))
            # Torch ends the process when its own time is up, so ours must be up first.
            self._group = _nccl(store, peers.index(host.me), len(peers), timedelta(seconds=2 * self._transport.timeout))
            self._reduce(torch.zeros(1, device=self._device))  # NCCL connects at its first call.

    def add_up(self, part: Callable[[int, int], Tensor]) -> Tensor:
        if self._workers != self._transport.size:
            self._transport.retry(self._form)
        if self._group is not None:
            total = part(self._group.rank(), self._group.size()).contiguous()
            if self._reduce(total):
                return total
        return part(0, 1)

    def _reduce(self, total: Tensor) -> bool:
        """Whether `total` now has the sum. NCCL itself would wait for a dead peer for ever."""
        host = self._host
        try:
            work = self._group.allreduce([total])
            for _ in host.polling(lambda: [peer for peer in host.peers() if peer != host.me]):
                if work.is_completed() or host.ended():
                    break
            if not host.ended():
                return bool(work.wait())
        except RuntimeError:
            time.sleep(_DEATH_SECONDS)
            if not host.ended():
                self._leave()
                raise
        self._leave()
        return False

    def _leave(self) -> None:
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                self._group.abort()
        self._group = None


def _nccl(store: Any, place: int, count: int, timeout: timedelta) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return torch.distributed.ProcessGroupNCCL(store, place, count, options)


class EmulatedTeam(Team):
    """For timing: it computes only the part of worker `place` among `count`. `size` is 0 on a GPU."""

    def __init__(self, count: int, size: int) -> None:
        self.place = 0
        self.count = count
        self.has_memory = size > 0
        self._halves = list(np.full((2, size), 0, np.uint8))  # written, so that its pages are there

    def add_up(self, part: Callable[[int, int], Tensor]) -> Tensor:
        return part(0, 1) if self.has_memory else part(self.place, self.count)

    def fill(self, write: Callable[[np.ndarray, int, int], None]) -> np.ndarray:
        self._halves.reverse()
        write(self._halves[0], self.place, self.count)
        return self._halves[0]


class _HostFile:
    """A file in shared memory. The workers that find the same one are on one host, and watch one another by it.

    Making one is a collective: call it within `retry`. Nothing else leaves the host.

    Workers go by their first ranks. The file begins with a byte for each, which those on this host mark and lock. Then
    come `size` bytes of `memory`. It loses its name once all have opened it, so a killed job leaves no memory behind.
    """

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport = transport
        self._workers = transport.size
        self._length = max(transport.names) + 1
        self.me = transport.names[transport.rank]
        token = transport.broadcast(os.urandom(16) if transport.rank == 0 else None)
        self.path = _FOLDER / f"seedwise-{hashlib.sha256(token + os.fsencode(socket.gethostname())).hexdigest()[:32]}"
        start = math.ceil(self._length / mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            codes = transport.gather(bytes([self._sign_in(start + size)]), 1)
        finally:
            with contextlib.suppress(OSError):
                self.path.unlink()
        if worst := max(codes):
            raise InputError(
                f"to share the update, worker {transport.names[codes.index(worst)]} needs {max(1, size / 1e6):,.0f} MB "
                f"in {_FOLDER} ({os.strerror(worst)}): mend that, or do not share"
            )
        # The map has a copy of the descriptor, and closing that gives up the lock, so it must last as long as this.
        self.memory = np.frombuffer(mmap.mmap(self._file, start + size), np.uint8)[start:]
        self._peers: list[int] = np.flatnonzero(list(self.marks())).tolist()

    def _sign_in(self, size: int) -> int:
        """Returns the system's code of error, or 0."""
        try:
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            weakref.finalize(self, os.close, self._file)
            os.posix_fallocate(self._file, 0, size)  # A process that touches a page with no room for it is killed.
            self.mark(self.me, _FIRST_MARK)
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self.me)
        except OSError as error:
            return error.errno or 255
        return 0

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
