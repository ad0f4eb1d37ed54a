"""What a strategy searches: the trainable parameters of a module, or one vector. Also their ties and their scales."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from es.core.errors import InputError, first_line

Vector = np.ndarray | torch.Tensor
Rows = slice | EllipsisType  # of a tensor
_GROUP_ELEMENTS = {"cpu": 2**18, "accelerator": 2**26}  # On a CPU, a group stays in the cache.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OF_THE_MEAN = 0.1  # A vector of like values, such as a norm's gains, counts as this share of them.


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that noise and updates are computed in: half precision would lose them."""
    return torch.promote_types(dtype, torch.float32)


class Space:
    """The searched tensors, by name. They are the mean of the search, and are updated in place.

    A module's own parameters are used, each tie once. A vector is copied, and is named "x".
    A parameter in `ties` is a view of another. It keeps its number, but has its owner's noise and takes no step.
    The rows in `padding_rows` have no noise.
    """

    def __init__(self, subject: Any) -> None:
        self.module = subject if isinstance(subject, nn.Module) else None
        self._parts: list[nn.Module] = [] if self.module is None else [self.module]
        self._children: list[Any] = []  # of the parts, as they were when those were listed
        self.gives_numpy = self.module is None and not isinstance(subject, torch.Tensor)
        named = {"x": _as_vector(subject)} if self.module is None else _trainable(self.module)
        if any(tensor.device.type == "mps" for tensor in named.values()):
            raise InputError("the device mps has no float64, which exact updates need: use the CPU or a CUDA device")
        self._hold(named)
        # glibc hands large blocks back to the system, at the cost of page faults in each chunk, until it has seen a
        # larger one freed. It learns up to 32 MiB. To free an untouched block costs nothing, with any allocator.
        torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a parameter has memory of its own, so views are tied to their owners again."""
        vars(self).update(state)
        for index, tie in self.ties.items():
            owner = self.tensors[tie.owner].detach()
            self.tensors[index].data = owner.as_strided(tie.shape, tie.strides, owner.storage_offset() + tie.offset)

    def _hold(self, named: dict[str, torch.Tensor]) -> None:
        self.names = list(named)
        self.tensors = list(named.values())
        edges = [0, *itertools.accumulate(tensor.numel() for tensor in self.tensors)]
        self.places = [slice(*pair) for pair in itertools.pairwise(edges)]  # of each tensor, in the flat vector
        self.size = edges[-1]
        self.groups = _like_groups(self.tensors)
        self.is_on_one_device = len({tensor.device for tensor in self.tensors}) == 1
        self.ties: dict[int, Tie] = {} if self.module is None else find_ties(named)
        self.padding_rows = {} if self.module is None else find_padding_rows(self.module, self.tensors)

    def subset(self, indices: list[int]) -> Space:
        """The same module, with only some of its parameters searched."""
        part = copy.copy(self)
        part._hold({self.names[index]: self.tensors[index] for index in indices})
        return part

    def parts(self) -> list[nn.Module]:
        """As `modules()` gives them, for reading only. A generation asks often, so they are listed only on a change."""
        if self.module is not None and _children_of(self._parts) != self._children:
            self._parts = list(self.module.modules())
            self._children = _children_of(self._parts)
        return self._parts

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def loss_dtype(self) -> torch.dtype:
        """Losses are compared in float64, except that a module of lower precision makes do with float32."""
        precise = self.module is None or any(self.tensors[group[0]].dtype == torch.float64 for group in self.groups)
        return torch.float64 if precise else torch.float32

    def without_autocast(self) -> AbstractContextManager[Any]:
        """A strategy's own products must not be rounded because the loss, or its caller, uses autocast."""
        kind = "cuda" if self.tensors[0].is_cuda else "cpu"
        active = torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if active else nullcontext()

    def wait_for_device(self) -> None:
        """A GPU runs behind the host, so a time that is taken without this leaves work out."""
        if self.tensors[0].is_cuda:
            torch.cuda.synchronize(self.device)

    def export(self, vector: torch.Tensor) -> Vector:
        """A vector in the kind of array that the user gave."""
        return vector.numpy() if self.gives_numpy else vector

    def as_point(self, point: Any) -> torch.Tensor:
        """The inverse of `export`, for a vector that a user gives."""
        if np.shape(point) != (self.size,) or not np.isfinite((values := self.each("the point", point)).numpy()).all():
            raise InputError(f"the point must be a vector of {self.size} finite numbers")
        return values.to(self.tensors[0])

    def flat(self) -> torch.Tensor:
        """A copy of all the numbers, end to end."""
        return torch.cat([tensor.detach().flatten().to(self.device) for tensor in self.tensors])

    def assign_flat(self, values: torch.Tensor) -> None:
        if self.module is None:
            self.tensors[0].copy_(values)
            return
        padding = {index: self.tensors[index].detach()[row].clone() for index, row in self.padding_rows.items()}
        for index, (tensor, place) in enumerate(zip(self.tensors, self.places, strict=True)):
            if index not in self.ties:
                tensor.detach().copy_(values[place].view(tensor.shape))
        for index, row in self.padding_rows.items():
            self.tensors[index].detach()[row] = padding[index]

    def each(self, name: str, values: Any) -> torch.Tensor:
        """An argument that is one number, or one a searched number, as float64 [size] on the host."""
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu().double().numpy()
        try:
            array = np.array(np.nan if isinstance(values, str | bool) else values, np.float64)
        except (TypeError, ValueError):
            array = np.array(np.nan)
        if array.shape not in ((), (self.size,)) or np.isnan(array).any():
            raise InputError(f"{name} must be a number, or one for each of the {self.size} coordinates, and not NaN")
        return torch.from_numpy(array).expand(self.size)

    def snapshot(self) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return {name: tensor.clone() for name, tensor in zip(self.names, self.tensors, strict=True)}

    def named(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, self.tensors, strict=True))

    def assign(self, values: Mapping[str, torch.Tensor]) -> None:
        with torch.inference_mode():  # Unlike `no_grad`, it allows for a model that was made in that mode.
            for name, tensor in zip(self.names, self.tensors, strict=True):
                tensor.copy_(values[name])

    def check_attached(self) -> None:
        """Searching a parameter that the module has since dropped would train nothing, silently."""
        if self.module is not None:
            present = {id(parameter) for part in self.parts() for parameter in part._parameters.values()}
            for name, tensor in zip(self.names, self.tensors, strict=True):
                if id(tensor) not in present:
                    raise InputError(f"parameter {name} was replaced after the strategy was made: make a new strategy")


