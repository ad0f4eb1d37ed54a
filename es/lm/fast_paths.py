"""A trial on a few tokens, which finds the shortcuts that leave a model's logits as they are."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from es.core.errors import InputError, first_line, is_out_of_memory
from es.core.evaluating import evaluating
from es.core.members import is_compiling
from es.core.noise.philox import Key, Stream
from es.lm import fast_paths as trial
from es.lm import models as anatomy
from es.lm import models as limits
from es.lm import prefix_cache as splicing
from es.lm import static_cache as static
from es.lm.models import unwrapped
from es.lm.runners import PLAIN, QUICKEST, Causal, Classifier, Item, Passes, Reader, Seq2Seq, Shortcuts, most_scored
from es.lm.trunk import Trunk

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
