"""Recording the kernels of one real call of the loss. It sits below vmap and autocast, so neither is in the record."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from es.core.batches import tensors_in
from es.core.members import KernelMode

T = TypeVar("T")


class Source(IntEnum):
    """The most changeable thing that some memory's contents follow from."""

    CONSTANT = 0
    STATE = 1  # the batch, the weights, or any other tensor from outside
    MEMBER = 2  # noise, or a random generator


@dataclass(eq=False)
class Memory:
    """A storage. All views of it share this, so that a write through one is known to reach the others."""

    source: Source
    is_written: bool = False  # after it was made


class Value:
    """A tensor at one point of the pass. Only one that came from outside keeps the tensor itself."""

    def __init__(self, like: Tensor, memory: Memory, is_input: bool = False) -> None:
        self.form = form_of(like)
        self.memory = memory
        self.tensor = like if is_input else None


def form_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]:
    """All that compiled code assumes of a tensor."""
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


@dataclass(eq=False)
class Kernel:
    function: Any  # an aten operation
    args: tuple[Any, ...]  # with values for tensors
    kwargs: dict[str, Any]
    result: Any  # a value, a sequence of them, or None
    writes: list[Memory]
    block: int  # how many borders between repeated blocks came before it
    is_kept: bool = False  # even if nothing reads its result: it draws random numbers, or may raise

    def inputs(self) -> Iterator[Value]:
        return found_in((*self.args, *self.kwargs.values()), Value)

    def outputs(self) -> Iterator[Value]:
        return found_in([self.result], Value)


def found_in(items: Iterable[Any], kind: type[T]) -> Iterator[T]:
    """Every `kind` among some arguments of a kernel."""
    for item in items:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, list | tuple):
            yield from found_in(item, kind)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a kernel writes to."""
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_places(func)]


@cache
def _written_places(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(place, item.name) for place, item in arguments if item.alias_info and item.alias_info.is_write]


def replaced(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """An argument of a kernel, with `function` of every `kind` in it."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, list | tuple):
        parts = [replaced(part, kind, function) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return item


def needed_for(kernels: list[Kernel], wanted: Iterable[Value], with_effects: bool) -> list[Kernel]:
    """The kernels without which `wanted` would not end as they do, in order."""
    values = set(wanted)
    memories = {value.memory for value in values}
    needed = []
    for kernel in reversed(kernels):
        is_read = any(value in values for value in kernel.outputs()) or not memories.isdisjoint(kernel.writes)
        if is_read or (with_effects and kernel.is_kept):
            needed.append(kernel)
            values.update(kernel.inputs())
            memories.update(value.memory for value in kernel.inputs())
    return needed[::-1]


aten = torch.ops.aten
_LEAST_REPEATS = 3  # Fewer blocks than this are compiled sooner as one graph.
HIDDEN_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__, Tensor.data_ptr}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_TO_A_NUMBER = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_OF_SHAPES_ONLY = {aten.is_same_size.default, aten._fused_sdp_choice.default}
_FROM_A_NUMBER = {aten.scalar_tensor.default, aten._to_copy.default}
# Operations whose second argument may be a number, and their forms for a tensor in its place.
_ARITHMETIC = {
    getattr(getattr(aten, name), form): getattr(aten, name).Tensor
    for name in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "rsub")
    for form in ("Tensor", "Scalar")
}


class Untraceable(BaseException):
    """The loss does something that a replay would miss. It is no Exception, so that no loss catches it."""


