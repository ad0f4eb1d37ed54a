"""The straight line between two models, and its barrier (Frankle et al. 2020; Entezari et al. 2022)."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.core import stages
from es.core.errors import InputError
from es.core.files import replacing
from es.core.settings.common import RunSettings
from es.distributed.resources import pick_device
from es.run import provenance
from es.run.folder import load_weights
from es.run.load import load_task


def measure(folders: Sequence[Path], settings: RunSettings, points: int, split: str, best: bool) -> dict[str, Any]:
    """A barrier is the most by which a metric is worse than the straight line between its two ends."""
    task = load_task(settings, pick_device(settings.device, 0))
    model = task.task.model
    if task.task.evaluate is None:
        raise InputError(f"{settings.task} has no evaluate function, so there is nothing to measure")
    ends = []
    for folder in folders:
        if provenance.read(folder).data not in (None, task.data_checksum):
            raise InputError(f"{folder} was trained on other data than {settings.data or settings.task} now holds")
        load_weights(folder, model, task.pretrained, best)
        ends.append({name: value.clone() for name, value in model.state_dict().items() if torch.is_tensor(value)})

    shares = np.linspace(0, 1, points).round(6)
    rows = []
    for share in stages.counted("measuring along the line", shares.tolist()):
        model.load_state_dict({name: _between(ends[0][name], ends[1][name], share) for name in ends[0]}, strict=False)
        rows.append(task.metrics(split))
    metrics = {name: [row[name] for row in rows] for name in rows[0]}
    barriers = {}
    for name, values in metrics.items():
        if (main := task.main_metric({name: 0.0})) is not None:
            chord = values[0] + shares * (values[-1] - values[0])
            barriers[name] = float(np.max(main[1] * (chord - values)))
    if not barriers:
        raise InputError(f"the task's {split} reports none of: {', '.join(task.main_metrics)}")
    return {"barrier": barriers, "share": shares.tolist(), "metrics": metrics}


def _between(first: torch.Tensor, second: torch.Tensor, share: float) -> torch.Tensor:
    """Counts and masks have nothing between them, and are those of the nearer end."""
    if not first.is_floating_point():
        return first if share < 0.5 else second
    return torch.where(first == second, first, torch.lerp(first, second, share))


def draw(found: dict[str, Any], names: Sequence[str], split: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    from es.cli.report.figures import STYLE, printable

    with matplotlib.rc_context(STYLE):
        figure = Figure((4.5 * len(found["barrier"]), 3.2), layout="constrained")
        axes = figure.subplots(1, len(found["barrier"]), squeeze=False)[0]
        for axis, (metric, barrier) in zip(axes, found["barrier"].items(), strict=True):
            values = found["metrics"][metric]
            axis.plot([0, 1], [values[0], values[-1]], color="gray", linestyle=":")
            axis.plot(found["share"], values, marker="o", markersize=3.5)
            axis.set(ylabel=f"{split} {metric}", title=f"barrier {barrier:.3g}")
            axis.set_xticks([0, 0.5, 1], [printable(names[0]), "halfway", printable(names[1])])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                figure.savefig(partial, format=path.suffix[1:].lower(), dpi=120)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
