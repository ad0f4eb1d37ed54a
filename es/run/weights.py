"""A run's files of weights: the start, the last model, and the best one by validation."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from es.core import stored, tensor_files
from es.core.errors import InputError, check_same
from es.core.files import replacing
from es.core.space.parameters import layout
from es.data.task import Pretrained
from es.run.manifest import ADAPTER, BEST, MODEL


class Best(NamedTuple):
    """Which step the best model is from. Its file is the only record of that, so no crash can part the two."""

    step: int
    validation: dict[str, float]


def read_best(folder: Path) -> Best | None:
    """None if there is no such file, or no run wrote it."""
    try:
        return Best(**stored.remarks(folder / BEST)["best"])
    except (KeyError, TypeError):
        return None


def result_name(base: Pretrained | None) -> str:
    return MODEL if base is None or base.adapter is None else ADAPTER


def result_of(model: nn.Module, base: Pretrained | None) -> Mapping[str, Any]:
    """What is saved of a model: of one with an adapter, only that."""
    return model.state_dict() if base is None or base.adapter is None else base.adapter.weights(model)


def tensors_of(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def write_weights(path: Path, state: Mapping[str, Any], **remarks: Any) -> None:
    """Tied weights are stored under each of their names, so `load_state_dict` takes the file as it is.

    All the `remarks` go under one key of the file's metadata, because several would be written in no fixed order.
    """
    present = {name: value for name, value in remarks.items() if value is not None}
    with replacing(path) as partial:
        tensor_files.save(
            partial, tensors_of(state), {"seedwise": json.dumps(present)} if present else {"format": "pt"}
        )


def load_weights(folder: Path, model: nn.Module, base: Pretrained | None = None, best: bool = False) -> None:
    path = folder / (BEST if best else result_name(base))
    if best and read_best(folder) is None:
        raise InputError(f"{folder} has no best model: a run keeps one once it has a main validation metric")
    if not path.exists():
        raise InputError(
            f"{folder} has no {path.name}, as its run has not stopped in good order: add --resume to es train"
        )
    tensors = tensor_files.load(path)
    if base is not None and base.adapter is not None:
        base.adapter.load(model, tensors, str(path))
    else:
        check_same(f"{path} is of another model", layout(tensors), layout(tensors_of(model.state_dict())))
        model.load_state_dict(tensors, strict=False)
