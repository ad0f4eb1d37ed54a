"""Taking the provenance of a loaded task, and comparing it with the one that a run began from."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from es.batches import fingerprint
from es.files import checksum
from es.run import hardware
from es.settings.config import Config
from es.store.provenance import Provenance, edited_files
from es.tasks import names, user
from es.tasks.held import held_checksums
from es.tasks.task import LoadedTask, Pretrained


def survey(config: Config, task: LoadedTask, first_batch: Any) -> Provenance:
    """Of a task that has not been trained on yet. The settings are left for the caller, who may still add to them."""
    kind = names.kind_of(config["task"])
    found = Provenance(data=task.data_checksum)
    files = user.source_files(config.get(name, "").removeprefix(names.GYM) for name in ("task", "model", "reward"))
    if kind == "py":
        found.samples = sorted({fingerprint(first_batch), *held_checksums(task.task, files)})
        found.machine = ", ".join(map(str, hardware.describe(task.device).values()))
    if kind == "jsonl":
        files.append(Path(config["task"]))
    found.files = {str(path): checksum(path) for path in files}
    if "optimizer_weights" in config and Path(config["optimizer_weights"]).is_file():
        found.optimizer_weights = checksum(Path(config["optimizer_weights"]))
    return found


def companion_checksums(base: Pretrained) -> dict[str, int]:
    with tempfile.TemporaryDirectory(prefix="seedwise-") as folder:
        base.write_companions(Path(folder))
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): checksum(path) for path in files}


def data_have_changed(began: Provenance, now: Provenance) -> bool:
    return began.data not in (None, now.data) or (_samples_differ(began, now) and began.machine == now.machine)


def _samples_differ(began: Provenance, now: Provenance) -> bool:
    """Edited code may hold more than it did."""
    return not set(began.samples) <= set(now.samples)


def doubts(began: Provenance, now: Provenance) -> Iterator[str]:
    """In words, the changes that may be harmless."""
    for name in edited_files(began, now):
        yield f"{name} has changed since the run last used it"
    if _samples_differ(began, now) and began.machine != now.machine:
        yield "the task's data are not those that the run began with, if only by rounding on other hardware or threads"
    for name, crc in now.companions.items():
        if began.companions.get(name, crc) != crc:
            yield f"the base model's {name} has changed since the run last used it"
