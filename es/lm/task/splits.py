"""Parting rows into those to train on and those that are held out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.lm.settings import PromptSettings
from es.lm.task.columns import folded

Rows = list[dict[str, Any]]
_MIN_PROMPTS, _MAX_VALIDATION, _MAX_TEST = 10, 100, 500
_SPLIT = Key(0, Stream.DATA, parameter=1)


def splits_of(all_rows: Rows, test: Rows | None, settings: PromptSettings) -> dict[str, Rows]:
    """Rows with equal prompts stay together, and those with a prompt of `test` go, so none held out is trained on.

    The prompts are ordered by their hashes, so sorting a file changes nothing, and adding rows moves few of the others.
    """
    key = _hash if settings.splits_by_content else _as_written
    by_prompt: dict[str, Rows] = {}
    for row in all_rows:
        by_prompt.setdefault(key(row), []).append(row)
    for row in test or ():
        by_prompt.pop(key(row), None)
    keys = list(by_prompt)
    keys = sorted(keys) if settings.splits_by_content else [keys[index] for index in _SPLIT.permutation(len(keys))]
    tested, validated = _held_out_sizes(len(keys), settings.task, test is not None, settings.held_out)
    parts = keys[:tested], keys[tested : tested + validated], keys[tested + validated :]
    own_test, validation, train = ([row for one in part for row in by_prompt[one]] for part in parts)
    return {"train": train, "validation": validation, "test": test or own_test}


def _as_written(row: dict[str, Any]) -> str:
    return json.dumps(row["prompt"], sort_keys=True)


def _hash(row: dict[str, Any]) -> str:
    """Of the prompt's words, however they are spelt, and whether they are a text or messages."""
    prompt = row["prompt"]
    if isinstance(prompt, list):
        prompt = " ".join(message.get("content") or str(message.get("tool_calls")) for message in prompt)
    return hashlib.sha256(folded(prompt).encode()).hexdigest()


def _held_out_sizes(count: int, path: str, has_test: bool, held_out: int | None) -> Sequence[int]:
    """How many of `count` prompts go to the test, and how many to validation."""
    has = f"{path} has {count:,} different prompts" + (" that are not in --test" if has_test else "")
    if held_out is None:
        if count < _MIN_PROMPTS:
            raise InputError(f"{has}, and {_MIN_PROMPTS} are needed to hold some out")
        return [0 if has_test else min(count // 5, _MAX_TEST), min(count // 10, _MAX_VALIDATION)]
    sizes = [0 if has_test else held_out, held_out]
    if sum(sizes) >= count:
        raise InputError(f"{has}, and --held-out {held_out} takes {sum(sizes):,}, which leaves none to train on")
    return sizes
