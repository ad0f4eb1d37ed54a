"""The sigma of `ActivityES`, and a rate for a pretrained language model under Adam or Muon. It takes one pass."""

from __future__ import annotations

import math
import statistics
from typing import Any

import torch

from es.activity.layers import Layer
from es.activity.record import record
from es.core.noise.philox import Key, Stream
from es.core.protocols import Objective, Occasion
from es.core.scopes import seeded
from es.core.space.parameters import Space, root_mean_square
from es.strategies.auto.response import Chosen, rounded

_PROBE = 0.03  # of the root mean square of a layer's output
_STEP = 0.02  # of that of the weights


def choose(space: Space, objective: Objective, batch: Any, seed: int, scale: float, sigma: float | None) -> Chosen:
    model = space.module
    with torch.no_grad(), seeded(Key(seed, Stream.HELD_OUT), space.device):
        prepared = objective.precompute(model, objective.prepare(batch), Occasion(seed, 0, is_probed=True))
        trace = record(space, lambda: objective(model, prepared))
    sizes = [root_mean_square([step.output]) for step in trace.steps if isinstance(step.call, Layer)]
    outputs = statistics.median([size for size in sizes if 0 < size < math.inf] or [1.0])
    reason = f"the weights' scale is {scale:.2g}, and that of the layers' outputs {outputs:.2g}"
    return Chosen(sigma or rounded(_PROBE * outputs), rounded(_STEP * scale), reason)
