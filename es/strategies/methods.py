"""The short names that `minimize` and `--method` give the strategies, and which options each takes."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from es.core.errors import InputError, check_choice

# Those that search weights, and so any vector.
METHODS = {
    "openes": "OpenES",
    "cma": "CMAES",
    "sepcma": "SepCMAES",
    "lmma": "LMMAES",
    "snes": "SNES",
    "pgpe": "PGPE",
    "ars": "ARS",
    "cga": "CompactGA",
}
SEARCH_METHODS = METHODS | {"lq": "CMAES"}  # of `minimize`
MODULE_METHODS = METHODS | {"activity": "ActivityES"}
_MODULES = {"CompactGA": "es.strategies.compact_ga", "ActivityES": "es.activity.strategy"}  # if not the class's name


def strategy_class(method: str) -> Any:
    """This imports torch, which a command's flags must not wait for."""
    name = (SEARCH_METHODS | MODULE_METHODS)[method]
    return getattr(importlib.import_module(_MODULES.get(name, f"es.strategies.{name.lower()}")), name)


def work_of(method: str | None) -> str:
    """The setting that workers share out, and that weak scaling multiplies. The baseline has no `method`."""
    return "batch_size" if method in (None, "activity") else "population"


def options_of(kind: type) -> set[str]:
    """The keywords of a strategy, with those that it passes on to its base class."""
    parameters = inspect.signature(kind).parameters.values()
    own = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return own | options_of(kind.__mro__[1]) if passes_on else own


def check_options(kind: type, names: Iterable[str], spell: Callable[[str], str], method: str) -> None:
    """Refuse an option that `kind` does not take, and name the methods that do."""
    accepted = options_of(kind)
    for name in names:
        if name not in accepted:
            if others := [other for other in MODULE_METHODS if name in options_of(strategy_class(other))]:
                raise InputError(f"{spell(name)} does not apply to {method}: it is for {', '.join(others)}")
            check_choice("option", name, sorted(accepted))
