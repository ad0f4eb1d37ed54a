"""Setting up a worker: its share of its host's threads and devices, and the weights that all start from."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from es.core.batches import fingerprint, raw_bytes
from es.core.errors import InputError
from es.core.space.parameters import layout
from es.distributed.transport import Transport, differing_ranks

_CHECKS = struct.Struct("<II")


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


def align(group: Transport, tensors: Mapping[str, torch.Tensor], settings: Mapping[str, Any]) -> None:
    """Overwrite `tensors` with rank 0's, if they differ. Workers whose shapes or settings differ are refused."""
    if group.size == 1:
        return
    mine = _CHECKS.pack(fingerprint((list(layout(tensors).items()), settings)), fingerprint(tensors))
    designs, values = zip(*_CHECKS.iter_unpack(group.gather(mine)), strict=True)
    if ranks := differing_ranks(designs):
        raise InputError(
            f"the model's shapes or the strategy's settings, such as its seed, differ between workers {ranks}: "
            'give all workers the same, or pass comm="local" for independent runs'
        )
    if differing_ranks(values):
        for tensor in (tensor for tensor in tensors.values() if tensor.numel()):
            data = group.broadcast(raw_bytes(tensor).tobytes() if group.rank == 0 else None)
            received = torch.tensor(np.frombuffer(data, np.uint8)).view(tensor.dtype).view(tensor.shape)
            if fingerprint(received) != fingerprint(tensor):
                tensor.detach().copy_(received)
        group.notify("the workers started from different weights, so all now have those of worker 0")
