"""`es prompts`: write arithmetic prompts to fine-tune on."""

from __future__ import annotations

import itertools
import json
from pathlib import Path

from es.errors import InputError
from es.tasks.language.arithmetic import GENERATORS


def write_prompts(kind: str, path: Path, count: int, seed: int) -> int:
    lines = [json.dumps(row) + "\n" for row in itertools.islice(GENERATORS[kind](seed), count)]
    created = False
    try:
        with path.open("x") as file:
            created = True
            file.writelines(lines)
    except OSError as error:
        if created:  # Half a file would pass for a whole one.
            path.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    print(f"wrote {len(lines):,} prompts to {path}")
    return 0
