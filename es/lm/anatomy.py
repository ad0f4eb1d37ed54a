"""The parts of a `transformers` model, found from its structure."""

from __future__ import annotations

from typing import Any

from torch import nn


def unwrapped(model: Any) -> Any:
    """The `transformers` model inside a wrapper, such as PEFT's or the compiler's."""
    return next((part for part in model.modules() if hasattr(type(part), "config_class")), model)


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def is_classifier(model: Any) -> bool:
    return any(kind.__name__.endswith("ForSequenceClassification") for kind in type(unwrapped(model)).__mro__)


def labels_of(config: Any) -> list[str]:
    """Those of a classifier's outputs, in order."""
    return [str(config.id2label[output]) for output in range(config.num_labels)]


def blocks(model: Any) -> list[nn.Module]:
    """The repeated layers, in order. Of an encoder-decoder, the decoder's. Empty if there is no list of them."""
    stack = unwrapped(model)
    if is_encoder_decoder(stack):
        stack = stack.get_decoder()
    text_config = stack.config.get_text_config()
    lists = [part for part in stack.modules() if isinstance(part, nn.ModuleList) and len(part)]
    depths = {
        getattr(text_config, name, None) for name in ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
    }
    return list(max((part for part in lists if len(part) in depths), key=_size, default=[]))


def attention_of(block: nn.Module) -> list[nn.Module]:
    """The children of a block that mix its positions."""
    return [part for name, part in block.named_children() if _is_attention(name, part)]


def mlp_of(block: nn.Module) -> list[nn.Module]:
    """The children of a block that are not attention and have matrices."""
    if len(children := list(block.children())) == 1 and isinstance(children[0], nn.ModuleList):  # as T5 has them
        return [children[0][-1]]
    attention = attention_of(block)
    return [part for part in children if part not in attention and _has_matrices(part)]


def _is_attention(name: str, part: nn.Module) -> bool:
    return any(word in name for word in ("attn", "attention", "mixer")) and _has_matrices(part)


def _has_matrices(part: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in part.parameters())


def _size(part: nn.Module) -> int:
    return sum(parameter.numel() for parameter in part.parameters())
