"""The fast path: the loss runs once for a whole chunk, under vmap, and its calls on parameters are intercepted."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _has_storage, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch.overrides import TorchFunctionMode

from es.core.batches import tensors_in
from es.core.errors import first_line, is_out_of_memory
from es.core.members import KernelMode, running
from es.core.population import Population
from es.core.space.parameters import Space
from es.evaluation.precision import HALVES, LOSSES, in_float32, is_autocasting
from es.evaluation.vmap.chunk import Chunk, Unbatchable, eagerly, without_vmap_warnings
from es.evaluation.vmap.rules import RULES
from es.evaluation.vmap.rules.views import DESCRIPTIONS

_FROM_NUMPY = torch.ops.aten.lift_fresh.default


def storage_of(tensor: torch.Tensor) -> int | None:
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


class Audit(KernelMode):
    """Sees every kernel, whoever launches it, and objects to one that touches weights which it was not `given`."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.names = {storage_of(tensor): name for name, tensor in zip(space.names, space.tensors, strict=True)}
        self.given: set[int | None] = set()  # the storages that the Python call under way may read
        self.is_paused = False
        self.objection: Unbatchable | None = None  # kept, since the loss may catch it

    def object(self, reason: str) -> NoReturn:
        self.objection = Unbatchable(reason)
        raise self.objection

    def check_is_no_weight(self, tensor: torch.Tensor) -> None:
        if (name := self.names.get(storage_of(tensor))) is not None:
            self.object(f"{name} is read by TorchScript, an extension or an older view of it")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _FROM_NUMPY and not torch._C._len_torch_dispatch_stack():
            return args[0]  # It reads nothing, no recorder waits for it, and an environment's loop is full of it.
        if self.is_paused:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            for place, argument in enumerate(func._schema.arguments):
                is_written = argument.alias_info is not None and argument.alias_info.is_write
                for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(argument.name)):
                    if is_written and storage_of(tensor) in self.names:
                        self.object(f"the loss writes to {self.names[storage_of(tensor)]}")
                    if storage_of(tensor) not in self.given:
                        self.check_is_no_weight(tensor)
            return func(*args, **kwargs)


class _PythonCalls(TorchFunctionMode):
    """Tells the audit which parameters the call under way was given, directly or as a view taken in this trial."""

    def __init__(self, space: Space, audit: Audit) -> None:
        super().__init__()
        self._audit = audit
        self._known = {id(tensor): tensor for tensor in space.tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {storage_of(tensor) for tensor in tensors_in((args, kwargs)) if id(tensor) in self._known}
        if given and getattr(func, "__name__", "") == "__set__":
            self._audit.object("the loss assigns to a parameter")
        self._audit.given = given
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self._audit.given = set()
        if given:
            self._known.update((id(view), view) for view in tensors_in(result) if storage_of(view) in given)
        return result


def audit(space: Space, loss: Callable[[], Any]) -> None:
    """Call `loss` on the mean weights. Raise if it uses them in such a way, before any write lands."""
    kernels = Audit(space)
    with eagerly(), without_flattening(recurrent_layers(space.module)), _PythonCalls(space, kernels), kernels:
        loss()
    if kernels.objection is not None:
        raise kernels.objection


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


class Products(NamedTuple):
    """The matrix products of one member's loss, in sum."""

    weights: int = 0  # elements
    multiplications: int = 0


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


def recurrent_layers(module: nn.Module | None) -> list[nn.RNNBase]:
    parts = [] if module is None else module.modules()
    return [part for part in parts if isinstance(part, nn.RNNBase) and "flatten_parameters" not in vars(part)]


@contextmanager
def without_flattening(layers: Sequence[nn.RNNBase]) -> Iterator[None]:
    for layer in layers:
        vars(layer)["flatten_parameters"] = _skip
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("flatten_parameters", None)


def _skip() -> None:
    pass


def padding_encoders(module: nn.Module | None) -> list[nn.TransformerEncoder]:
    parts = [] if module is None else module.modules()
    encoders = [part for part in parts if isinstance(part, nn.TransformerEncoder)]
    return [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]


@contextmanager
def zeroing_padding(encoders: Sequence[nn.TransformerEncoder]) -> Iterator[None]:
    with ExitStack() as hooks:
        for encoder in encoders:
            hooks.enter_context(encoder.layers[-1].register_forward_hook(partial(_zero, encoder), with_kwargs=True))
        yield


def _zero(encoder: nn.TransformerEncoder, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or output.ndim != 3 or encoder.layers[0].training:
        return output
    if torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return output
    padded = mask != 0
    if getattr(encoder, "mask_check", True):  # Padding before a real token, anywhere in the batch, ends the fast path.
        padded = padded & ~(padded[:, :-1] & ~padded[:, 1:]).any()
    return output.masked_fill(padded.unsqueeze(2), 0.0)
