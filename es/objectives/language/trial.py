"""A trial on a few tokens, which finds the shortcuts that leave a model's logits as they are."""

from __future__ import annotations

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from es.errors import InputError, first_line, is_out_of_memory
from es.noise.philox import Key, Stream
from es.objectives.evaluating import evaluating
from es.objectives.language import limits
from es.objectives.language.reading import PLAIN, Reader, Shortcuts, unwrapped

_QUICKEST_FIRST = (
    Shortcuts(padding=True, cache=True),
    Shortcuts(padding=True, cache=False),
    Shortcuts(padding=False, cache=True),
)
_TEXT = "She opened the door and saw that it had rained all night."
_LENGTHS = (4, 7)  # of the rows
_STEPS = 3  # the last positions of each row, which are compared
_FINE = 1e-4  # the error that is put down to rounding, as a share of the logits' spread
_COARSE = 0.1  # the same, where products are rounded to less than float32


def safe_shortcuts(model: Any, tokenizer: Any) -> Shortcuts | None:
    """The quickest that match a plain pass, or None if the logits are not finite. A model may be refused.

    The caller may be a loss inside vmap, autocast and a trainer's interception. All of those belong to its thread, so
    in another one the model is an ordinary module, and what it raises there disturbs none of them.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_trial, model, _rows(model, tokenizer)).result()


def _rows(model: Any, tokenizer: Any) -> list[list[int]]:
    """Ordinary words, on which a trained model is steady. A toy's tokenizer may know none, so other tokens follow."""
    size = int(min(len(tokenizer), limits.vocabulary_size(model)))
    words = tokenizer.encode(_TEXT, add_special_tokens=False)
    known = [token for token in dict.fromkeys([*words, *range(size)[-sum(_LENGTHS) :]]) if token < size]
    tokens = itertools.cycle(known)
    return [list(itertools.islice(tokens, length)) for length in _LENGTHS]


def _trial(model: Any, rows: list[list[int]]) -> Shortcuts | None:
    _refuse_rescaling(model)
    tolerance = _tolerance(model)
    pad = rows[0][1]  # the real one's embedding may be zero, which would hide that it is read
    other_endings = [row[: 1 - _STEPS] + row[: _STEPS - 1] for row in rows]
    with evaluating(model, Key(0, Stream.HELD_OUT), model.device), warnings.catch_warnings(action="ignore"):
        try:
            plain = Reader(model, rows, pad, PLAIN).last_logits(_STEPS)
            altered = Reader(model, other_endings, pad, PLAIN).last_logits(_STEPS)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__} ({first_line(error)})"
            raise _refusal(model, f"on tokens alone it raised {cause}; use a causal language model") from error
        if not plain.isfinite().all():
            return None
        if _error(altered[:, 0], plain[:, 0]) > tolerance:
            raise _refusal(model, "its logits depend on the tokens that come later; use a causal language model")
        if _generate_error(model, rows[-1], pad, plain[-1, -1]) > tolerance:
            raise _refusal(model, "its generate method and its forward pass give different logits; use another model")
        if limits.virtual_tokens(model):  # padding would part them from the row, by too little for a short trial to see
            return PLAIN
        for shortcuts in _QUICKEST_FIRST:
            if _shortcut_error(model, rows, pad, shortcuts, plain) <= tolerance:
                return shortcuts
    return PLAIN


def _generate_error(model: Any, row: list[int], pad: int, plain: Tensor) -> float:
    """Some models' `generate` adds tokens or moves positions, so that a text and its likelihood would disagree."""
    tokens = torch.tensor([row], device=model.device)
    try:
        output = model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_length=None,
            max_new_tokens=1,
            use_cache=False,
            pad_token_id=pad,
            output_logits=True,
            return_dict_in_generate=True,
        )
    except Exception as error:  # it has none, or rejects its own settings: then there is nothing to disagree with
        if is_out_of_memory(error):
            raise
        return 0.0
    return _error(output.logits[0][0], plain)


def _shortcut_error(model: Any, rows: list[list[int]], pad: int, shortcuts: Shortcuts, plain: Tensor) -> float:
    """Over both uses: scoring whole rows, and going on a token at a time."""
    try:
        whole = Reader(model, rows, pad, shortcuts).last_logits(_STEPS)
        reader = Reader(model, [row[: 1 - _STEPS] for row in rows], pad, shortcuts)
        steps = [reader.next_logits()]
        for place in range(1 - _STEPS, 0):
            reader.append(torch.tensor([[row[place]] for row in rows], device=model.device))
            steps.append(reader.next_logits())
        return _error(torch.cat([whole, torch.stack(steps, 1)]), torch.cat([plain, plain]))
    except Exception as error:  # a model may reject a cache or padding in any way
        if is_out_of_memory(error):
            raise
        return torch.inf


def _error(found: Tensor, expected: Tensor) -> float:
    """At the worst position. A shift of all its logits changes no probability, and does not count."""
    difference = found.float() - expected.float()
    return (difference.std(-1).max() / expected.float().std(-1).mean()).item()


def _tolerance(model: Any) -> float:
    halved = any(parameter.element_size() < 4 for parameter in model.parameters())
    tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _COARSE if halved or tf32 else _FINE


def _refuse_rescaling(model: Any) -> None:
    """RWKV divides the weights of its later layers in place, and would divide the saved ones again."""
    every = getattr(model.config, "rescale_every", 0)
    if every and model.config.num_hidden_layers > every:
        raise _refusal(model, "it rescales its weights as it runs; set rescale_every to 0 in its config")


def _refusal(model: Any, reason: str) -> InputError:
    return InputError(f"cannot run {type(unwrapped(model)).__name__}: {reason}")
