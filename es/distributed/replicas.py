"""Making every worker start from the same weights."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from es.core.batches import fingerprint, raw_bytes
from es.core.errors import InputError
from es.core.protocols import Transport
from es.core.space.parameters import layout
from es.distributed.audit import differing_ranks

_CHECKS = struct.Struct("<II")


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
