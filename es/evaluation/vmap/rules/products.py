"""Matrix products and look-ups: `x (W + a^T b)^T = x W^T + (x b^T) a`, with one `x W^T` for all members.

Products with a stack of matrices are cases of `einsum`, where the input meets the noise's two factors in turn.
In a stack [experts, in, out], expert e changes by `a[e] * B`, and each member has a whole matrix B. So there the noise
costs `rank` more products of full size, unless all experts read the same input or their outputs are summed, when it
costs as much as `rank` more experts. Where experts have many rows each, it is cheaper to copy them: one at a time,
unless the stack is small beside its input.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.population import Factors
from es.evaluation import onednn
from es.evaluation.precision import HALVES, is_autocasting
from es.evaluation.vmap.chunk import Chunk, Outer, outside_vmap, own_axes

_ROWS_TO_COPY = 32  # From so many rows a matrix, times the rank, a second product costs more than a copy of it.
_SMALL_STACK = 4  # Up to so many times its input's size, a stack is copied whole, which spares a pass over the output.


def _project(chunk: Chunk, input: Tensor, weight: Tensor, factors: Factors, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for every member. `weight` is the mean, [out, in]."""
    x, batched = chunk.physical(input)
    offset, offset_varies = (None, False) if bias is None else chunk.physical(bias)
    *rows, width = input.shape
    left, right = factors
    with outside_vmap():
        count = math.prod(rows)
        x = x.reshape(chunk.size, count, width) if batched else x.reshape(count, width)
        shared = (onednn.linear if onednn.pays(x, weight) else F.linear)(x, weight)
        chunk.count_product(weight, count)
        if shared.dtype != left.dtype:
            left = left.to(shared.dtype)
        rank = left.shape[1]
        if chunk.is_traced and rank == 1 and (batched or count == 1):  # A compiler fuses this with what makes x or b.
            along = (x * right).sum(2, keepdim=True).to(shared.dtype)
        else:
            right = right if right.dtype == x.dtype else right.to(x.dtype)
            along = (torch.bmm(right, x.mT) if batched else F.linear(right, x)).mT  # [members, rows, rank]
        if rank > 1:
            out = torch.baddbmm(shared, along, left)
        elif batched:
            out = shared.addcmul_(along, left)
        else:
            out = torch.addcmul(shared, along, left)
        if offset is not None:
            out.add_(offset.unsqueeze(1) if offset_varies else offset)
        out = out.view(chunk.size, *rows, weight.shape[0])
    return chunk.hidden(out)


def _matrix_factors(chunk: Chunk, weight: Any) -> Factors | None:
    return chunk.factors(weight) if chunk.is_searched(weight) and weight.ndim == 2 else None


