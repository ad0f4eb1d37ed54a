"""Recording the kernels of one real call of the loss. It sits below vmap and autocast, so neither is in the record.

The record is a `torch.fx.Graph`, in which a node stands for a tensor at one point of the pass. Its `meta` has:

- "memory": the tensor's `Memory`;
- "form": its `form_of`, or None for a number or a list of tensors;
- "writes": the memories that the node's kernel writes to;
- "block": how many borders between repeated blocks came before it;
- "is_kept": whether it must run even if nothing reads its result, because it draws random numbers or may raise.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from es.core.batches import tensors_in
from es.core.members import KernelMode, written_by
from es.evaluation.vmap.batched import CallMode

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


class Origin(IntEnum):
    """The most changeable thing that some memory's contents follow from."""

    CONSTANT = 0
    OUTSIDE = 1  # the batch, the weights, or any other tensor from outside
    MEMBER = 2  # noise, or a random generator


@dataclass(eq=False)
class Memory:
    """A storage. All views of it share this, so that a write through one is known to reach the others."""

    origin: Origin
    is_written: bool = False  # after it was made


def form_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]:
    """All that compiled code assumes of a tensor."""
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


class Untraceable(BaseException):
    """The loss does something that a replay would miss. It is no Exception, so that no loss catches it."""


