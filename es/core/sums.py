"""The weighted sum of many directions of signs: by a matrix product, or on a CPU in one of two quicker ways.

With integer weights all three are exact, and so give the same bits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.noise import signs
from es.core.noise.signs import packed_size
from es.core.population import spans

_BLOCK_SIGNS = {"cpu": 2**20, "accelerator": 2**26}  # unpacked at once
_BUNDLE = 4  # terms, whose 16 patterns of signs make a table
_PATTERNS = signs.unpack(np.arange(2**_BUNDLE, dtype=np.uint8)[:, None], _BUNDLE, torch.float32, torch.device("cpu"))
_TABLE_COLUMNS = 128
_TABLE_ELEMENTS = 2**18  # of all tables that are in use at once, so that they stay in the cache
_FEWEST_TERMS = 64  # With fewer, the time goes on passes over the result.
_FEWEST_ROWS = 128  # With fewer, it goes on making the tables.
_FEWEST_PRODUCTS = 2**23  # in a call, to pay for its fixed costs
_BYTE_BLOCK_SIGNS = 2**21
_BASE = 255  # Digits lie between -127 and 127, so that a sign cannot make one overflow.
_FEWEST_BYTE_TERMS = 256  # With fewer, weights have more digits, whose products are mostly passes over the result.
_SIGN_PRODUCTS = 32  # To unpack a sign takes as long as so many products.


class Terms(NamedTuple):
    """What is added up for each direction: for each parameter, `terms` outer products a b^T, or just one a."""

    parameters: int
    terms: int
    rows: int  # signs in a
    columns: int  # signs in b
    packed: Callable[[range], tuple[Any, Any]]  # of some directions: bytes [directions, parameters, terms, bytes] each

    def blocks(self, directions: range, most_signs: int) -> list[range]:
        return spans(directions, max(1, most_signs // (self.parameters * self.terms * (self.rows + self.columns))))


def of_integers(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """`by_product` for whole numbers in float32 on a CPU, in whichever way is quickest."""
    count = len(directions) * terms.terms
    products = count * terms.rows * (terms.columns or _SIGN_PRODUCTS * terms.parameters)
    if count >= _FEWEST_BYTE_TERMS and products >= _FEWEST_PRODUCTS and _multiplies_bytes():
        return in_bytes(terms, directions, weights)
    is_large = terms.parameters * count * terms.rows * terms.columns >= _FEWEST_PRODUCTS
    if is_large and count >= _FEWEST_TERMS and terms.rows >= _FEWEST_ROWS:
        return by_tables(terms, directions, weights)
    return by_product(terms, directions, weights)


def _multiplies_bytes() -> bool:
    """Without AVX-512 VNNI, torch's int8 product is a plain loop."""
    has_vnni = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_vnni_supported()
    return bool(has_vnni and torch.backends.mkldnn.enabled)


