"""Running only a part of an unchanged model: the blocks below a cut, those above it, or some outputs of its head."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from es.core.batches import tensors_in
from es.lm import models as anatomy


@dataclass(frozen=True)
class Cut:
    """A place in the pass before which no trained parameter is read.

    The *features* at a cut are tensors [rows, tokens, width]: the input of `block`, and if the cut is `pointwise` the
    output of its attention too. Nothing after a pointwise cut mixes positions, so each can be run alone.
    """

    blocks: tuple[str, ...]  # the names of all of them
    block: int = 0
    attention: str | None = None  # its name, if the cut comes after it
    block_outputs: int = 0  # the length of the tuple that a block returns, or 0 for a bare tensor
    attention_outputs: int = 0  # likewise

    @property
    def pointwise(self) -> bool:
        return self.attention is not None


class _FirstUse(TorchFunctionMode):
    """Notes how far the pass had come when it first computed with a trained parameter."""

    def __init__(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.is_found = False
        self._names = {part: name for name, part in model.named_modules()}
        self.cut = Cut(tuple(self._names[block] for block in blocks))
        self._trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(id(tensor) in self._trained for tensor in tensors_in((args, kwargs))):
            self.is_found |= any(True for _ in tensors_in(result))
        return result

    def after_block(self, block: nn.Module, _: Any, output: Any) -> None:
        self.is_found |= is_trained(block)  # This pass may have gone by its trained experts.
        if not self.is_found:
            self.cut = replace(self.cut, block=self.cut.block + 1, block_outputs=_count(output))

    def after_last_attention(self, attention: nn.Module, _: Any, output: Any) -> None:
        if not self.is_found and not is_trained(attention):
            self.cut = replace(self.cut, attention=self._names[attention], attention_outputs=_count(output))


def is_trained(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def cuts(model: Any, one_pass: Callable[[], object]) -> list[Cut]:
    """The latest first. There are none if the first block, or anything before it, is trained."""
    blocks = anatomy.blocks(model)
    if len(blocks) < 2 or is_trained(blocks[0]):
        return []
    watch = _FirstUse(model, blocks)
    with ExitStack() as hooks:
        for block in blocks[:-1]:
            hooks.enter_context(block.register_forward_hook(watch.after_block))
        if len(attention := anatomy.attention_of(blocks[-1])) == 1:
            hooks.enter_context(attention[0].register_forward_hook(watch.after_last_attention))
        with watch:
            one_pass()
    if not 0 < watch.cut.block < len(blocks):
        return []
    return list(dict.fromkeys([watch.cut, replace(watch.cut, attention=None)]))


class Splice:
    """One model, cut in two."""

    def __init__(self, model: Any, cut: Cut) -> None:
        self.cut = cut
        self._blocks = [model.get_submodule(name) for name in cut.blocks]
        self._sources = [self._blocks[cut.block - 1]]
        if cut.attention is not None:
            self._sources.append(model.get_submodule(cut.attention))

    @contextmanager
    def recording(self) -> Iterator[list[list[Tensor]]]:
        """Each of the features, as a list that gains a tensor with every pass."""
        recorded: list[list[Tensor]] = [[] for _ in self._sources]
        with ExitStack() as hooks:
            for source, passes in zip(self._sources, recorded, strict=True):
                hooks.enter_context(source.register_forward_hook(partial(_record, passes)))
            yield recorded

    @contextmanager
    def only_below(self) -> Iterator[list[list[Tensor]]]:
        """The same, in passes that leave out the blocks above the cut. Their logits mean nothing."""
        with self.recording() as recorded:

            def skipped(*_: Any, **__: Any) -> Any:
                return _as_output(recorded[0][-1], self.cut.block_outputs)

            with _replaced(dict.fromkeys(self._blocks[self.cut.block + self.cut.pointwise :], skipped)):
                yield recorded

    @contextmanager
    def only_above(self, features: Sequence[Tensor]) -> Iterator[None]:
        """Passes start from these features. They must be given as many tokens, whose values do not matter."""
        hidden = _as_output(features[0].clone(), self.cut.block_outputs)  # A block may write to its input.
        forwards = dict.fromkeys(self._blocks[: self.cut.block], lambda *_, **__: hidden)
        if self.cut.pointwise:
            forwards[self._sources[1]] = lambda *_, **__: _as_output(features[1].clone(), self.cut.attention_outputs)
        with _replaced(forwards):
            yield


def narrowed(model: Any, columns: Tensor, logits: Callable[[], Tensor]) -> Tensor:
    """`logits()[..., columns]`, without computing the head's other outputs. It needs `has_plain_head`."""
    head = model.get_output_embeddings()

    def some_outputs(input: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias[columns]
        return F.linear(input, F.embedding(columns, head.weight), bias)

    with _replaced({head: some_outputs}):
        return logits()


def has_plain_head(model: Any) -> bool:
    """A quantized or wrapped head has no rows to pick."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return False
    return type(head.weight) is nn.Parameter


@contextmanager
def _replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    before = {part: vars(part).get("forward") for part in forwards}
    try:
        for part, forward in forwards.items():
            vars(part)["forward"] = forward
        yield
    finally:
        for part, own in before.items():
            vars(part).pop("forward", None)
            if own is not None:
                vars(part)["forward"] = own


def _count(output: Any) -> int:
    return 0 if isinstance(output, Tensor) else len(output)


def _record(passes: list[Tensor], _: nn.Module, __: Any, output: Any) -> None:
    passes.append((output if isinstance(output, Tensor) else output[0]).clone())


def _as_output(hidden: Tensor, count: int) -> Any:
    return (hidden, *[None] * (count - 1)) if count else hidden