def _children_of(parts: list[nn.Module]) -> list[Any]:
    return [child for part in parts if part._modules for child in part._modules.values()]


def _like_groups(tensors: list[torch.Tensor]) -> list[list[int]]:
    """The numbers of tensors of one shape, type and device, which an update treats as one. A large one is alone."""
    groups: list[list[int]] = []
    open_groups: dict[tuple[Any, ...], list[int]] = {}
    for index, tensor in enumerate(tensors):
        kind = tensor.shape, tensor.dtype, tensor.device
        most = _GROUP_ELEMENTS["cpu" if tensor.is_cpu else "accelerator"] // tensor.numel()
        if kind not in open_groups or len(open_groups[kind]) >= most:
            open_groups[kind] = []
            groups.append(open_groups[kind])
        open_groups[kind].append(index)
    return groups


def layout(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Type and shape by name, such as "float32[10, 64]"."""
    return {name: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for name, t in tensors.items()}


def _trainable(module: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    seen = set()
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InputError(f"parameter {name} is lazy and has no shape yet: run the module on one batch first")
        if not parameter.requires_grad or parameter.numel() == 0:
            continue
        if parameter.dtype not in _DTYPES or parameter.layout != torch.strided:
            raise InputError(f"parameter {name} is not a dense real tensor: freeze it with requires_grad_(False)")
        # Two Parameter objects over the same memory are a tie as well.
        place = (parameter.device, parameter.data_ptr() or id(parameter), parameter.shape, parameter.stride())
        if place not in seen:
            seen.add(place)
            found[name] = parameter
    if not found:
        raise InputError("the module has no parameter with requires_grad=True, so there is nothing to search")
    return found


def _as_vector(subject: Any) -> torch.Tensor:
    if isinstance(subject, Mapping):
        raise InputError('a dict of variables is searched by es.CMAES, or by the method "cma" or "lq"')
    if isinstance(subject, torch.Tensor):
        if subject.is_complex():
            raise InputError("the start must be real, not complex")
        vector = subject.detach().clone()
        if not vector.is_floating_point():
            vector = vector.to(torch.get_default_dtype())
    else:
        try:
            vector = torch.tensor(np.array(subject, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"a strategy searches a torch module or a vector: {first_line(error)}") from None
    if vector.ndim != 1 or len(vector) == 0:
        raise InputError(f"the start must be a vector of one or more numbers, not of shape {list(vector.shape)}")
    if not vector.isfinite().all():
        raise InputError("the start holds NaN or infinity")
    return vector


class Tie(NamedTuple):
    """A parameter that is a view of the parameter numbered `owner`. Strides and the offset count elements."""

    owner: int
    owner_strides: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @property
    def is_transpose(self) -> bool:
        """Whether it swaps the strides of a matrix. It may be only a corner of that transpose."""
        return len(self.shape) == 2 and self.offset == 0 and list(self.strides) == list(self.owner_strides)[::-1]

    def of(self, owners: Tensor) -> Tensor:
        """From members of the owner [members, *its shape] to those of the view, in new memory."""
        size = owners[0].numel()
        memory = owners.new_empty_strided(owners.shape, (size, *self.owner_strides)).copy_(owners)
        view = memory.as_strided((len(owners), *self.shape), (size, *self.strides), self.offset)
        return view.clone(memory_format=torch.contiguous_format)


def find_ties(named: Mapping[str, Tensor]) -> dict[int, Tie]:
    """By the view's number. Parameters that merely lie side by side in one block of memory are no ties."""
    names, tensors = list(named), list(named.values())
    by_storage: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(index)
    ties: dict[int, Tie] = {}
    for indices in by_storage.values():
        largest_first = sorted(indices, key=lambda index: -tensors[index].numel())
        for first, second in itertools.combinations(largest_first, 2):
            owner, view = tensors[first], tensors[second]
            if first in ties or second in ties or not _overlap(owner, view):
                continue
            if not _contains(owner, view):
                raise InputError(
                    f"parameters {names[first]} and {names[second]} share some memory, but neither holds all of the "
                    "other: make one parameter, and slice it in forward()"
                )
            offset = int(view.storage_offset() - owner.storage_offset())
            ties[second] = Tie(first, owner.stride(), tuple(view.shape), view.stride(), offset)
    return ties


def extent_of(tensor: Tensor) -> range:
    """From its first element's place in its storage to its last one's."""
    start = int(tensor.storage_offset())
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + reach + 1)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = extent_of(first), extent_of(second)
    if a.stop <= b.start or b.stop <= a.start:
        return False
    taken = torch.zeros(max(a.stop, b.stop), dtype=torch.bool)  # Columns of one matrix interleave without touching.
    taken.as_strided(first.shape, first.stride(), a.start).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), b.start).any())


