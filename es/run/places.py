"""The names in a run folder, and where a new one may go. This needs no torch, so a refusal is quick."""

from __future__ import annotations

from pathlib import Path

from es.core.errors import InputError
from es.core.files import partial_of

CONFIG, METRICS, MODEL, SUMMARY = "config.toml", "metrics.jsonl", "model.safetensors", "summary.json"
CHECKPOINTS, JOURNAL, START = "checkpoints", "journal.log", "start.safetensors"
BEST = "best.safetensors"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"  # PEFT's names
CURVES = "tensorboard"
PROVENANCE = "provenance.json"
INVITATION, KEY = "invitation", "invitation.key"
AUDIT = ".audit"  # a host's log. It has a copy of the best model from the time when it began.
TRIALS = "trials"  # in a sweep's folder
TUNING = "tuning.json"  # among the trials


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a place that is in use. With `overwrite` it may look like a run's: `ownership` tells if it is one."""
    if not path.exists() or (path.is_dir() and set(path.iterdir()) <= {partial_of(path / CONFIG)}):
        return
    if not (path / CONFIG).is_file():
        raise InputError(f"{path} exists and is not a run folder: choose another --out")
    if not overwrite:
        raise InputError(f"{path} already holds a run: add --resume or --overwrite, or choose another --out")
