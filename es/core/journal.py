"""The journal: a header, and then a line for each generation with all that its update read.

A line is the CRC-32 of its JSON as 8 hexadecimal digits, a space, and that JSON. So damage stays within its lines.
"""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from es.core import migrate
from es.core.batches import raw_bytes
from es.core.files import whole_lines


def to_line(entry: Mapping[str, Any]) -> bytes:
    """Bytes become base64."""
    text = json.dumps(entry, separators=(",", ":"), default=lambda data: base64.b64encode(data).decode()).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def from_line(line: bytes) -> dict[str, Any] | None:
    """None if it is damaged."""
    text = line[9:].rstrip(b"\r\n")
    return json.loads(text) if line.endswith(b"\n") and line[:8] == b"%08x" % zlib.crc32(text) else None


def read(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's entry, or None if it is damaged. The first is the header, of step 0."""
    end, in_format_2 = 0, migrate.JournalLines()
    for line in whole_lines(path):
        end += len(line)
        entry = from_line(line)
        if entry is not None and entry["step"] == 0:
            migrate.check_format(path, entry["format"])
        yield entry and in_format_2(entry)
    if path.exists() and end < path.stat().st_size:  # The last line is torn.
        yield None


def following(path: Path, step: int) -> tuple[list[dict[str, Any]], bool]:
    """The unbroken run of entries after `step`, and whether anything after those had to be left out."""
    entries: list[dict[str, Any]] = []
    dropped = False
    for entry in read(path):
        if entry is not None and entry["step"] == step + len(entries) + 1:
            entries.append(entry)
        dropped = entry is None or entry["step"] > step + len(entries)
    return entries, dropped


def weights_hash(module: torch.nn.Module) -> str:
    """SHA-256 of the parameters' bytes, end to end in the module's order."""
    digest = hashlib.sha256()
    for parameter in module.parameters():
        digest.update(raw_bytes(parameter).data)
    return digest.hexdigest()
