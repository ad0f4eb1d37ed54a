"""The fast path: the loss runs once for a whole chunk, under vmap, and its calls on parameters are intercepted."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch._C import _has_storage, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch.overrides import TorchFunctionMode

from es.core.batches import tensors_in
from es.core.errors import first_line, is_out_of_memory
from es.core.members import running
from es.core.population import Population
from es.evaluation.arithmetic import HALVES, LOSSES, in_float32, is_autocasting
from es.evaluation.vmap.audit import Audit
from es.evaluation.vmap.chunk import Chunk, Unbatchable, eagerly, without_vmap_warnings
from es.evaluation.vmap.chunking import Products
from es.evaluation.vmap.rules import RULES
from es.evaluation.vmap.rules.views import DESCRIPTIONS

Use = tuple[Any, int | None]  # a torch function, and the number of a parameter that it was given
_PLAIN = {bool, int, float, str, slice, type(None), torch.dtype}
_LISTS = (tuple, list)


def _opened(function: Any) -> Callable[..., Any]:
    """A Python function of torch's, made to run its body instead of handing itself to the mode as one call."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


OPENED = {F.multi_head_attention_forward: _opened(F.multi_head_attention_forward)}


def name_of(function: Any) -> str:
    """A torch function's name, or the attribute's if it is a getter."""
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name


@dataclass
class Survey:
    """What a trial of the fast path saw."""

    member_bytes: int = 0  # the largest tensor that one member adds
    slow: dict[int, str] = field(default_factory=dict)  # as Chunk.slow
    products: Products | None = None
    has_halves: bool = False  # whether any result had half precision


class _Intercept(TorchFunctionMode):
    """The audit is on between the loss's calls of torch, where only code that evades this mode launches kernels."""

    def __init__(self, chunk: Chunk, audit: Audit, survey: Survey | None, uses: set[Use]) -> None:
        super().__init__()
        self._chunk, self._audit, self._survey, self._uses = chunk, audit, survey, uses
        self._error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIPTIONS and len(args) == 1 and not kwargs:
            return func(args[0])
        if func in OPENED:
            with self:
                return OPENED[func](*args, **(kwargs or {}))
        audit = self._audit
        innermost = _pop_torch_dispatch_stack(None)
        if innermost is not audit:  # The loss has a mode of its own, which must stay on.
            _push_on_torch_dispatch_stack(innermost)
            audit.is_paused = True
        try:
            has_weights = self._note_weights(func, (*args, *kwargs.values()) if kwargs else args)
            return self._call(func, args, kwargs or {}, has_weights)
        except Exception as error:
            operands = tensors_in((args, kwargs))
            if isinstance(error, Unbatchable) or is_out_of_memory(error) or any(map(self._chunk.varies, operands)):
                self._error = self._error or error
            raise
        finally:
            if innermost is audit:
                _push_on_torch_dispatch_stack(audit)
            else:
                audit.is_paused = False

    def _note_weights(self, func: Any, items: Iterable[Any]) -> bool:
        """Whether any of a call's arguments stands for the members' weights. An older view of those is refused."""
        found = False
        searched = self._chunk.searched
        for item in items:
            if type(item) in _PLAIN:
                continue
            if id(item) in searched:
                self._uses.add((func, searched[id(item)].parameter))
                found = True
            elif isinstance(item, torch.Tensor):
                if _has_storage(item) and func not in DESCRIPTIONS:
                    self._audit.check_is_no_weight(item)
            elif isinstance(item, _LISTS):
                found |= self._note_weights(func, item)
            elif type(item) is dict:
                found |= self._note_weights(func, item.values())
        return found

    def raise_what_was_caught(self) -> None:
        """An error that the loss has handled may be vmap's, or one member's. Its answer cannot stand for all."""
        if (error := self._audit.objection or self._error) is not None:
            if isinstance(error, Unbatchable) or is_out_of_memory(error):
                raise error
            raise Unbatchable(f"the loss catches an error that may not be every member's ({first_line(error)})")

    def _call(self, func: Any, args: Any, kwargs: Any, has_weights: bool) -> Any:
        chunk = self._chunk
        if self._survey is not None:
            chunk.operation = name_of(func)
        if func in LOSSES and is_autocasting():
            args = in_float32(chunk.substitute(args))
        result = NotImplemented
        if chunk.is_innermost():
            if torch.is_grad_enabled():
                if func is not torch._C._set_grad_enabled:
                    raise Unbatchable("the loss turns autograd on")
            elif (rule := RULES.get(func)) is not None:
                result = rule(chunk, *args, **kwargs)
        if result is NotImplemented:
            if has_weights or chunk.has_outdated:
                args, kwargs = chunk.substitute(args), chunk.substitute(kwargs)
            result = func(*args, **kwargs)
        if self._survey is not None:
            self._survey.member_bytes = max(self._survey.member_bytes, chunk.bytes_per_member(result))
            self._survey.has_halves |= any(tensor.dtype in HALVES for tensor in tensors_in(result))
        return result


def batched_losses(
    population: Population,
    span: range,
    loss: Callable[[], Any],
    reduce: Callable[[Any], torch.Tensor],
    survey: Survey | None = None,
    uses: set[Use] | None = None,
) -> torch.Tensor:
    """`reduce(loss())` with the module's weights set to each member of `span`: [len(span)], on the device.

    What the loss does with the parameters is added to `uses`.
    """

    def for_all_members(_: torch.Tensor) -> torch.Tensor:
        chunk = Chunk(population, span)
        audit = Audit(population.space)
        intercept = _Intercept(chunk, audit, survey, set() if uses is None else uses)
        try:
            with intercept, audit:
                value = loss()
        except RuntimeError:
            if audit.objection is None:  # TorchScript wraps one in an error of its own.
                raise
        intercept.raise_what_was_caught()
        value = chunk.substitute(value)  # the loss may be a parameter itself
        if survey is not None:
            survey.member_bytes = max(survey.member_bytes, chunk.largest_materialised // len(span))
            survey.slow, survey.products = chunk.slow, Products(chunk.weights_read, chunk.multiplications)
        return reduce(value)

    with eagerly(), without_vmap_warnings(), running(span):
        # "same": members share their dropout masks, so a pair differs by its perturbation alone.
        return torch.vmap(for_all_members, randomness="same")(torch.empty(len(span), 0))
