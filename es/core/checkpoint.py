"""Checkpoints: nested state in one safetensors file, with no pickle.

Tensors are stored under running numbers. The tensor "state" is UTF-8 JSON of everything else, in which a tensor is
{"tensor": number}, a tuple {"tuple": [...]} and a dict {"dict": [[key, value], ...]}. The file ends in a CRC-32
of all its other bytes, held by the tensor "~crc".
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from es.core import migrate, stored, tensor_files
from es.core.errors import InputError
from es.core.files import checksum, replacing

KEPT = 2


def _flattened(state: Any) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}

    def pack(value: Any, label: str = "the state") -> Any:
        if isinstance(value, torch.Tensor):
            tensor_files.check_storable(label, value)
            name = str(len(tensors))
            tensor = value.detach()
            if tensor.dtype == torch.bool:  # safetensors would put it after the checksum
                tensors[name] = tensor.view(torch.uint8)
                return {"bool": name}
            tensors[name] = tensor
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[key, pack(item, str(key))] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [pack(item, label) for item in value]}
        if isinstance(value, list):
            return [pack(item, label) for item in value]
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputError(f"a checkpoint holds tensors and plain values only, not a {type(value).__name__}")

    text = json.dumps({"format": migrate.FORMAT, "state": pack(state)})
    tensors["state"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    tensors["~crc"] = torch.zeros(4, dtype=torch.uint8)  # the narrowest type and the last name are stored last
    return tensors


def encode(state: Any) -> bytes:
    body = memoryview(safetensors.torch.save(tensor_files.storable(_flattened(state))))[:-4]
    return b"".join([body, zlib.crc32(body).to_bytes(4, "little")])


def is_intact(data: bytes) -> bool:
    return len(data) > 8 and zlib.crc32(memoryview(data)[:-4]).to_bytes(4, "little") == data[-4:]


def decode(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)
    contents = json.loads(tensors["state"].numpy().tobytes())
    migrate.check_format("the checkpoint", contents["format"])

    def unpack(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name]
            case {"bool": name}:
                return tensors[name].view(torch.bool)
            case {"dict": items}:
                return {key: unpack(item) for key, item in items}
            case {"tuple": items}:
                return tuple(map(unpack, items))
            case list():
                return list(map(unpack, value))
        return value

    return unpack(contents["state"])


def write(folder: Path, state: Any) -> None:
    """Add a checkpoint to `folder`, and keep the one before it."""
    tensors = _flattened(state)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob(stored.PARTIAL)):
        stored.remove_unfinished(folder)
    older = stored.checkpoints(folder)
    last = max((number for number, _ in stored.numbered(folder)), default=0)
    with replacing(folder / stored.name_of(last + 1)) as partial:
        tensor_files.save(partial, tensors)
        size = partial.stat().st_size - 4
        with partial.open("r+b") as file:
            file.seek(size)
            file.write(checksum(partial, size).to_bytes(4, "little"))
    for path in older[KEPT - 1 :]:
        path.unlink()


def _has_its_files(path: Path) -> bool:
    """Whether the files that a checkpoint lists under "files", with their checksums, are as it wrote them."""
    listed = stored.part(path, "files").items()
    return all((path.parent / name).is_file() and checksum(path.parent / name) == crc for name, crc in listed)


def read(folder: Path, notify: Callable[[str], None]) -> bytes:
    """The newest checkpoint in `folder` that is intact."""
    paths = [path for _, path in stored.numbered(folder)]
    for path in paths:
        if is_intact(data := path.read_bytes()) and _has_its_files(path):
            if path != paths[0]:
                notify(f"{paths[0]} is damaged, so {path.name} is used")
            return data
    raise InputError(f"every checkpoint in {folder} is damaged" if paths else f"there is no checkpoint in {folder}")
