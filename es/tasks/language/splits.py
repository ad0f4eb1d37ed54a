"""Parting rows into those to train on and those that are held out."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from es.errors import InputError
from es.noise.philox import Key, Stream

Rows = list[dict[str, Any]]
_MIN_PROMPTS, _MAX_VALIDATION, _MAX_TEST = 10, 100, 500
_SPLIT = Key(0, Stream.DATA, parameter=1)


def splits_of(all_rows: Rows, path: Path, test: Rows | None = None, held_out: int | None = None) -> dict[str, Rows]:
    """Rows with equal prompts stay together, and those with a prompt of `test` go, so none held out is trained on."""
    by_prompt: dict[str, Rows] = {}
    for row in all_rows:
        by_prompt.setdefault(_key(row), []).append(row)
    for row in test or ():
        by_prompt.pop(_key(row), None)
    groups = list(by_prompt.values())
    edges = np.cumsum(_held_out_sizes(len(groups), path, test is not None, held_out))
    own_test, validation, train = (
        [row for index in part for row in groups[index]] for part in np.split(_SPLIT.permutation(len(groups)), edges)
    )
    return {"train": train, "validation": validation, "test": test or own_test}


def _key(row: dict[str, Any]) -> str:
    return json.dumps(row["prompt"], sort_keys=True)


def _held_out_sizes(count: int, path: Path, has_test: bool, held_out: int | None) -> Sequence[int]:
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
