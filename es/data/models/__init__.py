"""The built-in models, named as in `mlp` or `mlp:width=512,depth=3`."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

from es.core.errors import InputError, check_choice, check_integer
from es.data.models.feedforward import cnn, mlp
from es.data.models.transformer import ByteTransformer, PatchTransformer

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


_TRANSFORMERS = {"transformer": {"width": 64, "depth": 4, "heads": 4}}
_TRANSFORMERS["moe"] = _TRANSFORMERS["transformer"] | {"experts": 4}


def for_arrays(spec: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """A model from examples of `shape`, [features] or [channels, height, width], to `outputs` numbers."""
    sized, has_bias = read_bias(spec)
    model = _for_arrays(sized, shape, outputs)
    return model if has_bias else without_biases(model)


def _for_arrays(spec: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    name = check_choice("model", spec.partition(":")[0], ("linear", "mlp", "cnn", *_TRANSFORMERS))
    if name == "linear":
        return build_sized(spec, lambda: mlp(math.prod(shape), outputs, width=0, depth=0))
    if name == "mlp":
        return build_sized(spec, lambda **sizes: mlp(math.prod(shape), outputs, **sizes), width=256, depth=2)
    if len(shape) != 3:
        raise InputError(f"model {name} needs images, and each example has the shape {list(shape)}: use mlp or linear")
    if name == "cnn":
        return build_sized(spec, lambda **sizes: cnn(shape, outputs, **sizes), width=32, depth=2)
    patch = max(4, math.ceil(max(shape[1:]) / 4))
    return build_sized(
        spec, lambda **sizes: PatchTransformer(shape, outputs, **sizes), **_TRANSFORMERS[name], patch=patch
    )


def for_text(spec: str) -> tuple[nn.Module, int]:
    """A model from bytes to the logits of the next ones, and the number of bytes that it reads."""
    if (name := spec.partition(":")[0]) not in _TRANSFORMERS:
        raise InputError(f"model {spec} does not read text: use transformer or moe")
    sized, has_bias = read_bias(spec)
    model = build_sized(sized, ByteTransformer, **_TRANSFORMERS[name], context=64)
    assert isinstance(model, ByteTransformer)
    return model if has_bias else without_biases(model), model.positions.num_embeddings
