"""Batches: any nesting of tensors and other values.

`_container` alone decides what holds other values. It extends torch's pytree, which knows classes only by their exact
type, to every mapping, tuple, list, dataclass and namespace.
"""

from __future__ import annotations

import copy
import numbers
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from operator import is_, methodcaller
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

_ARRAYS = (torch.Tensor, np.ndarray)
_DIGEST_WIDTH = 64  # words
_PLAIN = (*_ARRAYS, str, bytes, range, numbers.Number, type(None))


class _Container(NamedTuple):
    """How to open one kind of container, and to make another like it."""

    children: Callable[[Any], Iterable[Any]]
    rebuild: Callable[[Any, list[Any]], Any]  # from the original, and new children
    names: Callable[[Any], Iterable[Any]] | None = None  # of the children, if they go by name


def _rebuild_tuple(original: Any, children: list[Any]) -> Any:
    kind = type(original)
    if hasattr(original, "__dict__"):  # A subclass may have any constructor.
        result = tuple.__new__(kind, children)
        vars(result).update(vars(original))
        return result
    return kind._make(children) if hasattr(kind, "_fields") else kind(children)


def _rebuild_list(original: Any, children: list[Any]) -> Any:
    result = copy.copy(original)
    result[:] = children
    return result


def _rebuild_mapping(original: Any, children: list[Any]) -> Any:
    items = dict(zip(original, children, strict=True))
    if type(original) is dict:
        return items
    attributes = getattr(original, "__dict__", {})
    stores = [name for name, held in attributes.items() if isinstance(held, dict) and held.keys() == items.keys()]
    if isinstance(original, MutableMapping):
        result = copy.copy(original)
        for name in stores:  # The copy would otherwise write into the original's.
            vars(result)[name] = copy.copy(attributes[name])
        for key, item in items.items():
            result[key] = item
        return result
    if all(map(is_, children, original.values())):
        return original
    if not stores:
        return MappingProxyType(items)
    result = copy.copy(original)
    vars(result).update(dict.fromkeys(stores, items))
    return result


def _with_attributes(original: Any, attributes: Iterable[tuple[str, Any]]) -> Any:
    result = copy.copy(original)
    for name, item in attributes:
        object.__setattr__(result, name, item)  # frozen dataclasses too
    return result


def _record(names: Callable[[Any], Iterable[str]]) -> _Container:
    return _Container(
        children=lambda record: [getattr(record, name) for name in names(record)],
        rebuild=lambda record, children: _with_attributes(record, zip(names(record), children, strict=True)),
        names=names,
    )


def _registered(node: pytree.NodeDef) -> _Container:
    return _Container(
        children=lambda value: node.flatten_fn(value)[0],
        rebuild=lambda value, children: node.unflatten_fn(children, node.flatten_fn(value)[1]),
    )


@lru_cache(maxsize=1024)
def _container(kind: type) -> _Container | None:
    """None for a leaf."""
    if issubclass(kind, Mapping):
        return _Container(methodcaller("values"), _rebuild_mapping, iter)
    if issubclass(kind, tuple):
        return _Container(iter, _rebuild_tuple)
    if issubclass(kind, list):
        return _Container(iter, _rebuild_list)
    if is_dataclass(kind):
        names = [field.name for field in fields(kind)]
        return _record(lambda _: names)
    if issubclass(kind, SimpleNamespace):
        return _record(vars)
    if kind in pytree.SUPPORTED_NODES:
        return _registered(pytree.SUPPORTED_NODES[kind])
    return None


def _opened(value: Any) -> _Container | None:
    kind: type = type(value)
    return _container(kind)


