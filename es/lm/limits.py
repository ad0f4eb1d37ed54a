"""What a model's configuration says that it can read."""

from __future__ import annotations

import math
from typing import Any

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