def by_product(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """The weighted sum [parameters, rows, columns or 1], on the device and in the type of `weights`."""
    unpack = partial(signs.unpack, dtype=weights.dtype, device=weights.device)
    total = weights.new_zeros(terms.parameters, terms.rows, max(terms.columns, 1))
    for block in terms.blocks(directions, _BLOCK_SIGNS["cpu" if weights.is_cpu else "accelerator"]):
        left, right = (packed.swapaxes(0, 1) for packed in terms.packed(block))  # [parameters, directions, ...]
        a, mine = unpack(left, terms.rows), weights[block.start : block.stop]
        if terms.columns:  # In-place products are out of autocast's reach.
            total.baddbmm_(a.mul_(mine[:, None, None]).flatten(1, 2).mT, unpack(right, terms.columns).flatten(1, 2))
        else:
            total.view(len(total), 1, -1).baddbmm_(mine.expand(len(total), 1, -1), a[:, :, 0])
    return total


def by_tables(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """The same for matrices, by the method of the Four Russians.

    Row i is the sum over the terms of `weight * a[i] * b`. Four terms give only 16 different such sums, so those are
    put in a table, and each row adds the one that its four signs select.
    """
    total = weights.new_zeros(terms.parameters, terms.rows, terms.columns)
    pieces = math.ceil(terms.columns / _TABLE_COLUMNS)
    width = 8 * math.ceil(terms.columns / pieces / 8)
    bundles = _TABLE_ELEMENTS // (terms.parameters * len(_PATTERNS) * width)
    for block in spans(directions, max(_BUNDLE * bundles, _FEWEST_TERMS) // terms.terms):
        left, right = (_in_bundles(packed.swapaxes(0, 1)) for packed in terms.packed(block))
        mine = _in_bundles(weights.numpy()[None, block.start : block.stop, None, None].repeat(terms.terms, 2))
        patterns = _PATTERNS * torch.from_numpy(mine).mT  # [1, bundles, 16, 4]
        b = signs.unpack(right, terms.columns, weights.dtype, weights.device)
        selected = _selected(left, terms.rows)
        for sums, columns in zip(total.split(width, 2), b.split(width, 3), strict=True):
            with torch._C._DisableAutocast():
                tables = (patterns @ columns).flatten(0, 2)
            sums.add_(F.embedding_bag(selected, tables, mode="sum").view_as(sums))
    return total


def _in_bundles(values: np.ndarray) -> np.ndarray:
    """From [parameters, directions, terms, n] to [parameters, bundles, 4, n], filled up with zeros."""
    parameters, directions, terms, size = values.shape
    bundled = np.zeros((parameters, -(-directions * terms // _BUNDLE) * _BUNDLE, size), values.dtype)
    bundled[:, : directions * terms] = values.reshape(parameters, -1, size)
    return bundled.reshape(parameters, -1, _BUNDLE, size)


def _selected(left: np.ndarray, rows: int) -> Tensor:
    """Where in all the tables each row finds its sums: int32 [parameters * rows, bundles]."""
    parameters, bundles = left.shape[:2]
    bits = np.unpackbits(left, axis=-1, bitorder="little").view(np.uint64)  # eight rows to a word
    patterns = reduce(operator.or_, (bits[:, :, term] << term for term in range(_BUNDLE)))
    starts = len(_PATTERNS) * np.arange(parameters * bundles, dtype=np.int32).reshape(parameters, 1, bundles)
    places = np.ascontiguousarray(patterns.view(np.uint8)[..., :rows].swapaxes(1, 2)) + starts
    return torch.from_numpy(places.reshape(-1, bundles))


def digits_of(weights: np.ndarray) -> Tensor:
    """int8 [places, len(weights)], the lowest place first."""
    rest = weights.astype(np.int64)
    places: list[np.ndarray] = []
    while rest.any() or not places:
        rest, shifted = np.divmod(rest + _BASE // 2, _BASE)
        places.append(shifted - _BASE // 2)
    return torch.from_numpy(np.array(places, np.int8))


def in_bytes(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """The same with an int8 product for each place of the weights' digits."""
    digits = digits_of(weights.numpy()[directions.start : directions.stop])
    padded = 8 * packed_size(terms.rows), 8 * packed_size(terms.columns) or 1
    total = torch.zeros(terms.parameters, *padded, dtype=torch.int32, device="cpu")
    for block in terms.blocks(directions, _BYTE_BLOCK_SIGNS):
        left, right = terms.packed(block)
        mine = digits[:, block.start - directions.start :][:, : len(block)].repeat_interleave(terms.terms, 1)
        if terms.columns:
            for parameter, sums in enumerate(total):
                _add_matrix(sums, _as_bytes(left[:, parameter]), _as_bytes(right[:, parameter]), mine)
        else:
            for place, sums in enumerate(torch._int_mm(mine, _as_bytes(left).view(len(block), -1))):
                total.view(-1).add_(sums, alpha=_BASE**place)
    return total[:, : terms.rows, : max(terms.columns, 1)].float()


def _as_bytes(packed: np.ndarray) -> Tensor:
    """From bytes [..., n] to int8 signs [all the rest, 8 n]."""
    return signs.unpack_to_bytes(np.ascontiguousarray(packed).reshape(-1, packed.shape[-1]))


def _add_matrix(total: Tensor, a: Tensor, b: Tensor, digits: Tensor) -> None:
    for place, factors in enumerate(digits):
        (used,) = factors.nonzero(as_tuple=True)
        if 2 * len(used) > len(factors):
            total.add_(torch._int_mm((a * factors[:, None]).T, b), alpha=_BASE**place)
        elif len(used):  # Often only the few largest weights reach the top place.
            total.add_(torch._int_mm((a[used] * factors[used, None]).T, b[used]), alpha=_BASE**place)
