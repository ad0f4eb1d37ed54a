"""Plain values between workers, through MPI. Both functions are collectives."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from typing import Any

from es.core.protocols import Transport

_SIZE = struct.Struct("<I")


def gather_json(group: Transport, mine: Any) -> list[Any]:
    """Every worker's value, in rank order."""
    line = json.dumps(mine).encode() + b"\n"
    sizes = [size for (size,) in _SIZE.iter_unpack(group.gather(_SIZE.pack(len(line))))]
    return [json.loads(line) for line in group.gather(line, sizes).splitlines()]


def on_first(group: Transport, action: Callable[[], Any]) -> Any:
    """Call `action` on rank 0 alone. All workers get its result, or all raise its OSError."""

    def outcome() -> dict[str, Any]:
        try:
            return {"result": action()}
        except OSError as error:
            place = error.filename and str(error.filename)
            return {"error": [error.errno, error.strerror or str(error), place]}

    message = group.value_from_first(outcome)
    if "error" in message:
        raise OSError(*message["error"])
    return message["result"]
