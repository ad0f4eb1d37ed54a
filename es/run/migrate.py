"""From a run folder of format 1 to format 2, as it is read. Nothing here writes, or needs torch.

`es.core.migrate` does the same for checkpoints and journals. The values here are history, and never change.
"""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from es.core import stored
from es.core.files import first_bytes, toml_bytes
from es.core.migrate import FORMAT
from es.core.settings import Table, as_stored
from es.run.kinds import PROMPTS, TABLE, find_kind

# What format 1 meant by a key that it lacked.
_OF_ES = {"min_chunks": 1, "compile": "off"}
_OF_THE_BASELINE = {"weight_decay": 0.0, "recompute": "off", "offload": "off"}
_OF_TASKS: Table = {
    "split_by": "position",
    "cache_mb": 1024,
    "npz_rules": 1,
    "episodes": 1,
    "survival_bonus": 0.0,
    "episode_seeds": "shared",
    "action_noise": 0.0,
    "confirm_episodes": 0,
    "scale_actions": "off",
    "objective": "reward",
    "reward": ["exact"],
    "max_new_tokens": 32,
    "temperature": 0.0,
    "dtype": "float32",
    "reuse": "off",
}

_ALWAYS_SAVED = {"format", "task", "seed", "validate_every", "checkpoint_seconds", "device"}
_HOW_FILES_BEGIN = {
    "metrics.jsonl": rb'\{"step": \d+, "train_seconds": .*"phase_seconds"',
    "journal.log": rb'[0-9a-f]{8} \{"step":',
    "provenance.json": rb'\{\s*"format": 1,\s*"settings"',
    "tensorboard/events.out.tfevents.*": rb"(?s).*phase_seconds/",
    "invitation": rb"seedwise://",
    "invitation.key": rb"-+BEGIN PRIVATE KEY",
}
_START_BYTES = 2**20
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def config(table: Table, folder: Path) -> Table:
    """The table of the `config.toml` in `folder`, complete."""
    if table.get("format") != 1 or (kind := find_kind(str(table.get("task")))) is None:
        return table
    implied = {name: value for name, value in _OF_TASKS.items() if name in kind.names}
    if "method" in table:
        implied |= _OF_ES | ({"estimator": "full"} if table["method"] == "activity" else {})
    else:
        implied |= _OF_THE_BASELINE
    if "samples" in table:
        implied["temperature"] = 1.0
    table = implied | table | {"format": FORMAT}
    if isinstance(table.get("reward"), str):
        table["reward"] = [table["reward"]]
    if kind is TABLE and table["split_by"] == "position":  # Its columns were judged by other rules than today's.
        recipes = (stored.remarks(folder / f"{name}.safetensors").get("recipe") for name in ("start", "model", "best"))
        if recipe := next(filter(None, recipes), None):
            table["recipe"] = json.dumps(recipe)
    return table


def files(table: Table, folder: Path) -> list[str]:
    """The manifest that the folder would have, from the contents of its files. Empty if no run wrote this config."""
    if table.get("format") != 1 or not table.keys() >= _ALWAYS_SAVED:
        return []
    known = [
        str(file.relative_to(folder))
        for pattern, start in _HOW_FILES_BEGIN.items()
        for file in folder.glob(pattern)
        if file.is_file() and re.match(start, first_bytes(file, _START_BYTES))
    ]
    if not known and not stored.checkpoints(folder / "checkpoints"):
        # A run that was killed as it started has only its config, which must be as it was written.
        return ["config.toml"] if (folder / "config.toml").read_bytes() == toml_bytes(table) else []
    is_fine_tune = find_kind(str(table["task"])) is PROMPTS
    names = ["config.toml", "provenance.json", "metrics.jsonl"]
    if "method" in table:
        names += ["journal.log", ".audit"] if is_fine_tune else ["journal.log", "start.safetensors", ".audit"]
    names += known
    names += _of_a_fine_tune(folder) if is_fine_tune else ["model.safetensors"]
    return [name for name in dict.fromkeys([*names, "best.safetensors", "summary.json"]) if (folder / name).exists()]


def _of_a_fine_tune(folder: Path) -> list[str]:
    """Its weights, and what it wrote after them. Only the provenance has a list of those."""
    if (folder / "provenance.json").is_file():
        companions = list(json.loads((folder / "provenance.json").read_bytes())["companions"])
    elif (folder / "model.safetensors").exists():
        companions = ["config.json", "generation_config.json", *_TOKENIZER_FILES]
    else:
        companions = ["adapter_config.json", *_TOKENIZER_FILES]
    weights = "adapter_model.safetensors" if "adapter_config.json" in companions else "model.safetensors"
    return [weights, *companions] if (folder / weights).exists() else []


def sweep_digest(planned: Table, given: Table, preset: Table) -> str:
    """What a sweep put in the name of a run's folder, in place of the key `given`.

    `planned` is the run's config without its incidental settings, and `preset` has its task's tuned defaults.
    """
    stated = given.keys() | (preset.keys() - {"temperature"}) | {"reuse"}
    if planned["task"].startswith("gym:HalfCheetah-") and planned["method"] == "ars":
        stated.add("episode_seeds")
    unstated = (_OF_TASKS | _OF_THE_BASELINE).keys() - stated
    table = {name: as_stored(value) for name, value in planned.items() if name not in unstated}
    if len(table.get("reward", ())) == 1:
        table["reward"] = table["reward"][0]
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:8]
