"""How a `Trainer` evaluates."""

from __future__ import annotations

from dataclasses import dataclass

from es.core.errors import InputError, check_choice, check_integer, check_number

PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Trainer` explains each."""

    chunk_size: int | None = None
    precision: str = "float32"
    centre: bool = False
    audit: float = 0.0
    compile: bool = False
    min_chunks: int | None = None
    share_update: bool = False

    def __post_init__(self) -> None:
        for name in ("chunk_size", "min_chunks"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, 1))
        for name in ("compile", "share_update"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}")
        check_choice("precision", self.precision, PRECISIONS)
        if check_number("audit", self.audit, zero=True) > 1:
            raise InputError(f"audit is a share of the chunks, from 0 to 1, not {self.audit}")