class Recorder(KernelMode):
    """`noise` are the tensors that differ between chunks. Writes to `state` are meant to last, and no others are."""

    is_for_a_compiler = True

    def __init__(self, noise: Iterable[Tensor], state: Iterable[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: dict[fx.Node, Tensor] = {}  # No other node keeps its tensor.
        self.readings: dict[fx.Node, Any] = {}  # numbers that went to Python, and may have steered it
        self.results: list[fx.Node] = []
        self.fallback_reason: str | None = None  # why the call cannot be replayed
        self._block = 0
        self._nodes = WeakIdKeyDictionary()  # by tensor
        self._made: dict[StorageWeakRef, Memory] = {}
        self._outside = {_storage(tensor): Memory(Origin.MEMBER) for tensor in (*noise, *state)}
        self.state = [self._node_of(tensor) for tensor in state]

    def record(self, call: Callable[[], Tensor], module: nn.Module) -> Tensor | None:
        """Returns the call's result, or None if a fallback reason has ended it."""
        with ExitStack() as hooks, suppress(Untraceable):
            for block in _repeated_blocks(module):
                hooks.enter_context(block.register_forward_pre_hook(self._cross_border))
                hooks.enter_context(block.register_forward_hook(self._cross_border))
            with CallMode(self._refuse_hidden_reads), self:
                result = call()
            self.results = [self._node_of(result)]
            self._protect_inputs()
            return result
        return None

    def fall_back(self, reason: str) -> NoReturn:
        self.fallback_reason = self.fallback_reason or reason
        raise Untraceable

    def needed_for(self, wanted: Iterable[fx.Node], with_effects: bool) -> list[fx.Node]:
        """The kernels without which `wanted` would not end as they do, in order."""
        nodes = set(wanted)
        memories = {node.meta["memory"] for node in nodes}
        needed = []
        for node in reversed(self.graph.nodes):
            if node in self.inputs:
                continue
            if node in nodes or not memories.isdisjoint(node.meta["writes"]) or (with_effects and node.meta["is_kept"]):
                needed.append(node)
                nodes.update(node.all_input_nodes)
                memories.update(operand.meta["memory"] for operand in node.all_input_nodes)
        return needed[::-1]

    def _cross_border(self, *_: object) -> None:
        self._block += 1

    def _refuse_hidden_reads(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Some ways for a tensor's values to reach Python launch no kernel."""
        if func in HIDDEN_READS:
            self.fall_back(f"it reads a tensor in Python, with {func.__name__}")
        if _reads_a_list(func, args, kwargs):
            self.fall_back("it makes a tensor from a list of tensors: use torch.stack")
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default:  # `torch.tensor` has made it from Python's numbers
            self._add(aten.clone.default, (self._constant(args[0].clone()),), {}, args[0], [])
            return args[0]
        if any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values())):
            self.fall_back("it draws from a generator of its own")
        if _has_unknown_shape(func, args):
            self.fall_back(f"the shape of {func.overloadpacket.__name__}'s result depends on a tensor's values")
        traced, named = map_aggregate((args, kwargs), lambda x: self._node_of(x) if isinstance(x, Tensor) else x)
        writes = [self._node_of(tensor).meta["memory"] for tensor in written_by(func, args, kwargs)]
        result = func(*args, **kwargs)
        # As an input, a number can change with no new compilation.
        if func in _FROM_A_NUMBER and not isinstance(args[0], Tensor):
            func, traced, named = aten.clone.default, (self._constant(result.clone()),), {}
        elif torch.Tag.pointwise in func.tags and any(self._is_host_number(item, result) for item in args):
            traced = tuple(
                self._constant(item.to(result.device)) if self._is_host_number(item, result) else node
                for item, node in zip(args, traced, strict=True)
            )
        elif func in _ARITHMETIC and type(args[1]) in (int, float) and _takes_any_number(args[0]):
            number = args[0].new_full((), args[1], dtype=torch.promote_types(args[0].dtype, torch.float32))
            func, traced = _ARITHMETIC[func], (traced[0], self._constant(number))
            named = {**named, "alpha": args[2]} if len(args) > 2 else named
        if func not in _OF_SHAPES_ONLY:
            self._add(func, traced, named, result, writes)
        return result

    def _is_host_number(self, item: Any, result: Any) -> bool:
        """Torch lets a kernel on a GPU take one from the host, but a CUDA graph wants all its inputs there."""
        if not (isinstance(item, Tensor) and isinstance(result, Tensor) and item.is_cpu and not result.is_cpu):
            return False
        return self._node_of(item).meta["memory"].origin is Origin.CONSTANT

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if (node := self._nodes.get(tensor)) is not None:
            return node
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            self.fall_back("it uses a sparse, nested or subclassed tensor")
        if _storage(tensor) in self._made:
            self.fall_back("it takes a view of a tensor by way of an extension")
        self._nodes[tensor] = self._input(tensor, self._outside.setdefault(_storage(tensor), Memory(Origin.OUTSIDE)))
        return self._nodes[tensor]

    def _constant(self, tensor: Tensor) -> fx.Node:
        """An input that was made from Python's numbers."""
        return self._input(tensor, Memory(Origin.CONSTANT))

    def _input(self, tensor: Tensor, memory: Memory) -> fx.Node:
        node = self.graph.placeholder("input")
        node.meta = {"memory": memory, "form": form_of(tensor)}
        self.inputs[node] = tensor
        return node

    def _add(self, func: Any, args: Any, kwargs: Any, result: Any, writes: list[Memory]) -> None:
        node = self.graph.create_node("call_function", func, name="kernel")
        node.args, node.kwargs = args, kwargs  # Only now, as `create_node` would be slow to inspect them.
        is_random = _is_random(func, args, kwargs)
        origin = max((operand.meta["memory"].origin for operand in node.all_input_nodes), default=Origin.CONSTANT)
        origin = Origin.MEMBER if is_random else origin
        for memory in writes:
            memory.origin = max(memory.origin, origin)
            memory.is_written = True
        is_kept = is_random or (result is None and not writes)
        node.meta = {"memory": Memory(origin), "form": None, "writes": writes, "block": self._block, "is_kept": is_kept}

        if isinstance(result, Tensor):
            if result.layout != torch.strided or result.is_nested:
                self.fall_back("it uses a sparse, nested or subclassed tensor")
            storage = _storage(result)
            memory = self._outside.get(storage) or self._made.setdefault(storage, Memory(origin))
            node.meta |= {"memory": memory, "form": form_of(result)}
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for place, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._add(operator.getitem, (node, place), {}, item, [])
        elif result is not None and origin is Origin.MEMBER:
            self.fall_back("it reads a number in Python that depends on the members, or on chance")
        elif result is not None and origin is Origin.OUTSIDE:
            self.readings[node] = result

    def _protect_inputs(self) -> None:
        """Have the pass work on a copy of each input that it writes to, as no member may see another's writes."""
        lasting = {node.meta["memory"] for node in self.state}
        written = [
            node for node in self.inputs if node.meta["memory"].is_written and node.meta["memory"] not in lasting
        ]
        if len({node.meta["memory"] for node in written}) < len(written):
            self.fall_back("it writes to memory that two tensors share")
        for node in written:
            users = list(node.users)  # in their order
            with self.graph.inserting_before(users[0]):
                copy = self.graph.call_function(aten.clone.default, (node,))
            copy.meta = node.meta | {"writes": [], "block": users[0].meta["block"], "is_kept": False}
            node.meta["memory"] = Memory(Origin.OUTSIDE)
            for user in users:
                user.replace_input_with(node, copy)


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


def _is_random(func: Any, args: Any, kwargs: Any) -> bool:
    if func is operator.getitem or torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    by_name = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return "attention" not in func.__name__ or bool(by_name.get("dropout_p"))  # It has the tag even with no dropout.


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