def _contains(owner: Tensor, view: Tensor) -> bool:
    whole, part = extent_of(owner), extent_of(view)
    has_no_gaps = len(whole) == owner.numel()
    return has_no_gaps and owner.dtype == view.dtype and whole.start <= part.start and part.stop <= whole.stop


def find_padding_rows(module: nn.Module, tensors: Sequence[Tensor]) -> dict[int, int]:
    """By parameter number, the row that backprop would give no gradient. An output layer tied to it would give one."""
    rows: dict[int, set[int | None]] = {}
    for part in module.modules():
        row = part.padding_idx if isinstance(part, nn.Embedding | nn.EmbeddingBag) else None
        for name, parameter in part.named_parameters(recurse=False):
            rows.setdefault(parameter.data_ptr() or id(parameter), set()).add(row if name == "weight" else None)
    found = {}
    for index, tensor in enumerate(tensors):
        first, *others = rows[tensor.data_ptr() or id(tensor)]
        if first is not None and not others:
            found[index] = first
    return found


def root_mean_square(tensors: Iterable[Tensor]) -> float:
    norms = [(torch.linalg.vector_norm(tensor.detach()).item(), tensor.numel()) for tensor in tensors]
    return math.sqrt(sum(norm**2 for norm, _ in norms) / sum(count for _, count in norms))


def weight_scale(model: nn.Module) -> float:
    """How far a weight may move, judged by the matrices: gains near 1 and biases near 0 say little about that.

    An adapter's factors begin near zero, so the scale is at least that of all matrices, the frozen ones included.
    """
    searched = [parameter for parameter in model.parameters() if parameter.requires_grad]
    own = [parameter for parameter in searched if parameter.ndim > 1] or searched
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter.is_floating_point()]
    return max(root_mean_square(own), root_mean_square(matrices or own)) or 1.0


def tensor_scales(space: Space) -> list[float]:
    """Each tensor's size over `weight_scale`, as a power of two, so that to multiply by it rounds nothing.

    A vector is at least as large as the other tensors of its layer. A layer of zeros counts as a usual one.
    """
    assert space.module is not None
    usual = weight_scale(space.module)
    sizes = [_size(tensor) for tensor in space.tensors]
    layers = [name.rpartition(".")[0] for name in space.names]
    floors: dict[str, float] = {}
    for layer, size, tensor in zip(layers, sizes, space.tensors, strict=True):
        if layer or tensor.ndim > 1:  # A module's own loose numbers need have nothing to do with each other.
            floors[layer] = max(floors.get(layer, 0.0), size)

    scales = []
    for layer, size, tensor in zip(layers, sizes, space.tensors, strict=True):
        if tensor.ndim < 2:
            size = max(size, floors.get(layer, 0.0))
        scales.append(2.0 ** round(math.log2(size / usual)) if 0 < size / usual < math.inf else 1.0)
    return scales


def _size(tensor: Tensor) -> float:
    if tensor.ndim > 1:
        return root_mean_square([tensor])
    values = tensor.detach().double()
    return max(values.std(correction=0).item(), _OF_THE_MEAN * abs(values.mean().item()))