def map_leaves(function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Rebuild the containers of `batch`, keeping their types, around `function` of everything else."""
    container = _opened(batch)
    if container is None or (is_leaf is not None and is_leaf(batch)):
        return function(batch)
    return container.rebuild(batch, [map_leaves(function, child, is_leaf) for child in container.children(batch)])


def outline(batch: Any, describe: Callable[[Any], object]) -> object:
    """The batch's containers and keys around `describe` of everything else, as nested tuples."""
    container = _opened(batch)
    if container is None:
        return describe(batch)
    names = None if container.names is None else tuple(container.names(batch))
    return type(batch), names, *(outline(child, describe) for child in container.children(batch))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif (container := _opened(value)) is not None:
        for child in container.children(value):
            if isinstance(child, torch.Tensor):
                yield child
            elif _opened(child) is not None:
                yield from tensors_in(child)


def _own_tensors(leaf: Any) -> dict[str, torch.Tensor]:
    """An object that is no container may hold handles that rightly differ between workers. Only its tensors count."""
    return {name: item for name, item in getattr(leaf, "__dict__", {}).items() if isinstance(item, torch.Tensor)}


def _contents(batch: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Arrays, numbers, text and keys, in an order that is the same in every process."""
    if isinstance(batch, _PLAIN) or (is_leaf is not None and is_leaf(batch)):
        yield batch
    elif isinstance(batch, set | frozenset):
        yield from _contents(sorted(batch, key=str))
    elif (container := _opened(batch)) is None:
        yield from _own_tensors(batch).values()
    elif container.names is None:
        for child in container.children(batch):
            yield from _contents(child, is_leaf)
    else:
        named = zip(container.names(batch), container.children(batch), strict=True)
        for name, child in sorted(named, key=lambda pair: str(pair[0])):
            yield from _contents(name)
            yield from _contents(child, is_leaf)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def copy_of(batch: Any) -> Any:
    """A copy that a loss may change in place without the next members seeing it."""
    return map_leaves(_copy_leaf, batch)


def to_device(batch: Any, device: torch.device) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, batch)


def element_count(batch: Any) -> int:
    """How many array elements the batch holds."""
    return sum(int(np.prod(item.shape)) for item in _contents(batch) if isinstance(item, _ARRAYS))


def _with_rows(items: Iterable[Any]) -> list[Any]:
    return [item for item in items if isinstance(item, _ARRAYS) and item.ndim]


def _is_listing(value: Any) -> bool:
    """Whether it could hold an item an example. A namedtuple holds fields."""
    return isinstance(value, list | tuple | range) and not hasattr(value, "_fields")


def _is_real_vector(array: Any) -> bool:
    real = array.is_floating_point() if isinstance(array, torch.Tensor) else array.dtype.kind == "f"
    return real and array.ndim == 1


def row_count(batch: Any) -> int | None:
    """How many examples the batch holds, or None if it has no array with rows.

    If it is a tuple or a list that begins with a matrix, that one's rows. Else it is the length that most of its arrays
    and lists have. A vector of floats counts half, as class weights and means are such, and size settles a tie.
    """
    arrays = _with_rows(_contents(batch))
    if not arrays:
        return None
    if len({len(array) for array in arrays}) == 1 or (isinstance(batch, list | tuple) and arrays[0].ndim > 1):
        return len(arrays[0])

    parts = list(_contents(batch, lambda part: part is not batch and _is_listing(part)))
    arrays = _with_rows(parts)
    lengths = {len(array) for array in arrays}
    votes: Counter[int] = Counter()
    for listing in filter(_is_listing, parts):
        if len(listing) in lengths:
            votes[len(listing)] += 2
        else:
            arrays += _with_rows(_contents(listing))
    elements: Counter[int] = Counter()
    for array in arrays:
        votes[len(array)] += 1 if _is_real_vector(array) else 2
        elements[len(array)] += element_count(array)
    return max(votes, key=lambda length: (votes[length], elements[length]))


def rows_of(batch: Any, rows: slice, count: int) -> Any:
    """Some rows of every array that has `count`, and the same items of every list that has one an example."""

    def has_rows(value: Any) -> bool:
        return any(len(array) == count for array in _with_rows(_contents(value)))

    def is_column(value: Any) -> bool:
        """As against, say, a pair (x, y) in a batch of two."""
        if not _is_listing(value) or len(value) != count:
            return False
        if isinstance(value, list) and value is not batch:
            return not all(map(has_rows, value))
        return not has_rows(value)

    def cut(leaf: Any) -> Any:
        if isinstance(leaf, _ARRAYS):
            return leaf[rows] if leaf.shape[:1] == (count,) else leaf
        if is_column(leaf):
            return leaf[rows]
        columns = [(name, tensor[rows]) for name, tensor in _own_tensors(leaf).items() if has_rows(tensor)]
        return _with_attributes(leaf, columns) if columns else leaf

    return map_leaves(cut, batch, is_column)


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's elements as uint8 on the host, in row-major order. A view where that is possible."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    flat = tensor.cpu().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()  # one element may have any stride


def fingerprint(batch: Any) -> int:
    """A CRC-32 of the contents. It finds accidents, not forgeries."""
    crc = 0
    for item in _contents(batch):
        if isinstance(item, torch.Tensor):
            crc = zlib.crc32(raw_bytes(item).data, zlib.crc32(repr(tuple(item.shape)).encode(), crc))
        elif isinstance(item, np.ndarray) and item.dtype.hasobject:
            crc = zlib.crc32(fingerprint(item.tolist()).to_bytes(4), crc)
        elif isinstance(item, np.ndarray):
            data = np.ascontiguousarray(item).reshape(-1).view(np.uint8).data
            crc = zlib.crc32(data, zlib.crc32(repr(item.shape).encode(), crc))
        else:
            crc = zlib.crc32(repr(item).encode(), crc)
    return crc


def quick_fingerprint(batch: Any) -> int:
    """The same for workers to compare, and not to be stored. Of a tensor on a GPU, only 8 bytes come to the host."""
    digests = []

    def without_values(item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided:
            return item
        digests.append(_digest(item))
        return tuple(item.shape)

    rest = [without_values(item) for item in _contents(batch)]
    if not digests:
        return fingerprint(rest)
    device = next((digest.device for digest in digests if not digest.is_cpu), "cpu")
    return fingerprint((rest, torch.stack([digest.to(device) for digest in digests])))


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    """int32 [2]: weighted sums of the rows and the columns of its words. They wrap around alike on any device."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    data = flat.as_strided((len(flat),), (1,)).view(torch.uint8)
    if (spare := -len(data) % (4 * _DIGEST_WIDTH)) or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(spare)])
    words = data.view(torch.int32).view(-1, _DIGEST_WIDTH)
    words = (words >> 15).bitwise_xor_(words)  # or two changes of sign would cancel in the top bit
    digests = []
    for sums in (words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32)):
        odd = torch.arange(1, 2 * len(sums) + 1, 2, dtype=torch.int32, device=sums.device)
        digests.append(sums.mul_(odd).sum(dtype=torch.int32))
    return torch.stack(digests)
