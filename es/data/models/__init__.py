"""The built-in models, named and sized as in `mlp` or `mlp:width=512,depth=3`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from es.core.errors import InputError, check_choice, check_integer
from es.data.models.transformer import ByteTransformer, PatchTransformer, nearest

MAX_PARAMETERS = 2**31
_MAX_SIZES = {"depth": 256, "width": 2**16, "heads": 2**10, "patch": 2**10, "context": 2**16, "experts": 256}
_TRANSFORMERS = {"transformer": {"width": 64, "depth": 4, "heads": 4}}
_TRANSFORMERS["moe"] = _TRANSFORMERS["transformer"] | {"experts": 4}


def for_arrays(spec: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """A model from examples of `shape`, [features] or [channels, height, width], to `outputs` numbers."""
    name = check_choice("model", spec.partition(":")[0], ("linear", "mlp", "cnn", *_TRANSFORMERS))
    if name == "linear":
        return build_sized(spec, partial(mlp, math.prod(shape), outputs, width=0, depth=0))
    if name == "mlp":
        return build_sized(spec, partial(mlp, math.prod(shape), outputs), width=256, depth=2)
    if len(shape) != 3:
        raise InputError(f"model {name} needs images, and each example has the shape {list(shape)}: use mlp or linear")
    if name == "cnn":
        return build_sized(spec, partial(cnn, shape, outputs), width=32, depth=2)
    patch = max(4, math.ceil(max(shape[1:]) / 4))
    return build_sized(spec, partial(PatchTransformer, shape, outputs), **_TRANSFORMERS[name], patch=patch)


def for_text(spec: str) -> tuple[nn.Module, int]:
    """A model from bytes to the logits of the next ones, and the number of bytes that it reads."""
    if (name := spec.partition(":")[0]) not in _TRANSFORMERS:
        raise InputError(f"model {spec} does not read text: use transformer or moe")
    model = build_sized(spec, ByteTransformer, **_TRANSFORMERS[name], context=64)
    return model, len(model.get_parameter("positions.weight"))


def build_sized(spec: str, builder: Callable[..., nn.Module], **sizes: int) -> nn.Module:
    """Call `builder` with the default `sizes`, as changed by those after the colon in `spec`."""
    spec, has_bias = read_bias(spec)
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
    return builder(**sizes) if has_bias else without_biases(builder(**sizes))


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


def mlp(inputs: int, outputs: int, *, width: int, depth: int) -> nn.Sequential:
    """`depth` hidden layers. With none it is a linear model."""
    layers: list[nn.Module] = [nn.Flatten()]
    for _ in range(depth):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class _Spread(nn.Flatten):
    """The features of a smaller image are first repeated, to fill the grid of `size`."""

    def __init__(self, size: list[int]) -> None:
        super().__init__()
        self._size = tuple(size)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[2:] == self._size:
            return super().forward(input)
        places = nearest(self._size, input.shape[2:])
        return input.flatten(2).index_select(2, torch.tensor(places, device=input.device)).flatten(1)


def cnn(shape: tuple[int, ...], outputs: int, *, width: int, depth: int) -> nn.Sequential:
    """`depth` pooled 3 x 3 convolutions, of `width` channels and then twice as many each, and a linear layer."""
    channels, *size = shape
    layers: list[nn.Module] = []
    for level in range(depth):
        following = width << min(level, 8)
        # Pooling before the ReLU gives the same function with a quarter of the ReLUs.
        layers += [nn.Conv2d(channels, following, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels, size = following, [math.ceil(side / 2) for side in size]
    model = nn.Sequential(*layers, _Spread(size), nn.Linear(channels * math.prod(size), outputs))
    for parameter in model.parameters():
        if parameter.ndim == 4:  # On a CPU, pooling is over ten times as fast in this layout.
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model
