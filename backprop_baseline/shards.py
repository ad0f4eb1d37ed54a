"""Checkpoints through torch.distributed.checkpoint, as safetensors files. Its own format would hold a pickle."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from backprop_baseline.messages import on_first
from es.core import stored, tensor_files
from es.core.errors import InputError, check_same
from es.core.files import checksum
from es.core.protocols import Transport


def write(tensors: dict[str, Tensor], folder: Path, group: Transport) -> dict[str, int]:
    """Every worker writes its part into a new folder. Rank 0 gets the files' checksums, for the checkpoint.

    If any worker cannot write, all raise OSError.
    """

    for key, tensor in tensors.items():
        tensor_files.check_storable(key, tensor)

    def make_place() -> str:
        stored.remove_unlisted_shards(folder)
        numbers = [int(path.name[-6:]) for path in folder.glob("shards-" + "[0-9]" * 6)]
        return f"shards-{max(numbers, default=0) + 1:06d}"

    name = on_first(group, make_place)
    try:
        _save(tensors, folder / name, group)
    except dcp.CheckpointException as failure:  # no Exception, and it quotes every worker's traceback
        on_first(group, lambda: stored.remove_unlisted_shards(folder))
        cause, _ = next(iter(failure.failures.values()))
        raise cause from None
    paths = sorted((folder / name).glob("*.safetensors")) if group.rank == 0 else []
    return {f"{name}/{path.name}": checksum(path) for path in paths}


def _save(tensors: dict[str, Tensor], place: Path, group: Transport) -> None:
    with warnings.catch_warnings(action="ignore"):  # that one process is not a distributed job
        writer = dcp.HuggingFaceStorageWriter(str(place), save_distributed=True)
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        dcp.save(contiguous, storage_writer=writer, no_dist=group.size == 1)


def read(tensors: dict[str, Tensor], files: dict[str, int], folder: Path, group: Transport) -> None:
    """Fill `tensors`, however they were sharded when they were saved."""
    place = (folder / next(iter(files))).parent
    if not place.is_dir():
        raise InputError(f"worker {group.rank} cannot see {place}: the baseline needs a folder that all workers share")
    reader = dcp.HuggingFaceStorageReader(str(place))
    saved = {key: list(getattr(item, "size", ())) for key, item in reader.read_metadata().state_dict_metadata.items()}
    wanted = {key: list(tensor.shape) for key, tensor in tensors.items()}
    check_same("the saved state is of another model or optimizer", {key: saved.get(key) for key in wanted}, wanted)
    with warnings.catch_warnings(action="ignore"):
        dcp.load(dict(tensors), storage_reader=reader, no_dist=group.size == 1)
