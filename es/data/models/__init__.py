"""The built-in models, named as in `mlp` or `mlp:width=512,depth=3`."""

from __future__ import annotations

import math

from torch import nn

from es.core.errors import InputError, check_choice
from es.data.models.feedforward import cnn, mlp
from es.data.models.transformer import ByteTransformer, PatchTransformer
from es.data.sizes import build_sized, read_bias, without_biases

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
