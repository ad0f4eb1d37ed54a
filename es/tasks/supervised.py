"""Classification and regression on arrays."""

from __future__ import annotations

import math
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from es.batches import fingerprint
from es.errors import InputError
from es.noise.philox import Key, Stream
from es.space.parameters import working_dtype
from es.tasks import targets
from es.tasks.datasets import Arrays
from es.tasks.models import for_arrays
from es.tasks.task import Classification, Task

Batch = tuple[torch.Tensor, torch.Tensor]
_MIN_EXAMPLES = 10
_MAX_VALIDATION = 5000
_EVALUATION_ROWS = 500
_SPLIT = Key(0, Stream.DATA, parameter=1)  # the splits are the same for every seed


class Affine(nn.Module):
    """A fixed scale and shift. They are buffers, so a saved model takes raw inputs and gives raw outputs."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, scale: np.ndarray, shift: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale + self.shift


def cross_entropy(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(batch[0])
    logits = logits.to(working_dtype(logits.dtype))  # a loss in half precision would blur a pair's difference
    return F.cross_entropy(logits, batch[1], reduction="none")


def squared_error(model: nn.Module, batch: Batch) -> torch.Tensor:
    error: torch.Tensor = model(batch[0]) - batch[1]
    return error.square().mean(1)


def make_task(arrays: Arrays, model_spec: str, seed: int) -> tuple[Task, str, int]:
    """The task, a line about it, and a checksum of its data."""
    x, y, given = _joined(arrays)
    x = _inputs(x, arrays.name)
    y, classes = targets.read(y, given, arrays.name, arrays.check_labels)
    splits = _splits(len(x), given)
    train = splits["train"]

    sample = x[train[:10_000]]
    mean, deviation = _moments(sample)
    if model_spec.partition(":")[0] in ("linear", "mlp"):
        # These see each pixel as a feature. Left in, the mean image would be most of what a perturbation acts on.
        mean = sample.mean(0, np.float64)
    standardise = Affine(1 / deviation, -mean / deviation)
    layers = OrderedDict[str, nn.Module](standardise=standardise)
    layers["network"] = for_arrays(model_spec, x.shape[1:], classes or y.shape[1])
    if not classes:
        mean, deviation = _moments(y[train])
        layers["restore"] = Affine(deviation, mean)

    def rows(index: np.ndarray) -> Batch:
        return torch.from_numpy(x.take(index, 0)).float(), torch.from_numpy(y.take(index, 0))

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> np.ndarray:
        return train[Key(seed, Stream.DATA, epoch, parameter=2).permutation(len(train))]

    def batch(step: int, size: int) -> Batch:
        size = min(size, len(train))
        epoch, start = divmod(step * size, len(train))
        index = shuffled(epoch)[start : start + size]
        return rows(index if len(index) == size else np.concatenate([index, shuffled(epoch + 1)[: size - len(index)]]))

    def evaluate(model: nn.Module, split: str) -> dict[str, float]:
        device, index = next(model.parameters()).device, splits[split]
        parts = np.array_split(index, math.ceil(len(index) / _EVALUATION_ROWS))
        output = torch.cat([model(rows(part)[0].to(device)).cpu() for part in parts])
        target = torch.from_numpy(y[index])
        if not classes:
            return {"loss": F.mse_loss(output, target).item()}
        right = int((output.argmax(1) == target).sum())
        return {"loss": F.cross_entropy(output, target).item(), "accuracy": right / len(index)}

    def examples(split: str, count: int) -> Batch:
        return rows(splits[split][:: math.ceil(len(splits[split]) / count)])

    parts: dict[str, Any] = {"model": nn.Sequential(layers).eval(), "batch": batch, "evaluate": evaluate}
    task = (
        Classification(loss=cross_entropy, examples=examples, deviation=1 / standardise.scale, **parts)
        if classes
        else Task(loss=squared_error, **parts)
    )
    counts = ", ".join(f"{len(index):,} {split}" for split, index in splits.items())
    about = f"{classes} classes" if classes else f"regression on {y.shape[1]} values"
    about += f"; examples: {counts}"
    if arrays.unused:
        about += f"; arrays that are not used: {', '.join(arrays.unused)}"
    return task, about, fingerprint((x, y, given))


def _joined(arrays: Arrays) -> tuple[np.ndarray, np.ndarray, int]:
    """All examples, those for the test last, and the number before them."""
    name, x, y, x_test, y_test, *_ = arrays
    for label, inputs, outputs in (("", x, y), ("_test", x_test, y_test)):
        if inputs is not None and outputs is not None:
            least = 1 if label else _MIN_EXAMPLES
            if inputs.ndim == 0 or outputs.ndim == 0 or len(inputs) != len(outputs) or len(inputs) < least:
                raise InputError(
                    f"{name}: x{label} and y{label} must have the same number of rows, at least {least}, "
                    f"not the shapes {list(inputs.shape)} and {list(outputs.shape)}"
                )
            for array, what in ((inputs, "x"), (outputs, "y")):
                _check_finite(array, f"{name}: {what}{label}")
    if x_test is None or y_test is None:
        return x, y, len(x)
    for what, main, test in (("x", x, x_test), ("y", y, y_test)):
        if main.shape[1:] != test.shape[1:] or (main.dtype.kind in "US") != (test.dtype.kind in "US"):
            raise InputError(
                f"{name}: the rows of {what} are {main.dtype}{list(main.shape[1:])}, "
                f"but those of {what}_test are {test.dtype}{list(test.shape[1:])}"
            )
    return np.concatenate([x, x_test]), np.concatenate([y, y_test]), len(x)


def _check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind == "f" and array.size:
        good = (np.abs(array) <= np.finfo(np.float32).max).reshape(len(array), -1).all(1)
        if not good.all():
            raise InputError(
                f"{name} holds NaN, infinity or a number too large for float32, first in row {good.argmin()}"
            )


def _inputs(x: np.ndarray, name: str) -> np.ndarray:
    """[examples, features] or [examples, channels, height, width], as uint8 or float32."""
    if x.dtype.kind not in "buif" or x.ndim > 4 or x.size == 0:
        raise InputError(f"{name}: x must be real numbers in 1 to 4 dimensions, not {x.dtype}{list(x.shape)}")
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32)


def _splits(count: int, given: int) -> dict[str, np.ndarray]:
    """Row numbers. A fifth is held out for the test if none was given, and a tenth for validation."""
    order = _SPLIT.permutation(given)
    test, rest = (np.arange(given, count), order) if count > given else np.split(order, [given // 5])
    validation, train = np.split(rest, [min(given // 10, _MAX_VALIDATION)])
    return {"train": train, "validation": validation, "test": test}


def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation: of each column, or of each channel of images."""
    axes = (0, 2, 3) if rows.ndim == 4 else (0,)
    deviation = rows.std(axes, np.float64, keepdims=True)[0]
    return rows.mean(axes, np.float64, keepdims=True)[0], np.where(deviation > 0, deviation, 1.0)
