"""Classification and regression on labelled examples."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from es.core.space.parameters import working_dtype
from es.data.curriculum import Curriculum
from es.data.examples import Examples, Recipe
from es.data.feeds import Shuffled
from es.data.frequency import Frequencies
from es.data.models import for_arrays
from es.data.sizes import read_bias
from es.data.task import Classification, LoadedTask, Task

Batch = tuple[torch.Tensor, torch.Tensor]
EVALUATION_ROWS = 500
_SAMPLED = {"arrays": 10_000, "images": 1000, "table": 2000}  # the most examples that are held at once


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


def make_model(recipe: Recipe, spec: str, x: np.ndarray, y: np.ndarray) -> nn.Sequential:
    """`x` and `y` are some training examples, by which it standardises. A table's inputs are so already."""
    layers = OrderedDict[str, nn.Module]()
    _, has_bias = read_bias(spec)  # A shift is a bias too.
    if recipe.table is None:
        mean, deviation = _moments(x)
        if spec.partition(":")[0] in ("linear", "mlp"):
            # These see each pixel as a feature. Left in, the mean image would be most of what a perturbation acts on.
            mean = x.mean(0, np.float64)
        deviation[recipe.counters or []] = np.inf
        layers["standardise"] = Affine(1 / deviation, -mean / deviation * has_bias)
    layers["network"] = for_arrays(spec, tuple(recipe.shape), len(recipe.classes or ()) or recipe.values)
    if recipe.classes is None:
        mean, deviation = _moments(y)
        layers["restore"] = Affine(deviation, mean * has_bias)
    return nn.Sequential(layers).eval()


def build(data: Examples, model_spec: str, seed: int, curriculum: Curriculum | None = None) -> LoadedTask:
    y, splits, recipe = data.y, data.splits, data.recipe
    train = splits["train"]
    shuffled = Shuffled(len(train), seed)
    sampled = _SAMPLED[recipe.reads]
    model = make_model(recipe, model_spec, data.inputs(train[:sampled]), y[train])
    frequencies = None
    if recipe.classes is not None:
        counts = dict(zip(recipe.classes, np.bincount(y[train]).tolist(), strict=False))
        frequencies = Frequencies(counts, [recipe.classes[number] for number in y[splits["test"]]])

    def rows(index: np.ndarray) -> Batch:
        return torch.from_numpy(data.inputs(index)).float(), torch.from_numpy(y.take(index, 0))

    def batch(step: int, size: int) -> Batch:
        x, labels = rows(train[shuffled.batch(step, size)])
        return x if curriculum is None else torch.from_numpy(curriculum(x.numpy(), step)), labels

    def evaluate(model: nn.Module, split: str) -> dict[str, float]:
        device, index = next(model.parameters()).device, splits[split]
        parts = np.array_split(index, math.ceil(len(index) / EVALUATION_ROWS))
        output = torch.cat([model(rows(part)[0].to(device)).cpu() for part in parts])
        target = torch.from_numpy(y[index])
        if recipe.classes is None:
            return {"loss": F.mse_loss(output, target).item(), "r2": _r2(output, target)}
        right = output.argmax(1) == target
        if frequencies is not None and split == "test":
            frequencies.note(right.tolist())
        return {"loss": F.cross_entropy(output, target).item(), "accuracy": int(right.sum()) / len(index)}

    def examples(split: str, count: int) -> Batch:
        return rows(splits[split][:: math.ceil(len(splits[split]) / min(count, sampled))])

    parts: dict[str, Any] = {"model": model, "batch": batch, "evaluate": evaluate}
    if recipe.classes is None:
        task = Task(loss=squared_error, **parts)
        about = f"regression on {recipe.values} values"
    else:
        deviation = (1 / model[0].scale).nan_to_num(posinf=0) if isinstance(model[0], Affine) else torch.ones(())
        task = Classification(loss=cross_entropy, examples=examples, deviation=deviation, **parts)
        about = f"{len(recipe.classes)} classes"
    sizes = ", ".join(f"{len(index):,} {split}" for split, index in splits.items())
    about = "; ".join([about, f"examples: {sizes}", *data.notes])
    return LoadedTask(task, about, data.checksum, recipe=dataclasses.asdict(recipe), frequencies=frequencies)


def _r2(output: torch.Tensor, target: torch.Tensor) -> float:
    """The share of the targets' variance that is explained, as a mean over those that vary. NaN if none does."""
    errors = (output.double() - target).square().mean(0)
    variances = target.double().var(0, correction=0)
    return 1 - (errors / variances)[variances > 0].mean().item()


def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation: of each column, or of each channel of images."""
    axes = (0, 2, 3) if rows.ndim == 4 else (0,)
    deviation = rows.std(axes, np.float64, keepdims=True)[0]
    return rows.mean(axes, np.float64, keepdims=True)[0], np.where(deviation > 0, deviation, 1.0)
