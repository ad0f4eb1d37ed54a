"""A module's parts, several times as quickly as torch lists them. A generation asks for them again and again."""

from __future__ import annotations

from torch import nn


def parts_of(module: nn.Module | None) -> list[nn.Module]:
    """The module and all modules within it, each once. The order is fixed, but is not that of `modules()`."""
    parts = [] if module is None else [module]
    seen = {id(module), id(None)}
    for part in parts:
        for child in part._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)  # type: ignore[arg-type]
    return parts
