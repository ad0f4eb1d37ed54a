"""The built-in models, named and sized as in `mlp` or `mlp:width=512,depth=3`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from es.core.errors import InputError, check_choice, check_integer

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


def build_sized(spec: str, builder: Callable[..., nn.Module], has_bias: bool = True, /, **sizes: int) -> nn.Module:
    """Call `builder` with the default `sizes`. What follows the colon in `spec` changes those, and `has_bias`."""
    spec, bias = read_choice(spec, "bias", ["true", "false"] if has_bias else ["false", "true"])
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
    model = builder(**sizes)
    for layer in model.modules():
        if bias == "false" and isinstance(getattr(layer, "bias", None), nn.Parameter):
            layer.register_parameter("bias", None)
    return model


def read_choice(spec: str, word: str, choices: Sequence[str]) -> tuple[str, str]:
    """`spec` without an option such as `bias=false`, and that option's value. The first choice is the default."""
    name, _, options = spec.partition(":")
    others, chosen = [], choices[0]
    for option in options.split(","):
        key, _, value = (part.strip() for part in option.partition("="))
        if key == word:
            chosen = check_choice(f"{word} of {name}", value.lower(), choices)
        else:
            others.append(option)
    return f"{name}:{','.join(others)}".removesuffix(":"), chosen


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

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] == self._size:
            return super().forward(input)
        places = _nearest(self._size, input.shape[2:])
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


def _feedforward(width: int) -> list[nn.Module]:
    return [nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)]


class Experts(nn.Module):
    """A mixture that sends each token to one expert (Fedus et al. 2021), with no capacity limit or balancing loss."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Sequential(*_feedforward(width)) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        """Without autograd every expert sees every token: members route differently, and vmap needs fixed shapes."""
        gate, choice = self.router(x).softmax(-1).max(-1, keepdim=True)
        if not torch.is_grad_enabled():
            outputs = [torch.where(choice == index, expert(x), 0.0) for index, expert in enumerate(self.experts)]
            return gate * sum(outputs[1:], outputs[0])
        order = choice.flatten().argsort(stable=True)
        results = self.dispatch(x.flatten(0, -2)[order], choice.flatten().bincount(minlength=len(self.experts)))
        return gate * results[order.argsort()].view(x.shape)

    def dispatch(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The experts' outputs for rows that are sorted by expert."""
        return torch.cat([expert(part) for expert, part in zip(self.experts, rows.split(counts.tolist()), strict=True)])


class Block(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool, experts: int) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f"the transformer's width, {width}, must be a multiple of its {heads} heads")
        self.heads, self.head_width, self.causal = heads, width // heads, causal
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        inner = [Experts(width, experts)] if experts else _feedforward(width)
        self.feedforward = nn.Sequential(nn.LayerNorm(width), *inner)

    def forward(self, x: Tensor) -> Tensor:
        """[batch, tokens, width] in and out."""
        # By head first, so that a slice of the projection's outputs is some whole heads.
        packed = self.query_key_value(self.attention_norm(x)).unflatten(2, (-1, 3, self.head_width))
        query, key, value = packed.permute(3, 0, 2, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.feedforward(x))


class _Piece(nn.Module):
    """A function of some of a model's modules, as a module."""

    def __init__(self, function: Callable[[Tensor], Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self._function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


class _Transformer(nn.Module):
    """A small pre-norm transformer. A subclass says how its inputs are embedded."""

    embed: nn.Module

    def __init__(
        self, tokens: int, outputs: int, causal: bool, *, width: int, depth: int, heads: int, experts: int = 0
    ):
        super().__init__()
        self.positions = nn.Embedding(tokens, width)
        self.blocks = nn.Sequential(*(Block(width, heads, causal, experts) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def enter(self, x: Tensor) -> Tensor:
        return self.embed(x) + self.positions(torch.arange(x.shape[1], device=x.device))

    def leave(self, x: Tensor) -> Tensor:
        return self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(self.blocks(self.enter(x)))

    def layers_in_order(self) -> list[nn.Module]:
        """For a pipeline: a module a block, the first with the embedding and the last with the head."""
        layers: list[list[nn.Module]] = [[block] for block in self.blocks]
        layers[0].insert(0, _Piece(self.enter, self.embed, self.positions))
        layers[-1].append(_Piece(self.leave, self.head))
        return [nn.Sequential(*layer) for layer in layers]


class ByteTransformer(_Transformer):
    """Bytes [batch, tokens] to the logits of each next byte [batch, tokens, 256]."""

    def __init__(self, *, context: int, **sizes: int) -> None:
        super().__init__(context, 256, True, **sizes)
        self.embed = embed = nn.Embedding(256, sizes["width"])
        nn.init.uniform_(embed.weight, -0.5, 0.5)
        nn.init.uniform_(self.positions.weight, -0.2, 0.2)


def _nearest(grid: Sequence[int], among: Sequence[int]) -> list[int]:
    """For each cell of a `grid` of [rows, columns], the nearest cell of another over the same image, row by row."""
    rows, columns = (
        [(2 * place + 1) * other // (2 * own) for place in range(own)] for own, other in zip(grid, among, strict=True)
    )
    return [row * among[1] + column for row in rows for column in columns]


class PatchTransformer(_Transformer):
    """Images [batch, channels, height, width] to [batch, outputs]. Sides are padded to a multiple of `patch`."""

    def __init__(self, shape: tuple[int, ...], outputs: int, *, patch: int, **sizes: int) -> None:
        super().__init__(math.prod(math.ceil(side / patch) for side in shape[1:]), outputs, False, **sizes)
        self._patch = patch
        self._grid = [math.ceil(side / patch) for side in shape[1:]]
        self.embed = nn.Conv2d(shape[0], sizes["width"], patch, stride=patch)

    def enter(self, x: Tensor) -> Tensor:
        """The patches of a smaller image take the nearest positions."""
        patches = self.embed(F.pad(x, (0, -x.shape[3] % self._patch, 0, -x.shape[2] % self._patch)))
        if (grid := list(patches.shape[2:])) == self._grid:
            places = torch.arange(math.prod(grid), device=x.device)
        else:
            places = torch.tensor(_nearest(grid, self._grid), device=x.device)
        return patches.flatten(2).transpose(1, 2).contiguous() + self.positions(places)

    def leave(self, x: Tensor) -> Tensor:
        return self.head(x.mean(1))