class Recorder(KernelMode):
    """`noise` are the tensors that differ between chunks. Writes to `state` are meant to last, and no others are."""

    is_for_a_compiler = True

    def __init__(self, noise: Iterable[Tensor], state: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self.readings: list[tuple[Value, Any]] = []  # numbers that went to Python, and may have steered it
        self.constants: list[Value] = []  # inputs that were made from Python's numbers
        self.objection: str | None = None
        self._block = 0
        self._values = WeakIdKeyDictionary()
        self._inputs: list[Value] = []
        self._made: dict[StorageWeakRef, Memory] = {}
        self._outside = {_storage(tensor): Memory(Source.MEMBER) for tensor in noise}
        self._lasting = {self._outside.setdefault(_storage(tensor), Memory(Source.MEMBER)) for tensor in state}

    def refuse(self, reason: str) -> NoReturn:
        self.objection = self.objection or reason
        raise Untraceable

    @contextmanager
    def recording(self, module: nn.Module) -> Iterator[None]:
        """An objection ends the call, and is left in `objection`."""
        with ExitStack() as stack:
            for block in _repeated_blocks(module):
                stack.enter_context(block.register_forward_pre_hook(self._cross_border))
                stack.enter_context(block.register_forward_hook(self._cross_border))
            try:
                with _HiddenReads(self), self:
                    yield
            except Untraceable:
                pass

    def _cross_border(self, *_: object) -> None:
        self._block += 1

    def value_of(self, tensor: Tensor) -> Value:
        if (value := self._values.get(tensor)) is not None:
            return value
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            self.refuse("it uses a sparse, nested or subclassed tensor")
        if _storage(tensor) in self._made:
            self.refuse("it takes a view of a tensor by way of an extension")
        if tensor.is_meta and not tensor.numel():  # `torch.tensor([])` makes no kernel there
            return self._constant(tensor)
        memory = self._outside.setdefault(_storage(tensor), Memory(Source.STATE))
        value = self._values[tensor] = Value(tensor, memory, is_input=True)
        self._inputs.append(value)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default:  # `torch.tensor` has made it from Python's numbers
            self._add(aten.clone.default, (self._constant(args[0].clone()),), {}, args[0])
            return args[0]
        if any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values())):
            self.refuse("it draws from a generator of its own")
        if _has_unknown_shape(func, args):
            self.refuse(f"the shape of {func.overloadpacket.__name__}'s result depends on a tensor's values")
        traced = replaced(args, Tensor, self.value_of)
        named = {name: replaced(item, Tensor, self.value_of) for name, item in kwargs.items()}
        result = func(*args, **kwargs)
        # As an input, a number can change with no new compilation.
        if func in _FROM_A_NUMBER and not isinstance(args[0], Tensor):
            func, traced, named = aten.clone.default, (self._constant(result.clone()),), {}
        elif torch.Tag.pointwise in func.tags and any(self._is_host_number(item, result) for item in args):
            traced = tuple(
                self._constant(item.to(result.device)) if self._is_host_number(item, result) else value
                for item, value in zip(args, traced, strict=True)
            )
        elif func in _ARITHMETIC and type(args[1]) in (int, float) and _takes_any_number(args[0]):
            number = args[0].new_full((), args[1], dtype=torch.promote_types(args[0].dtype, torch.float32))
            func, traced = _ARITHMETIC[func], (traced[0], self._constant(number))
            named |= {"alpha": args[2]} if len(args) > 2 else {}
        self._add(func, traced, named, result)
        return result

    def _is_host_number(self, item: Any, result: Any) -> bool:
        """Torch lets a kernel on a GPU take one from the host, but a CUDA graph wants all its inputs there."""
        if not (isinstance(item, Tensor) and isinstance(result, Tensor) and item.is_cpu and not result.is_cpu):
            return False
        return self.value_of(item).memory.source is Source.CONSTANT

    def _constant(self, tensor: Tensor) -> Value:
        self.constants.append(Value(tensor, Memory(Source.CONSTANT), is_input=True))
        return self.constants[-1]

    def _add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        is_random = torch.Tag.nondeterministic_seeded in func.tags and not _is_plain_attention(func, args, kwargs)
        kernel = Kernel(func, args, kwargs, None, _written(func, args, kwargs), self._block, is_random)
        source = max((value.memory.source for value in kernel.inputs()), default=Source.CONSTANT)
        source = Source.MEMBER if is_random else source
        for memory in kernel.writes:
            memory.source = max(memory.source, source)
            memory.is_written = True

        def made(tensor: Tensor) -> Value:
            if tensor.layout != torch.strided or tensor.is_nested:
                self.refuse("it uses a sparse, nested or subclassed tensor")
            storage = _storage(tensor)
            memory = self._outside.get(storage) or self._made.setdefault(storage, Memory(source))
            value = self._values[tensor] = Value(tensor, memory)
            return value

        if func in _OF_SHAPES_ONLY:
            return
        if isinstance(result, bool | int | float | complex):
            if source is Source.MEMBER:
                self.refuse("it reads a number in Python that depends on the members, or on chance")
            kernel.result = Value(torch.empty(0), Memory(source))
            if source is Source.STATE:
                self.readings.append((kernel.result, result))
        else:
            kernel.result = replaced(result, Tensor, made)
            kernel.is_kept |= result is None and not kernel.writes
        self.kernels.append(kernel)

    def protect_inputs(self) -> None:
        """Have the pass work on a copy of each input that it writes to, as no member may see another's writes."""
        written = [value for value in self._inputs if value.memory.is_written and value.memory not in self._lasting]
        if len({value.memory for value in written}) < len(written):
            self.objection = self.objection or "it writes to memory that two tensors share"
        for value in written:
            original = copy.copy(value)
            original.memory = Memory(Source.STATE)
            value.tensor = None
            place = next(place for place, kernel in enumerate(self.kernels) if value in kernel.inputs())
            block = self.kernels[place].block
            self.kernels.insert(place, Kernel(aten.clone.default, (original,), {}, value, [], block))


class _HiddenReads(TorchFunctionMode):
    """Some ways for a tensor's values to reach Python launch no kernel."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HIDDEN_READS:
            self._recorder.refuse(f"it reads a tensor in Python, with {func.__name__}")
        if _reads_a_list(func, args, kwargs or {}):
            self._recorder.refuse("it makes a tensor from a list of tensors: use torch.stack")
        return func(*args, **(kwargs or {}))


def _reads_a_list(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Torch reads the numbers of listed tensors with dispatch modes off."""
    if func in _TO_A_NUMBER:  # as `torch.Tensor([...])` calls them, which is itself no torch function
        return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    if func in _FROM_LISTS:
        given = [*args, *kwargs.values()]
    elif func in _INDEXING:
        given = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    else:
        return False
    return any(tensor.numel() == 1 for tensor in tensors_in([item for item in given if isinstance(item, list | tuple)]))


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _takes_any_number(operand: Any) -> bool:
    """Whether a tensor with no dimensions, in the number's place, leaves the result's type as it is."""
    return isinstance(operand, Tensor) and operand.is_floating_point() and (operand.ndim > 0 or operand.itemsize > 2)


def _has_unknown_shape(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


def _is_plain_attention(func: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random even with no dropout."""
    return "attention" in func.__name__ and not _by_name(func, args, kwargs).get("dropout_p")


def _written(func: Any, args: Any, kwargs: Any) -> list[Memory]:
    return [value.memory for value in found_in(written_by(func, args, kwargs), Value)]


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that have parts of their own, and stand in a list with others of their type."""
    children = list(module.children())
    kinds = [type(child) for child in children]
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    blocks = []
    for child in children:
        if is_list and child._modules and kinds.count(type(child)) >= _LEAST_REPEATS:
            blocks.append(child)
        else:
            blocks += _repeated_blocks(child)
    return blocks
