"""Messages between workers. Plain values go through MPI, and tensors through torch.distributed, which is metered."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import weakref
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode

from es.core.batches import tensors_in
from es.core.errors import InputError
from es.distributed.transport import Transport

_TCP_INFO = struct.Struct("<144xI52xQQ")  # Linux's tcp_info: bytes not yet sent, sent, and sent again


def shares_a_gpu(group: Transport, device: torch.device) -> bool:
    """Whether any two workers are on one GPU. A collective."""
    if device.type != "cuda":
        return False
    return len(set(group.gather_values(str(torch.cuda.get_device_properties(device).uuid)))) < group.size


def start(group: Transport, device: torch.device, shared_gpu: bool) -> None:
    """Start torch.distributed: with NCCL if every worker has a GPU to itself, and else with gloo. A collective.

    Rank 0 binds a free port, and tells the others through MPI.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (group.rank, group.size):
            raise InputError("torch.distributed is already running on other workers, and a process can have only one")
        return
    one_host = group.host_peers()[1] == group.size
    if one_host and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    address, descriptor = None, None
    if group.rank == 0:
        listener = socket.create_server(("127.0.0.1" if one_host else "", 0), backlog=group.size)
        host = "127.0.0.1" if one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
        address, descriptor = (host, listener.getsockname()[1]), listener.detach()
    host, port = group.value_from_first(lambda: address)
    timeout = timedelta(seconds=group.timeout)
    store = dist.TCPStore(host, port, group.size, group.rank == 0, timeout, master_listen_fd=descriptor)
    if shared_gpu:
        group.notify("workers share a GPU, which NCCL refuses, so they use gloo: for speed, run one worker a GPU")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and not shared_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=timeout)


def mesh_of_all(device: torch.device) -> DeviceMesh:
    """All workers in a row. Under gloo, `init_device_mesh` would start NCCL wherever it sees a GPU."""
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


class MeasuredTraffic:
    """The kernel's count of the payload of this process's TCP sockets: gloo's, and MPI's if that uses TCP."""

    def __init__(self) -> None:
        self.sockets: dict[int, socket.socket] = {}  # duplicates, by inode. Only Linux has any.
        for link in Path("/proc/self/fd").glob("*"):
            # It may be closed by now, be no TCP socket, or be another meter's duplicate.
            with contextlib.suppress(OSError), contextlib.ExitStack() as unwanted:
                if link.is_socket() and (inode := link.stat().st_ino) not in self.sockets:
                    twin = unwanted.enter_context(socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM))
                    if len(twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)) == _TCP_INFO.size:
                        self.sockets[inode] = twin
                        weakref.finalize(self, unwanted.pop_all().close)

    def total(self) -> int:
        infos = (one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) for one in self.sockets.values())
        return sum(waiting + sent - again for waiting, sent, again in map(_TCP_INFO.unpack, infos))


class ComputedTraffic(TorchDispatchMode):
    """What the collectives within it would send as rings. It is for NCCL, whose traffic no socket shows."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as the plain calls that it is made of.
        if func.namespace in ("c10d", "_c10d_functional"):
            given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            inputs = next((given[name] for name in given if name.startswith("input")), args[0])
            ranks = given.get("group_size", dist.get_world_size())
            if "process_group" in given:
                ranks = dist.ProcessGroup.unbox(given["process_group"]).size()
            share = (ranks - 1) / ranks
            factors = {"allreduce": 2 * share, "allgather": ranks - 1, "send": 1}
            factors |= dict.fromkeys(("reducescatter", "alltoall", "broadcast"), share)
            factor = next((factors[word] for word in factors if word in func.__name__.replace("_", "")), 0)
            self.bytes += factor * sum(tensor.nbytes for tensor in tensors_in(inputs))
        return func(*args, **(kwargs or {}))
