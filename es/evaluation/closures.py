"""What a Python function can read besides its arguments."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of its inner functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


def global_names(function: types.FunctionType) -> set[str]:
    return {step.argval for step in instructions(function.__code__) if step.opname == "LOAD_GLOBAL"}


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def held_by(function: Any) -> list[Any]:
    """The values that a callable holds directly: in its closure, globals, defaults, bound arguments or attributes."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *held_by(function.func)]
    if isinstance(function, types.MethodType):
        return held_by(function.__self__) + held_by(function.__func__)
    if not isinstance(function, types.FunctionType):
        return list(getattr(function, "__dict__", {}).values())
    return [
        *map(contents_of, function.__closure__ or ()),
        *map(function.__globals__.get, global_names(function)),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]
