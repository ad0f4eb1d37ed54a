"""A worker's part of its host: threads and a device."""

from __future__ import annotations

import os

import torch

from es.core.errors import InputError


def share_of_threads(local_workers: int) -> int:
    """OMP_NUM_THREADS if it is set, else the host's cores shared out."""
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if setting.isdigit() and int(setting) > 0:
        return int(setting)
    return max(1, min(own_cores(), _host_cores() // local_workers))


def own_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_cores() -> int:
    """Those that the host's ranks have between them. Under our own launcher they share one mask."""
    return own_cores() if "SEEDWISE_UNBOUND" in os.environ else os.cpu_count() or 1


def is_crowded(local_workers: int, threads: int, device: str) -> bool:
    """Whether this host's workers share a GPU, or have more threads than cores."""
    if pick_device(device, 0).type == "cuda" and local_workers > (1 if ":" in device else torch.cuda.device_count()):
        return True
    return threads > own_cores() or local_workers * threads > _host_cores()


def pick_device(name: str, local_rank: int) -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N". Without an index, a host's ranks take its GPUs in turn."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and count == 0):
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if name != "auto" and (kind != "cuda" or (colon and not index.isdigit())):
        raise InputError(f"unknown device {name!r}: choose from auto, cpu, cuda, cuda:N")
    if count == 0 or (index and int(index) >= count):
        raise InputError(f"device {name} is not available, as torch sees {count} GPUs: use --device auto")
    return torch.device("cuda", int(index) if index else local_rank % count)
