"""The weighted sum of directions, from their packed signs: [parameters, rows, columns or 1].

With integer weights that are small enough every partial sum is exact, so both ways give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.core.noise import signs
from es.core.population import spans

_BLOCK_SIGNS = {"cpu": 2**20, "accelerator": 2**26}  # unpacked at once
_BYTE_BLOCK_SIGNS = 2**21
_BASE = 255  # Digits lie between -127 and 127, so that a sign cannot make one overflow.
_FEWEST_TERMS = 256  # With fewer, weights have more digits, and each digit's product is mostly a pass over its result.
_FEWEST_PRODUCTS = 2**23  # in a call, to pay for its fixed costs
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


def in_floats(terms: Terms, directions: range, weights: Tensor) -> Tensor:
    """On the device and in the type of `weights`, which are those of all directions."""

    def unpacked(packed: Any, count: int) -> Tensor:
        """[parameters, directions, terms, count]."""
        if isinstance(packed, np.ndarray):
            return signs.unpack(packed.swapaxes(0, 1), count, weights.dtype, weights.device)
        return signs.unpack_tensor(packed.transpose(0, 1), count, weights.dtype)

    total = weights.new_zeros(terms.parameters, terms.rows, max(terms.columns, 1))
    for block in terms.blocks(directions, _BLOCK_SIGNS["cpu" if weights.is_cpu else "accelerator"]):
        left, right = terms.packed(block)
        b = unpacked(right, terms.columns) if terms.columns else None
        _add_products(total, unpacked(left, terms.rows), b, weights[block.start : block.stop])
    return total


def _add_products(total: Tensor, a: Tensor, b: Tensor | None, weights: Tensor) -> None:
    """In-place products are out of autocast's reach. One parameter's are not batched, which is a little quicker."""
    if b is None and len(total) == 1:
        total.view(-1).addmv_(a[0, :, 0].T, weights)
    elif b is None:
        total.view(len(total), 1, -1).baddbmm_(weights.expand(len(total), 1, -1), a[:, :, 0])
    else:
        weighted = a.mul_(weights[:, None, None]).flatten(1, 2).mT
        if len(total) == 1:
            total[0].addmm_(weighted[0], b[0].flatten(0, 1))
        else:
            total.baddbmm_(weighted, b.flatten(1, 2))


def bytes_pay(terms: Terms, directions: range) -> bool:
    """Whether `in_bytes` is the quicker way on this CPU. Without VNNI, torch's int8 product is a plain loop."""
    count = len(directions) * terms.terms
    products = count * terms.rows * (terms.columns or _SIGN_PRODUCTS * terms.parameters)
    is_large = count >= _FEWEST_TERMS and products >= _FEWEST_PRODUCTS
    return is_large and bool(torch.backends.mkldnn.enabled and torch.cpu._is_vnni_supported())


def digits_of(weights: np.ndarray) -> Tensor:
    """int8 [places, len(weights)], the lowest place first."""
    rest = weights.astype(np.int64)
    places: list[np.ndarray] = []
    while rest.any() or not places:
        rest, shifted = np.divmod(rest + _BASE // 2, _BASE)
        places.append(shifted - _BASE // 2)
    return torch.from_numpy(np.array(places, np.int8))


def in_bytes(terms: Terms, directions: range, digits: Tensor) -> Tensor:
    """On the CPU, as int32: an int8 product for each place of the weights' `digits`."""
    padded = 8 * signs.packed_size(terms.rows), 8 * signs.packed_size(terms.columns) or 1
    total = torch.zeros(terms.parameters, *padded, dtype=torch.int32, device="cpu")
    for block in terms.blocks(directions, _BYTE_BLOCK_SIGNS):
        left, right = terms.packed(block)
        mine = digits[:, block.start : block.stop].repeat_interleave(terms.terms, 1)
        if terms.columns:
            for parameter, sums in enumerate(total):
                _add_matrix(sums, _as_bytes(left[:, parameter]), _as_bytes(right[:, parameter]), mine)
        else:
            for place, sums in enumerate(torch._int_mm(mine, _as_bytes(left).view(len(block), -1))):
                total.view(-1).add_(sums, alpha=_BASE**place)
    return total[:, : terms.rows, : max(terms.columns, 1)]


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
