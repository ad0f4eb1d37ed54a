"""How a `Trainer` evaluates, and which strategies, objectives and options cannot work together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from es.core.errors import InputError, check_choice, check_integer, check_number
from es.core.protocols import Engine, Objective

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


def check_together(strategy: Any, engine: type[Engine[Any]], objective: Objective, options: Options) -> None:
    """Every such refusal is made here, and from traits alone."""
    name = type(strategy).__name__
    if objective.is_reward and not strategy.maximize:
        raise InputError(f"{type(objective).__name__} gives rewards, so make the strategy with maximize=True")
    if options.centre and not engine.scores_every_example:
        raise InputError("centre needs all members scored on all examples, which probes and races are not")
    if engine.needs_example_losses and not objective.has_example_losses:
        raise InputError(f"{name} cannot tell which step of an episode or text paid: use ARS or OpenES")
