"""A trial on a few tokens, which finds the shortcuts that leave a model's logits as they are."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from es.core.errors import InputError, first_line, is_out_of_memory
from es.core.evaluating import evaluating
from es.core.noise.philox import Key, Stream
from es.lm import limits, static
from es.lm.anatomy import unwrapped
from es.lm.reading import PLAIN, QUICKEST, Reader, Shortcuts

T = TypeVar("T")
_QUICKEST_FIRST = (
    QUICKEST,
    Shortcuts(padding=True, cache=False),
    Shortcuts(padding=False, cache=True),
)
_TEXT = "She opened the door and saw that it had rained all night."
_LENGTHS = (4, 7)  # of the rows
_STEPS = 3  # the last positions of each row, which are compared
_SPARE = 2  # the places that a static pass has beyond the longest row
_FINE = 1e-4  # the error that is put down to rounding, as a share of the logits' spread
_COARSE = 0.1  # the same, where products are rounded to less than float32


def safe_shortcuts(model: Any, tokenizer: Any) -> Shortcuts | None:
    """The quickest that match a plain pass, or None if the logits are not finite. A model may be refused."""
    _refuse_rescaling(model)
    return apart(_trial, model, tokenizer)


def can_be_static(model: Any, tokenizer: Any) -> bool:
    """Whether the passes of `static` match a plain one, and never read a tensor in Python. It needs QUICKEST."""
    return apart(_static_trial, model, tokenizer)


def cache_bytes_per_token(model: Any, tokenizer: Any) -> int:
    """Of keys and values. It needs a model that is trusted with a cache."""
    return apart(_measure_cache, model, tokenizer)


def apart(trial: Callable[[Any, list[list[int]]], T], model: Any, tokenizer: Any) -> T:
    """`trial(model, rows)`, in a thread of its own.

    The caller may be a loss inside vmap, autocast and a trainer's interception. All of those belong to its thread, so
    in another one the model is an ordinary module, and what it raises there disturbs none of them.
    """

    def run() -> T:
        with evaluating(model, Key(0, Stream.HELD_OUT), model.device), warnings.catch_warnings(action="ignore"):
            return trial(model, _rows(model, tokenizer))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _rows(model: Any, tokenizer: Any) -> list[list[int]]:
    """Ordinary words, on which a trained model is steady. A toy's tokenizer may know none, so other tokens follow."""
    size = int(min(len(tokenizer), limits.vocabulary_size(model)))
    words = []
    with contextlib.suppress(Exception):  # which is all that a tokenizer with no token for the unknown raises
        words = tokenizer.encode(_TEXT, add_special_tokens=False)
    known = [token for token in dict.fromkeys([*words, *range(size)[-sum(_LENGTHS) :]]) if token < size]
    tokens = itertools.cycle(known)
    return [list(itertools.islice(tokens, length)) for length in _LENGTHS]


def _trial(model: Any, rows: list[list[int]]) -> Shortcuts | None:
    allowed = tolerance(model)
    pad = rows[0][1]  # the real one's embedding may be zero, which would hide that it is read
    other_endings = [row[: 1 - _STEPS] + row[: _STEPS - 1] for row in rows]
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
    if mismatch(altered[:, 0], plain[:, 0]) > allowed:
        raise _refusal(model, "its logits depend on the tokens that come later; use a causal language model")
    if _generate_error(model, rows[-1], pad, plain[-1, -1]) > allowed:
        raise _refusal(model, "its generate method and its forward pass give different logits; use another model")
    if limits.virtual_tokens(model):  # padding would part them from the row, by too little for a short trial to see
        return PLAIN
    for shortcuts in _QUICKEST_FIRST:
        if _shortcut_error(model, rows, pad, shortcuts, plain) <= allowed:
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
    return mismatch(output.logits[0][0], plain)


def _shortcut_error(model: Any, rows: list[list[int]], pad: int, shortcuts: Shortcuts, plain: Tensor) -> float:
    """Over both uses: scoring whole rows, and going on a token at a time."""
    try:
        whole = Reader(model, rows, pad, shortcuts).last_logits(_STEPS)
        reader = Reader(model, [row[: 1 - _STEPS] for row in rows], pad, shortcuts)
        steps = [reader.next_logits()]
        for place in range(1 - _STEPS, 0):
            reader.append(torch.tensor([[row[place]] for row in rows], device=model.device))
            steps.append(reader.next_logits())
        return mismatch(torch.cat([whole, torch.stack(steps, 1)]), torch.cat([plain, plain]))
    except Exception as error:  # a model may reject a cache or padding in any way
        if is_out_of_memory(error):
            raise
        return torch.inf


class _NoHostReads(TorchDispatchMode):
    """A trace cannot follow a choice that Python makes by a tensor's values, as dynamic RoPE and some routers do."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default:
            raise RuntimeError(f"{func} reads a tensor's values")
        return func(*args, **(kwargs or {}))


def _static_trial(model: Any, rows: list[list[int]]) -> bool:
    plain = Reader(model, rows, 0, PLAIN).last_logits(_STEPS)
    try:
        found = _static_logits(model, rows)
        return mismatch(found, torch.cat([plain, plain])) <= tolerance(model)
    except Exception as error:  # a model may reject this cache or mask in any way
        if is_out_of_memory(error):
            raise
        return False


def _static_logits(model: Any, rows: list[list[int]]) -> Tensor:
    """Of whole rows, and then of the same rows a token at a time: [2 * rows, _STEPS, vocabulary]."""
    longest = max(map(len, rows))
    tokens = static.left_padded_to(longest + _SPARE, rows, model.device)
    starts = torch.tensor([[longest - len(row)] for row in rows], device=model.device)
    reader = Reader(model, [row[: 1 - _STEPS] for row in rows], 0, QUICKEST)
    steps = [reader.next_logits()]
    cache = reader.take_cache()
    static.lengthen(cache, longest + _SPARE)
    with _NoHostReads():
        whole = static.last_logits(model, tokens, _STEPS)
        for place in range(1 - _STEPS, 0):
            slot = torch.tensor([longest + place], device=model.device)
            steps.append(static.next_logits(model, tokens[:, place, None], slot, starts, cache))
    return torch.cat([whole, torch.stack(steps, 1)])


def _measure_cache(model: Any, rows: list[list[int]]) -> int:
    reader = Reader(model, rows[:1], 0, Shortcuts(padding=False, cache=True))
    reader.next_logits()
    return sum(tensor.nbytes for tensor in reader.take_cache()) // len(rows[0])


def mismatch(found: Tensor, expected: Tensor) -> float:
    """At the worst position. A shift of all its logits changes no probability, and does not count."""
    difference = found.float() - expected.float()
    return (difference.std(-1).max() / expected.float().std(-1).mean()).item()


def tolerance(model: Any) -> float:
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
