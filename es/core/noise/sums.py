"""The weighted sum of many directions of signs: by a matrix product, or on a CPU by looking partial sums up.

With integer weights both are exact, and so give the same bits.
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
from es.core.population import spans

_BLOCK_SIGNS = {"cpu": 2**20, "accelerator": 2**26}  # unpacked at once
_BUNDLE = 4  # terms, whose 16 patterns of signs make a table
_PATTERNS = signs.unpack(np.arange(2**_BUNDLE, dtype=np.uint8)[:, None], _BUNDLE, torch.float32, torch.device("cpu"))
_TABLE_COLUMNS = 128
_TABLE_ELEMENTS = 2**18  # of all tables that are in use at once, so that they stay in the cache
_FEWEST_TERMS = 64  # With fewer, the time goes on passes over the result.
_FEWEST_ROWS = 128  # With fewer, it goes on making the tables.
_FEWEST_PRODUCTS = 2**23  # in a call, to pay for its fixed costs


class Terms(NamedTuple):
    """What is added up for each direction: for each parameter, `terms` outer products a b^T, or just one a."""

    parameters: int
    terms: int
    rows: int  # signs in a
    columns: int  # signs in b
    packed: Callable[[range], tuple[Any, Any]]  # of some directions: bytes [directions, parameters, terms, bytes] each


def by_product(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """The weighted sum [parameters, rows, columns or 1], on the device and in the type of `weights`."""
    unpack = partial(signs.unpack, dtype=weights.dtype, device=weights.device)
    total = weights.new_zeros(terms.parameters, terms.rows, max(terms.columns, 1))
    most = _BLOCK_SIGNS["cpu" if weights.is_cpu else "accelerator"]
    for block in spans(directions, max(1, most // (terms.parameters * terms.terms * (terms.rows + terms.columns)))):
        left, right = (packed.swapaxes(0, 1) for packed in terms.packed(block))  # [parameters, directions, ...]
        a, mine = unpack(left, terms.rows), weights[block.start : block.stop]
        if terms.columns:  # In-place products are out of autocast's reach.
            total.baddbmm_(a.mul_(mine[:, None, None]).flatten(1, 2).mT, unpack(right, terms.columns).flatten(1, 2))
        else:
            total.view(len(total), 1, -1).baddbmm_(mine.expand(len(total), 1, -1), a[:, :, 0])
    return total


def tables_pay(terms: Terms, directions: range) -> bool:
    """Whether `by_tables` is the quicker way on a CPU."""
    count = len(directions) * terms.terms
    products = terms.parameters * count * terms.rows * terms.columns
    return count >= _FEWEST_TERMS and terms.rows >= _FEWEST_ROWS and products >= _FEWEST_PRODUCTS


def by_tables(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """The same for matrices, in float32 on a CPU, by the method of the Four Russians.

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
