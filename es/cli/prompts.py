"""`es prompts`: write arithmetic prompts to fine-tune on."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path

from es.core.errors import InputError
from es.core.readers import integer
from es.lm.task.arithmetic import GENERATORS


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=GENERATORS)
    parser.add_argument("--out", metavar="FILE.jsonl", type=Path, required=True)
    parser.add_argument("--count", metavar="N", default=2000, help="the most to write")
    parser.add_argument("--seed", metavar="N", default=0)


def run(flags: argparse.Namespace) -> int:
    count = integer(1, 10**6)("--count", flags.count)
    seed = integer(0)("--seed", flags.seed)
    rows = itertools.islice(GENERATORS[flags.kind](seed), count)
    lines = [json.dumps(row) + "\n" for row in rows]
    _write_new(flags.out, lines)
    print(f"wrote {len(lines):,} prompts to {flags.out}")
    return 0


def _write_new(path: Path, lines: list[str]) -> None:
    created = False
    try:
        with path.open("x") as file:
            created = True
            file.writelines(lines)
    except OSError as error:
        if created:  # Half a file would pass for a whole one.
            path.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}") from None
