"""What models have been found to be good for. Each trial is made once."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from es.core.members import is_compiling
from es.lm import anatomy, limits
from es.lm.causal import Causal
from es.lm.classifier import Classifier
from es.lm.passes import Passes
from es.lm.reading import QUICKEST, Shortcuts
from es.lm.savings import can_share_start
from es.lm.seq2seq import Seq2Seq
from es.lm.trial import can_be_static, safe_shortcuts


def _kind(model: Any) -> str:
    """A model's copies are of the same kind. A trial of a sharded copy, on some workers only, would never end."""
    adapter = vars(model.active_peft_config) if hasattr(model, "active_peft_config") else {}
    in_order = {key: sorted(value) if isinstance(value, set) else value for key, value in adapter.items()}
    return repr((type(model), vars(model.config), in_order))


class Trust:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shortcuts: dict[str, Shortcuts] = {}  # by kind of model, as are the next two
        self._shares_start: dict[str, bool] = {}
        self._static: dict[str, bool] = {}

    def plain(self, model: Any) -> Passes:
        """Passes with no savings."""
        pad = self._tokenizer.pad_token_id or 0
        if pad >= limits.vocabulary_size(model):  # It is masked, so any token that the model has will do.
            pad = 0
        if anatomy.is_classifier(model):
            return Classifier(pad)
        if anatomy.is_encoder_decoder(model):
            return Seq2Seq(pad)
        kind = _kind(model)
        if kind not in self._shortcuts:
            shortcuts = safe_shortcuts(model, self._tokenizer)
            if shortcuts is None:
                return Causal(pad)
            self._shortcuts[kind] = shortcuts
        return Causal(pad, shortcuts=self._shortcuts[kind])

    def sharing(self, model: Any) -> Passes:
        """The same, but that prompts which begin alike share a cache, if the model allows it."""
        plain = self.plain(model)
        if not isinstance(plain, Causal) or plain.shortcuts != QUICKEST or _keeps_no_cache(model):
            return plain
        kind = _kind(model)
        if kind not in self._shares_start:
            self._shares_start[kind] = can_share_start(model, self._tokenizer, plain)
        return replace(plain, shares_start=self._shares_start[kind])

    def is_static(self, model: Any, length: int) -> bool:
        """Whether rows of this length go to the compiler."""
        if not is_compiling() or length > limits.unmasked_length(model) or _keeps_no_cache(model):
            return False
        plain = self.plain(model)
        if not isinstance(plain, Causal) or plain.shortcuts != QUICKEST:
            return False
        kind = _kind(model)
        if kind not in self._static:
            self._static[kind] = can_be_static(model, self._tokenizer)
        return self._static[kind]


def _keeps_no_cache(model: Any) -> bool:
    return any(part.training and getattr(part, "gradient_checkpointing", False) for part in model.modules())
