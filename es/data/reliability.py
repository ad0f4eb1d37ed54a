"""How far a classifier can be trusted: its calibration, and its accuracy on noisy inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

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
