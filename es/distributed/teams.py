"""How a host's workers share an update: through its memory on CPUs, and by NCCL between its GPUs."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import math
import mmap
import os
import shutil
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from es.core.errors import InputError, TrainingError
from es.core.hardware import peak_memory
from es.core.protocols import Team
from es.distributed.transport import Transport

if TYPE_CHECKING:
    from es.strategies.base import Strategy

_FOLDER = Path("/dev/shm")
_MARK = np.dtype(np.int64)
_POLL_SECONDS = 5e-5
_LATE_SECONDS = 1.0  # After this, a part that no worker is busy with falls to whoever waits for it.
_DEATH_SECONDS = 1.0  # A dying process may close its connections before it loses its locks.
_LEAST_WORK = 2**27  # parameters x members. Two workers then save about twice what it costs them to meet.
_OPTIMIZER_MEMBERS = 256  # Adam's step takes as long as to add up so many members.
_DENSE_RANK = 32  # Dense noise takes as long as noise of this rank, or longer.
_MOST_MEMORY = 0.25  # of what is spare. Activations need some, and a loader's workers use shared memory too.


def team_for(transport: Transport, strategy: Strategy[Any]) -> Team | None:
    """The team that the user has asked for. None, with a notice, if there can be none. A collective."""
    if (size := strategy.bytes_to_share()) is None:
        transport.notify("every worker repeats the update, as only those of OpenES with no Muon can be shared")
        return None
    device = strategy.space.device
    name = device.type if strategy.space.is_on_one_device else "several"
    if name == "cuda":
        name = f"cuda {torch.cuda.get_device_properties(device).uuid}"
    names = np.frombuffer(transport.gather(name.encode()[:48].ljust(48)), "S48")
    if np.char.startswith(names, b"cpu").all():
        return MemoryTeam(transport, size, lambda: strategy.generation)
    if np.char.startswith(names, b"cuda").all() and len(set(names)) == len(names):
        return DeviceTeam(transport, device)
    transport.notify("every worker repeats the update, as to share it all need CPUs, or each one GPU of its own")
    return None


def default_team(transport: Transport, strategy: Strategy[Any]) -> Team | None:
    """A team if it suits every worker, and else None with no word. A collective."""
    _, on_this_host = transport.host_peers()
    if all(transport.gather(bytes([shares_by_default(strategy, on_this_host)]))):
        with contextlib.suppress(InputError):  # Something else has taken the room. All workers raise alike.
            return team_for(transport, strategy)
    return None


def shares_by_default(strategy: Strategy[Any], workers: int) -> bool:
    """Whether a shared update would pay for so many `workers` on this host, and fit with room to spare."""
    size, space, settings = strategy.bytes_to_share(), strategy.space, strategy.settings()
    if size is None or workers < 2 or not all(tensor.is_cpu for tensor in space.tensors):
        return False
    rank = _DENSE_RANK if settings["noise"] == "dense" else settings["rank"]
    if space.size * (settings["population"] * rank + _OPTIMIZER_MEMBERS) < _LEAST_WORK:
        return False
    try:
        spare = min(shutil.disk_usage(_FOLDER).free, _memory_limit() - workers * peak_memory(space.device))
    except OSError:  # Only Linux has these files.
        return False
    return 2 * size <= _MOST_MEMORY * spare


def _memory_limit() -> int:
    """The host's bytes, or the fewer that a container or a Slurm job allows. Shared memory counts against them."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        group = Path("/sys/fs/cgroup", controller, name.lstrip("/"))
        files = (part / file for part in (group, *group.parents) for file in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)


