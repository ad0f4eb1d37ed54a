"""The sizes in a model's name, as in `mlp:width=512,depth=3`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from es.core.errors import InputError, check_choice, check_integer

MAX_PARAMETERS = 2**31
_MAX_SIZES = {"depth": 256, "width": 2**16, "heads": 2**10, "patch": 2**10, "context": 2**16, "experts": 256}


def build_sized(spec: str, builder: Callable[..., nn.Module], **sizes: int) -> nn.Module:
    """Call `builder` with the default `sizes`, as changed by those after the colon in `spec`."""
    name, _, options = spec.partition(":")
    for option in filter(None, options.split(",")):
        key, _, value = (part.strip() for part in option.partition("="))
        if not sizes or key.isdigit():
            example = ",".join(f"{key}={value}" for key, value in sizes.items())
            raise InputError(f"cannot read model {spec!r}: write {name}{':' if example else ''}{example}")
        check_choice(f"size of {name}", key, sizes)
        sizes[key] = check_integer(f"{key} of {name}", int(value) if value.isdecimal() else value, 1, _MAX_SIZES[key])
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in builder(**sizes).parameters())
    if count > MAX_PARAMETERS:
        raise InputError(f"model {spec} has {count:,} parameters, over the limit of {MAX_PARAMETERS:,}")
    return builder(**sizes)


def read_bias(spec: str, usually: bool = True) -> tuple[str, bool]:
    """The model's name and sizes without `bias=false` or `bias=true`, and which that was."""
    name, _, options = spec.partition(":")
    sizes = []
    has_bias = usually
    for option in options.split(","):
        key, _, value = (part.strip() for part in option.partition("="))
        if key == "bias":
            has_bias = check_choice(f"bias of {name}", value.lower(), ("true", "false")) == "true"
        else:
            sizes.append(option)
    return f"{name}:{','.join(sizes)}".removesuffix(":"), has_bias


def without_biases(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(getattr(layer, "bias", None), nn.Parameter):
            layer.register_parameter("bias", None)
    return model
