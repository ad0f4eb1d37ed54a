"""Classification and regression on labelled examples."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from es.core.noise.philox import Key, Stream
from es.core.space.parameters import working_dtype
from es.data.examples import Examples, Recipe
from es.data.feeds import Shuffled
from es.data.models import for_arrays, read_bias
from es.data.task import Classification, Frequencies, LoadedTask, Task

_SMALL_UNTIL = 0.5  # of the steps. So long, each side is halved.
_SHIFT = 1 / 32  # of a side, at the end
_UNIT = 2.0**-16  # The filter's entries are multiples of it, so that its sums of pixels are exact on any hardware.


class Curriculum:
    def __init__(self, steps: int, seed: int) -> None:
        self._steps = steps
        self._seed = seed

    def __call__(self, images: np.ndarray, step: int) -> np.ndarray:
        """[examples, channels, height, width] in and out."""
        spent = min(1.0, step / self._steps)
        images = _shifted(images, spent * _SHIFT, Key(self._seed, Stream.DATA, step, parameter=3))
        if spent >= _SMALL_UNTIL:
            return images
        rows, columns = (_low_pass(side, math.ceil(side / 2)) for side in images.shape[2:])
        return (rows @ images.astype(np.float64) @ columns.T).astype(np.float32)


@cache
def _low_pass(side: int, kept: int) -> np.ndarray:
    """[kept, side]: the Fourier transform, its lowest frequencies, and the inverse of that size."""
    spectrum = np.fft.rfft(np.eye(side), axis=0, norm="forward")
    return (np.fft.irfft(spectrum, kept, axis=0, norm="forward") / _UNIT).round() * _UNIT


def _shifted(images: np.ndarray, share: float, key: Key) -> np.ndarray:
    """Each by up to this `share` of a side, rounded to whole pixels. The edge is repeated."""
    count, _, height, width = images.shape
    draws = (key.words(0, 2 * count) >> np.uint64(11)).reshape(2, count, 1) * 2.0**-52 - 1  # from -1 to 1
    moves = [(own * share * side).round().astype(np.int64) for own, side in zip(draws, (height, width), strict=True)]
    if not any(move.any() for move in moves):
        return images
    rows, columns = (
        (np.arange(side) + move).clip(0, side - 1) for move, side in zip(moves, (height, width), strict=True)
    )
    return images[np.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None]].transpose(0, 3, 1, 2).copy()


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


EXAMPLES = 2000  # the most that are used
_BINS, _ROWS = 10, 500
_NOISE = (0.25, 0.5, 1.0)  # in standard deviations of the inputs


def reliability(model: nn.Module, x: Tensor, y: Tensor, deviation: Tensor) -> dict[str, Any]:
    """The summary's field of that name. The noise is drawn from torch's global generator."""
    device = next(model.parameters()).device

    def predict(inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.cat([model(part.to(device)).float().cpu() for part in inputs.split(_ROWS)])
        return logits.softmax(1).amax(1).nan_to_num(0.0).double(), (logits.argmax(1) == y).double()

    (confidence, right), noise = predict(x), torch.randn_like(x) * deviation
    places = (confidence * _BINS).long().clamp(max=_BINS - 1)
    bins = [
        {
            "examples": int(rows.sum()),
            "confidence": confidence[rows].mean().item(),
            "accuracy": right[rows].mean().item(),
        }
        for rows in (places == place for place in places.unique())
    ]
    noisy = [{"noise": size, "accuracy": predict(x + size * noise)[1].mean().item()} for size in _NOISE]
    return {
        "calibration_error": sum(one["examples"] * abs(one["confidence"] - one["accuracy"]) for one in bins) / len(x),
        "bins": bins,
        "noisy": [{"noise": 0.0, "accuracy": right.mean().item()}, *noisy],
    }
