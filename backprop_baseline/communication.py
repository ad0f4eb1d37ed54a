"""Starting torch.distributed on the workers that mpirun has started."""

from __future__ import annotations

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from es.core.errors import InputError
from es.core.protocols import Transport


def shares_a_gpu(group: Transport, device: torch.device) -> bool:
    """Whether any two workers are on one GPU. A collective."""
    if device.type != "cuda" or group.size == 1:
        return False
    card = str(torch.cuda.get_device_properties(device).uuid)
    cards = group.gather(card.ljust(64).encode()).split()
    return len(set(cards)) < group.size


def wire_device(device: torch.device) -> torch.device:
    """Where a tensor must be for every kind of message. Of gloo's, only some take tensors on a GPU."""
    return device if "nccl" in dist.get_backend() else torch.device("cpu")


def mesh_of_all(device: torch.device) -> DeviceMesh:
    """All workers in a row. Under gloo, `init_device_mesh` would start NCCL wherever it sees a GPU."""
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def start(group: Transport, device: torch.device, shared_gpu: bool) -> None:
    """NCCL if every worker has a GPU to itself, and else gloo. A collective.

    Rank 0 binds a free port, and tells the others through MPI.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (group.rank, group.size):
            raise InputError("torch.distributed is already running on other workers, and a process can have only one")
        return
    one_host, listener = group.host_peers()[1] == group.size, socket.socket()
    if one_host and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def listen() -> bytes:
        listener.bind(("127.0.0.1" if one_host else "", 0))
        listener.listen(group.size)
        host = "127.0.0.1" if one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
        return f"{host} {listener.getsockname()[1]}".encode()

    with listener:
        host, port = group.from_first(listen).decode().split()
        timeout, descriptor = timedelta(seconds=group.timeout), listener.detach() if group.rank == 0 else None
    store = dist.TCPStore(host, int(port), group.size, group.rank == 0, timeout, master_listen_fd=descriptor)
    if shared_gpu:
        group.notify("workers share a GPU, which NCCL refuses, so they use gloo: for speed, run one worker a GPU")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and not shared_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=timeout)