def _frozen_linear(chunk: Chunk, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """For a weight that all members share, as an adapter's base has."""
    if chunk.varies(weight) or not chunk.varies(input) or type(weight) not in (Tensor, torch.nn.Parameter):
        return NotImplemented
    x, _ = chunk.physical(input)
    if not onednn.pays(x, weight) or (bias is not None and bias.ndim != 1):
        return NotImplemented
    return _with_offset(chunk, chunk.hidden(onednn.linear(x, weight)), bias)


def linear(chunk: Chunk, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or not input.ndim or input.shape[-1] != weight.shape[1]:
        return NotImplemented
    if not chunk.is_searched(weight):
        return _frozen_linear(chunk, input, weight, bias)
    if (factors := chunk.factors(weight)) is None:
        return _with_offset(chunk, einsum(chunk, "...i,oi->...o", input, weight), bias)
    if bias is None or bias.ndim == 1:
        return _project(chunk, input, weight, factors, bias)
    return _project(chunk, input, weight, factors) + chunk.substitute(bias)


def matmul(chunk: Chunk, input: Any, other: Any, *more: Any, **unusual: Any) -> Any:
    if more or unusual or not (chunk.is_searched(input) or chunk.is_searched(other)):
        return NotImplemented
    if not all(isinstance(operand, Tensor) and operand.ndim for operand in (input, other)):
        return NotImplemented
    rows = "i" if input.ndim > 1 else ""
    columns = "k" if other.ndim > 1 else ""
    if input.shape[-1] != other.shape[-1 - len(columns)]:  # einsum would stretch a size of 1
        return NotImplemented
    if (factors := _matrix_factors(chunk, other)) is not None:
        return _project(chunk, input, other.T, Factors(factors.right, factors.left))
    if (factors := _matrix_factors(chunk, input)) is not None:
        if not columns:
            return _project(chunk, other, input, factors)
        return _project(chunk, chunk.substitute(other).mT, input, factors).mT.contiguous()
    return einsum(chunk, f"...{rows}j,...j{columns}->...{rows}{columns}", input, other)


def fixed_matmul(dimensions: tuple[int, int], chunk: Chunk, input: Tensor, *more: Any, **named: Any) -> Any:
    """`mv`, `mm` and `bmm` are `matmul` on operands with these numbers of dimensions, and do not broadcast."""
    other, *unusual = *more, *named.values()
    if unusual or (input.ndim, other.ndim) != dimensions or input.shape[:-2] != other.shape[:-2]:
        return NotImplemented
    return matmul(chunk, input, other)


def addmm(chunk: Chunk, input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **named: Any) -> Any:
    beta, alpha = named.pop("beta", 1), named.pop("alpha", 1)
    is_a_layer = beta == alpha == 1 and input.ndim == 1 and not (more or named)
    if is_a_layer and (factors := _matrix_factors(chunk, mat2)) is not None:
        return _project(chunk, mat1, mat2.T, Factors(factors.right, factors.left), input)
    if (product := fixed_matmul((2, 2), chunk, mat1, mat2, *more, **named)) is NotImplemented:
        return NotImplemented
    return alpha * product + beta * chunk.substitute(input) if beta else alpha * product


def baddbmm(chunk: Chunk, input: Tensor, batch1: Tensor, batch2: Tensor, *more: Any, **unusual: Any) -> Any:
    return _with_offset(chunk, fixed_matmul((3, 3), chunk, batch1, batch2, *more, **unusual), input)


def _with_offset(chunk: Chunk, product: Any, offset: Tensor | None) -> Any:
    return product if product is NotImplemented or offset is None else product.add_(chunk.substitute(offset))


def embedding(
    chunk: Chunk,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *gradient_options: Any,
    **named_gradient_options: Any,
) -> Any:
    """A padding row needs no care here: its factor is 0."""
    if max_norm is not None or (factors := _matrix_factors(chunk, weight)) is None:
        return NotImplemented
    tokens, batched = chunk.physical(input)
    tokens = tokens.reshape(chunk.size if batched else 1, input.numel())
    shared = torch.embedding(weight, tokens)  # [members or 1, tokens, width]
    picked = factors.left.gather(2, tokens.long().unsqueeze(1).expand(*factors.left.shape[:2], -1))
    out = shared.to(picked.dtype)
    for term in range(picked.shape[1]):
        out = torch.addcmul(out, picked[:, term, :, None], factors.right[:, term, None])
    return chunk.hidden(chunk.rounded(out, weight.dtype).view(chunk.size, *input.shape, weight.shape[1]))


class _Term(NamedTuple):
    """A physical tensor, and a letter for each of its axes."""

    values: Tensor
    labels: str


def _einsum(first: _Term, second: _Term, labels: str) -> _Term:
    """Of `labels`, the result has those that either operand has."""
    labels = "".join(label for label in labels if label in first.labels + second.labels)
    return _Term(torch.einsum(f"{first.labels},{second.labels}->{labels}", first.values, second.values), labels)


def _broadcast(term: _Term, labels: str) -> Tensor:
    """With its axes in the order of `labels`, and one of size 1 for each label that it lacks."""
    order = [term.labels.index(label) for label in labels if label in term.labels]
    return term.values.permute(order)[tuple(slice(None) if label in term.labels else None for label in labels)]


def _unexpanded(factor: Tensor, front: str, labels: str, dtype: torch.dtype) -> _Term:
    axes = own_axes(factor)
    keys = [slice(None) if axis in axes else 0 for axis in range(len(labels))]
    return _Term(factor[:, :, *keys].to(dtype), front + "".join(labels[axis] for axis in axes))


def _low_rank(x: _Term, mean: _Term, noise: Outer, output: str, member: str, rank: str) -> Tensor:
    """[members, *output], contiguous."""
    shared = _einsum(x, mean, member + output)
    first = _unexpanded(noise.right, member + rank, mean.labels, x.values.dtype)
    second = _unexpanded(noise.left, member + rank, mean.labels, x.values.dtype)
    if second.labels[2:] and not set(second.labels) & set(output):  # It is summed away, which shrinks the input.
        first, second = second, first
    kept = "".join(dict.fromkeys(member + rank + output + second.labels))
    along = _einsum(x, first, kept)
    out = _broadcast(shared, member + output)
    if set(second.labels[2:]) - set(output):
        change = _broadcast(_einsum(along, second, member + output), member + output)
        return (out + change).contiguous()
    alongs = _broadcast(along, rank + member + output).to(out.dtype)
    spreads = _broadcast(second, rank + member + output).to(out.dtype)
    out = torch.addcmul(out, alongs[0], spreads[0])
    for term in range(1, len(alongs)):
        out.addcmul_(alongs[term], spreads[term])
    return out.contiguous()


def _expert_by_expert(x: _Term, mean: _Term, noise: Outer, output: str, member: str) -> Tensor:
    """The same from a copy of one expert's members at a time, with no second product."""
    (axis,) = own_axes(noise.left)
    expert = mean.labels[axis]
    inputs = x.values.unbind(x.labels.index(expert))
    results = []
    for index, rows in enumerate(inputs):
        change = Outer(noise.left.select(2 + axis, index), noise.right.select(2 + axis, index))
        members = change.added_to(mean.values.select(axis, index)).to(mean.values.dtype)
        weights = _Term(members, member + mean.labels.replace(expert, ""))
        product = _einsum(_Term(rows, x.labels.replace(expert, "")), weights, member + output)
        results.append(product.values)
    return torch.stack(results, 1 + output.index(expert))


def _contract(chunk: Chunk, input: Tensor, weight: Tensor, inputs: str, weights: str, output: str) -> Any:
    """`einsum(f"{inputs},{weights}->{output}", input, weight)` for every member."""
    noise = chunk.outer(weight)
    spare = [letter for letter in string.ascii_letters if letter not in inputs + weights]
    if noise is None or len(set(weights)) < len(weights) or len(spare) < 2 or 0 in (input.numel(), weight.numel()):
        return NotImplemented
    member, rank = spare[:2]
    sizes = dict(zip(inputs, input.shape, strict=True))
    rows = math.prod(size for label, size in sizes.items() if label not in weights)
    experts = [weights[axis] for axis in own_axes(noise.left)]
    # Half precision would round the noise away in a copy, where a product keeps it.
    copy_pays = rows * noise.left.shape[1] >= _ROWS_TO_COPY and weight.dtype not in HALVES and not is_autocasting()
    copy_pays &= len(own_axes(noise.right)) > 1
    if copy_pays and not experts:
        return NotImplemented
    data, batched = chunk.physical(input)
    x = _Term(data, member + inputs if batched else inputs)
    mean = _Term(weight, weights)
    copy_pays = copy_pays and _has_own_rows(x, mean, experts[0], output)
    if copy_pays and weight.numel() <= _SMALL_STACK * input.numel():
        members, _ = chunk.physical(weight, wanted=True)
        product = _einsum(x, _Term(members, member + weights), member + output)
        return chunk.hidden(product.values.contiguous())
    chunk.count_product(weight, rows)
    with outside_vmap():
        for factor in noise:
            chunk.count_temporary(_unexpanded(factor, member + rank, weights, factor.dtype).values)
        if copy_pays:
            out = _expert_by_expert(x, mean, noise, output, member)
        else:
            out = _low_rank(x, mean, noise, output, member, rank)
    return chunk.hidden(out)


def _has_own_rows(x: _Term, mean: _Term, expert: str, output: str) -> bool:
    """Whether each expert has an input and an output of its own."""
    if x.labels.count(expert) != 1 or expert not in output:
        return False
    return x.values.shape[x.labels.index(expert)] == mean.values.shape[mean.labels.index(expert)]


def einsum(chunk: Chunk, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2 or not any(map(chunk.is_searched, operands)):
        return NotImplemented
    if (labels := _spelled_out(equation, [operand.ndim for operand in operands])) is None:
        return NotImplemented
    (first, second), (firsts, seconds, output) = operands, labels
    # Either operand may be the weight. If both are searched, the smaller is taken for the input.
    orders = [(first, second, firsts, seconds), (second, first, seconds, firsts)]
    for order in sorted(orders, key=lambda order: order[0].numel()):
        if (result := _contract(chunk, *order, output)) is not NotImplemented:
            return result
    return NotImplemented


def _spelled_out(equation: str, dimensions: list[int]) -> tuple[str, str, str] | None:
    """The labels of two operands and of the output, with letters for any ellipsis. None if torch would refuse them."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2:
        return None
    if not arrow:
        output = "..." + "".join(letter for letter in sorted(string.ascii_letters) if given.count(letter) == 1)
    unnamed = [count - len(term.replace("...", "")) for term, count in zip(terms, dimensions, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(*unnamed, 0)]
    first, second = (
        term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, unnamed, strict=True)
    )
    output = output.replace("...", spare)
    if [len(first), len(second)] != dimensions or len(set(output)) < len(output):
        return None
    if not set(output) <= set(first + second) <= set(string.ascii_letters):
        return None
    return first, second, output


RULES: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    F.embedding: embedding,
    torch.einsum: einsum,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), matmul),
    **dict.fromkeys((torch.mv, Tensor.mv), partial(fixed_matmul, (2, 1))),
    **dict.fromkeys((torch.mm, Tensor.mm), partial(fixed_matmul, (2, 2))),
    **dict.fromkeys((torch.bmm, Tensor.bmm), partial(fixed_matmul, (3, 3))),
    **dict.fromkeys((torch.addmm, Tensor.addmm), addmm),
    **dict.fromkeys((torch.baddbmm, Tensor.baddbmm), baddbmm),
}
