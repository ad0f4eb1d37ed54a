"""`es train FILE.jsonl`: fine-tuning a pretrained language model on a file of prompts."""

from __future__ import annotations

import importlib
from typing import Any

from es.core.errors import InputError


def import_extra(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this needs the package {name}: install the extra seedwise[{extra}]") from None
