"""The ways of doing no work twice, and the trial that a model must pass for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from es.core.errors import is_out_of_memory
from es.lm import limits, splicing, trial
from es.lm.causal import Causal
from es.lm.classifier import Classifier
from es.lm.passes import Item, Passes, most_scored
from es.lm.trunk import Trunk

_START, _ROWS = 9, 10  # enough shared tokens and rows for sharing to be thought worth while
_LONGEST = _START + 5  # of the items that are tried


def _frozen_state(model: Any) -> list[tuple[Any, ...]]:
    """It changes when a parameter is frozen or thawed, or a frozen one is replaced, moved or written to."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    return [(id(parameter), parameter._version, parameter.dtype, parameter.device) for parameter in frozen]


def has_dropout(model: Any) -> bool:
    """Whether two passes may differ. PEFT's wrappers are made in training mode, which alone changes nothing."""
    return any(
        part.training and (hasattr(type(part), "config_class") or isinstance(part, torch.nn.Dropout))
        for part in model.modules()
    )


class Savings:
    """Those of one model, for as long as its frozen weights stay as they are."""

    def __init__(self, model: Any, tokenizer: Any, plain: Passes) -> None:
        self._state = id(model), _frozen_state(model)
        self.passes, token_bytes = trial.apart(partial(_tried, plain), model, tokenizer)
        self.trunk = Trunk(self.passes, token_bytes)

    def fit(self, model: Any) -> bool:
        return self._state == (id(model), _frozen_state(model))


def can_share_start(model: Any, tokenizer: Any, plain: Causal) -> bool:
    def tried(model: Any, rows: list[list[int]]) -> bool:
        items = _items(rows, plain)
        shared = replace(plain, shares_start=True)
        return _agrees(model, items, lambda: shared.logits(model, items), plain.logits(model, items))

    return limits.context_length(model) >= _LONGEST and trial.apart(tried, model, tokenizer)


def _items(rows: list[list[int]], passes: Passes) -> list[Item]:
    """With a common start, and prompts and answers of unequal lengths."""
    tokens = [token for row in rows for token in row] * 2
    answers = 1 if isinstance(passes, Classifier) else 3
    return [
        Item((*tokens[:_START], *tokens[row : row + 1 + row % 3]), tuple(tokens[row : row + row % answers]))
        for row in range(_ROWS)
    ]


def _tried(plain: Passes, model: Any, rows: list[list[int]]) -> tuple[Passes, int]:
    """The passes with all savings that give the same logits, and the bytes of a token's features."""
    if limits.context_length(model) < _LONGEST:
        return plain, 0
    items = _items(rows, plain)
    expected = plain.logits(model, items)
    passes = plain
    if splicing.has_plain_head(model):
        columns = torch.arange(0, expected.shape[2], 2, device=model.device)[:64]
        narrow = partial(splicing.narrowed, model, columns, lambda: plain.logits(model, items))
        passes = replace(passes, narrows=_agrees(model, items, narrow, expected[..., columns]))
    for cut in _working(passes.with_cuts(model, items), model, items, expected):
        return cut, sum(feature[0].nbytes for feature in cut.below(model, items[:1])[0])
    return passes, 0


def _working(candidates: Iterable[Passes], model: Any, items: list[Item], expected: Tensor) -> Iterable[Passes]:
    def in_halves(passes: Passes) -> Tensor:
        return passes.above(model, items, passes.stacked(passes.below(model, items)))

    for passes in candidates:
        if passes.can_cut(model, items[0]) and _agrees(model, items, partial(in_halves, passes), expected):
            yield passes


def _agrees(model: Any, items: Sequence[Item], logits: Callable[[], Tensor], expected: Tensor) -> bool:
    count = most_scored(items)
    scored = torch.tensor([[place >= count - item.scored for place in range(count)] for item in items])
    try:
        found = logits()
        is_close = trial.mismatch(found[scored], expected[scored]) <= trial.tolerance(model)
        return is_close and bool(found.isfinite().all())
    except Exception as error:  # a model may reject a saving in any way
        if is_out_of_memory(error):
            raise
        return False
