"""The bytes that a worker sends through torch.distributed: by the kernel's count, or else from the collectives."""

from __future__ import annotations

import contextlib
import socket
import struct
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from es.core.batches import tensors_in

_TCP_INFO = struct.Struct("<144xI52xQQ")  # Linux's tcp_info: bytes not yet sent, sent, and sent again


def tcp_sockets() -> dict[int, socket.socket]:
    """Duplicates of this process's TCP sockets, by inode. Empty where the kernel does not count their bytes."""
    found = {}
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if link.is_socket():
                twin = socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM)
                with contextlib.ExitStack() as unless_kept:
                    unless_kept.enter_context(twin)
                    if len(twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)) == _TCP_INFO.size:
                        found[link.stat().st_ino] = twin
                        unless_kept.pop_all()
    return found


class Meter:
    """Counts the payload of this process's TCP sockets. gloo's are among them, and MPI's if it uses TCP."""

    def __init__(self) -> None:
        self._sockets = list(tcp_sockets().values())

    def __bool__(self) -> bool:
        return bool(self._sockets)

    def __del__(self) -> None:
        for twin in self._sockets:
            twin.close()

    def total(self) -> int:
        infos = (twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) for twin in self._sockets)
        return sum(waiting + sent - again for waiting, sent, again in map(_TCP_INFO.unpack, infos))


class Computed(TorchDispatchMode):
    """What the collectives within it would send as rings. For NCCL, whose traffic no socket shows."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as the plain calls that it is made of.
        if func.namespace in ("c10d", "_c10d_functional"):
            given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            inputs = next((given[name] for name in given if name.startswith("input")), args[0])
            size, ranks = sum(tensor.nbytes for tensor in tensors_in(inputs)), _ranks(given)
            share, name = (ranks - 1) / ranks, func.__name__.replace("_", "")
            factors = {"allreduce": 2 * share, "allgather": ranks - 1, "send": 1}
            factors |= dict.fromkeys(("reducescatter", "alltoall", "broadcast"), share)
            self.bytes += size * next((factor for word, factor in factors.items() if word in name), 0)
        return func(*args, **(kwargs or {}))


def _ranks(arguments: dict[str, Any]) -> int:
    if "process_group" in arguments:
        return dist.ProcessGroup.unbox(arguments["process_group"]).size()
    return arguments.get("group_size", dist.get_world_size())