class MemoryTeam(Team):
    """Generations fill the two halves of the memory in turn, so a worker that dies in one cannot spoil the last one's.

    A part is locked while it is written, and then marked with the number of the gather before it. So any worker can
    do the part of one that has died or does not come. None gets further ahead than that, as a gather needs them all.
    """

    has_memory = True

    def __init__(self, transport: Transport, size: int, generation: Callable[[], int]) -> None:
        self._transport = transport
        self._generation = generation
        self._host = transport.retry(lambda: _HostFile(transport, 2 * size))
        self._done = transport.gathers  # the mark of the latest call

    def fill(self, write: Callable[[np.ndarray, int, int], None]) -> np.ndarray:
        if self._transport.gathers == self._done:  # Steps that are redone from a journal gather nothing themselves.
            self._transport.gather(b".")
        self._done = done = self._transport.gathers
        host, peers = self._host, self._host.peers()
        memory: np.ndarray = host.memory.reshape(2, -1)[self._generation() % 2]

        def try_part_of(worker: int) -> None:
            with host.locking_part_of(worker) as is_locked:
                if is_locked and host.marks()[worker] != done:
                    write(memory, peers.index(worker), len(peers))
                    host.mark(worker, done)

        def awaited() -> list[int]:
            marks = host.marks()
            return [peer for peer in peers if marks[peer] != done]

        late = time.monotonic() + _LATE_SECONDS
        try_part_of(host.me)
        for _ in host.polling(awaited):
            if not (unfinished := awaited()):
                break
            for peer in unfinished if time.monotonic() > late else ():
                try_part_of(peer)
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

    Workers go by their first ranks. The file begins with a mark for each, which those on this host set. A mark's first
    byte is locked while its worker lives, and its second while its part is written. Then come `size` bytes of `memory`.
    The file loses its name before it gets that room, so a killed job leaves no memory behind.
    """

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport = transport
        self._workers = transport.size
        self._length = (max(transport.names) + 1) * _MARK.itemsize
        self.me = transport.names[transport.rank]
        token = transport.broadcast(os.urandom(16) if transport.rank == 0 else None)
        self.path = _FOLDER / f"seedwise-{hashlib.sha256(token + os.fsencode(socket.gethostname())).hexdigest()[:32]}"
        start = math.ceil(self._length / mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            self._on_all(self._sign_in, size)
        finally:
            with contextlib.suppress(OSError):
                self.path.unlink()
        self._on_all(lambda: self._map(start, size), size)
        self._peers: list[int] = np.flatnonzero(self.marks()).tolist()

    def _on_all(self, action: Callable[[], None], size: int) -> None:
        """If it fails on one worker, all raise."""
        code = 0
        try:
            action()
        except OSError as error:
            code = error.errno or 255
        codes = self._transport.gather(bytes([code]), 1)
        if worst := max(codes):
            raise InputError(
                f"to share the update, worker {self._transport.names[codes.index(worst)]} needs "
                f"{max(1, size / 1e6):,.0f} MB in {_FOLDER} ({os.strerror(worst)}): mend that, or do not share"
            )

    def _sign_in(self) -> None:
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self._file)
        self.mark(self.me, -1)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self.me * _MARK.itemsize)

    def _map(self, start: int, size: int) -> None:
        os.posix_fallocate(self._file, 0, start + size)  # A process that touches a page with no room for it is killed.
        # The map has a copy of the descriptor, and closing that gives up the locks, so it must last as long as this.
        self.memory = np.frombuffer(mmap.mmap(self._file, start + size), np.uint8)[start:]

    def peers(self) -> list[int]:
        """This worker too, but not those that the transport has lost. So all agree on them."""
        if self._workers != self._transport.size:
            self._workers = self._transport.size
            self._peers = [peer for peer in self._peers if peer in self._transport.names]
        return self._peers

    def ended(self) -> list[int]:
        """The peers that are gone, which the transport may not know yet. A process loses its locks however it ends."""
        others = (peer for peer in self.peers() if peer != self.me)
        return [peer for peer in others if self._try_to_lock(fcntl.LOCK_SH, peer * _MARK.itemsize)]

    @contextlib.contextmanager
    def locking_part_of(self, worker: int) -> Iterator[bool]:
        """Gives False if another worker has the lock."""
        place = worker * _MARK.itemsize + 1
        try:
            yield self._try_to_lock(fcntl.LOCK_EX, place)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)

    def _try_to_lock(self, kind: int, place: int) -> bool:
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, place)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def mark(self, worker: int, value: int) -> None:
        os.pwrite(self._file, _MARK.type(value).tobytes(), worker * _MARK.itemsize)

    def marks(self) -> np.ndarray:
        return np.frombuffer(os.pread(self._file, self._length, 0), _MARK)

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
