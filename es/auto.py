"""Sigma and the learning rate, from a short measurement on one batch. It leaves the weights as they are."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from es.activity.layers import Layer
from es.activity.record import record
from es.errors import TrainingError
from es.noise.generators import seeded
from es.noise.philox import Key, Stream
from es.protocols import Objective, Occasion
from es.space.parameters import Space

PAIRS = 8  # of members, in one measurement

# As shares of the weights' root mean square:
_FIRST_SIGMA = 0.02
_LARGEST_SIGMA = 0.32
_LARGEST_STEP = 0.03
_ACTIVITY_STEP = 0.02

_PROBE = 0.03  # of the root mean square of a layer's output
_MEASUREMENTS = 4
_FACTOR = 4.0  # the most that sigma changes by between two of them
_BEND = 0.5  # the bend that is aimed at, as a share of the slope
_CAUTION = 0.125  # of the step that is best for the measured batch: other batches share only part of its gradient
_SPREAD = {"zscore": 1.0, "signs": 1.0, "ranks": 12**-0.5}  # of the shaped losses


class Chosen(NamedTuple):
    sigma: float
    lr: float
    reason: str


class Response(NamedTuple):
    """What perturbations of one size do to the loss, as root mean squares over mirrored pairs."""

    sigma: float
    slope: float  # half a pair's difference, which grows as sigma
    bend: float  # its mean, less the loss of the unperturbed weights, which grows as sigma squared
    ties: float  # the share of pairs that tell nothing

    @classmethod
    def of(cls, sigma: float, losses: np.ndarray, unperturbed: float) -> Response:
        pairs = losses.astype(np.float64).reshape(-1, 2)
        if not np.isfinite(pairs).all():
            return cls(sigma, 1.0, math.inf, 0.0)
        halves = (pairs[:, 0] - pairs[:, 1]) / 2
        bends = pairs.mean(1) - unperturbed
        return cls(sigma, math.sqrt(np.mean(halves**2)), math.sqrt(np.mean(bends**2)), float(np.mean(halves == 0)))

    @property
    def is_tied(self) -> bool:
        return self.ties > 0.5


def root_mean_square(tensors: Iterable[Tensor]) -> float:
    norms = [(torch.linalg.vector_norm(tensor.detach()).item(), tensor.numel()) for tensor in tensors]
    return math.sqrt(sum(norm**2 for norm, _ in norms) / sum(count for _, count in norms))


def _weight_scale(model: nn.Module) -> float:
    """How far a weight may move, judged by the matrices: gains near 1 and biases near 0 say little about that.

    An adapter's factors begin near zero, so the scale is at least that of all matrices, the frozen ones included.
    """
    searched = [parameter for parameter in model.parameters() if parameter.requires_grad]
    own = [parameter for parameter in searched if parameter.ndim > 1] or searched
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter.is_floating_point()]
    return max(root_mean_square(own), root_mean_square(matrices or own)) or 1.0


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def for_weight_noise(
    model: nn.Module,
    losses_at: Callable[[float, int], np.ndarray],
    sigma: float | None,
    *,
    population: int,
    shaping: str,
    optimizer: str,
) -> Chosen:
    """For `OpenES`. `losses_at(sigma, members)` evaluates mirrored pairs. A `sigma` that is given stays.

    On a quadratic loss, the best step along the mean of n directions is n / trace(Hessian) times the estimated
    gradient. A pair's bend is sigma^2 trace(Hessian) / 2, so the measurement gives that step.
    """
    scale = _weight_scale(model)
    unperturbed = float(losses_at(scale * 1e-20, 2).mean())
    if not math.isfinite(unperturbed):
        raise TrainingError("the loss of the first batch is not finite, so auto has nothing to measure")

    def measure(sigma: float) -> Response:
        return Response.of(sigma, losses_at(sigma, 2 * PAIRS), unperturbed)

    found = _search(measure, scale) if sigma is None else measure(sigma)
    pairs = population / 2
    slope_by_bend = 1.0 if found.is_tied else found.slope / max(found.bend, found.slope * 1e-6)
    step = _CAUTION * math.sqrt(pairs) * found.sigma * slope_by_bend / 2  # the root mean square of a weight's move
    lr = min(step, _LARGEST_STEP * scale)
    if optimizer == "sgd":
        lr *= found.sigma * math.sqrt(pairs) / _SPREAD.get(shaping, found.slope or 1.0)
    reason = (
        f"the weights' scale is {scale:.2g}; at that sigma the loss has a slope of {found.slope:.2g} and a bend of "
        f"{found.bend:.2g}, and {found.ties:.0%} of pairs tie"
    )
    return Chosen(found.sigma, _rounded(lr), reason)


def _search(measure: Callable[[float], Response], scale: float) -> Response:
    """A sigma that is large enough to break ties, and otherwise no larger than keeps the slope above the bend."""
    largest = _rounded(_LARGEST_SIGMA * scale)
    found = measure(_rounded(_FIRST_SIGMA * scale))
    for _ in range(_MEASUREMENTS - 1):
        factor = _FACTOR if found.is_tied or not found.bend else _BEND * found.slope / found.bend
        sigma = min(_rounded(found.sigma * min(max(factor, 1 / _FACTOR), _FACTOR)), largest)
        if 0.5 <= sigma / found.sigma <= 2 and (not found.is_tied or sigma == found.sigma):
            break
        other = measure(sigma)
        if other.is_tied and not found.is_tied:
            break
        found = other
    return found


def for_probes(model: nn.Module, objective: Objective, batch: Any, seed: int, sigma: float | None) -> Chosen:
    """For `ActivityES` with Adam, which moves each weight by about the rate. It takes one pass."""
    space = Space(model)
    with torch.no_grad(), seeded(Key(seed, Stream.HELD_OUT), space.device):
        prepared = objective.precompute(model, objective.prepare(batch), Occasion(seed, 0, is_probed=True))
        trace = record(space, lambda: objective(model, prepared))
    sizes = [root_mean_square([step.output]) for step in trace.steps if isinstance(step.call, Layer)]
    outputs = statistics.median([size for size in sizes if 0 < size < math.inf] or [1.0])
    scale = _weight_scale(model)
    reason = f"the weights' scale is {scale:.2g}, and that of the layers' outputs {outputs:.2g}"
    return Chosen(sigma or _rounded(_PROBE * outputs), _rounded(_ACTIVITY_STEP * scale), reason)
