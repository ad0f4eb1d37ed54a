"""The parts of a `transformers` model, found from its structure."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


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


_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_WINDOW_NAMES = ("sliding_window", "window_size", "keep_window_size", "sliding_window_size", "attention_chunk_size")


def _setting(model: Any, *names: str) -> Any:
    """The first of these that is set. A model that also reads images keeps them under `text_config`."""
    configs = [getattr(model.config, "text_config", None), model.config]
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), None)


def virtual_tokens(model: Any) -> int:
    """The length of the prompt that PEFT has learned, and puts in front of every row."""
    adapter = getattr(model, "active_peft_config", None)
    return getattr(adapter, "num_virtual_tokens", 0)


def context_length(model: Any) -> float:
    """The most tokens in a row."""
    length = _setting(model, *_CONTEXT_NAMES)
    if length is None or length < 0:
        return math.inf
    return length - virtual_tokens(model)


def steady_length(model: Any) -> float:
    """Beyond this, LongRoPE encodes all positions anew, so a cache goes stale and a long row changes the short ones."""
    rope = _setting(model, "rope_parameters") or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    return rope["original_max_position_embeddings"]


def unmasked_length(model: Any) -> float:
    """Up to this, every token attends to all that came before it. A window of 0 is none."""
    windows = [_setting(model, name) for name in _WINDOW_NAMES]
    widths = [window for window in windows if isinstance(window, int) and window > 0]
    return min([context_length(model), steady_length(model), *widths])


def vocabulary_size(model: Any) -> float:
    return _setting(model, "vocab_size") or math.inf


class OneDnnProducts(TorchFunctionMode):
    """torch gives float32 products to MKL, which takes twice as long as oneDNN on AMD's processors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits(*args[:2]):
            input, *weights = args
            return F.linear(input.contiguous().to_mkldnn(), *weights).to_dense()
        return func(*args, **(kwargs or {}))


def _suits(input: Tensor, weight: Tensor) -> bool:
    if not torch.backends.mkldnn.is_available() or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return False
    is_plain = type(input) is Tensor and type(weight) in (Tensor, nn.Parameter) and weight.is_contiguous()
    return is_plain and input.is_cpu and input.dtype == weight.dtype == torch.float32 and input.numel() > 0
