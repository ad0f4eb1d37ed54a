"""A generation's members, made on demand. es/core/mirrored.py has those of sign noise."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from es.core.errors import InputError, first_line
from es.core.noise import signs, splitmix
from es.core.noise.philox import Key, Stream
from es.core.protocols import Team
from es.core.space.domains import Domain
from es.core.space.parameters import Space, working_dtype

_BLOCK_ELEMENTS = 2**19  # on a CPU, where they stay in the cache
_LARGE_BLOCK_ELEMENTS = 2**24
_PRODUCT_ROWS = 16  # With fewer, a matrix product spends its time on reading the matrix.
BUFFER_BYTES = 2**30  # the most that a chunk's noise may take when it is made at once
_NOTHING = torch.empty(0)
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32
Transform = Callable[[torch.Tensor], torch.Tensor]
# Less Gaussian noise is drawn once, for evaluation and update both. To keep more costs page faults.
_KEPT_BYTES = {"cpu": 2**25, "accelerator": 2**29}


class Factors(NamedTuple):
    """Member m of a matrix is `mean + left[m].T @ right[m]`. A tensor counts as the matrix [shape[0], rest]."""

    left: torch.Tensor  # [members, rank, rows], with sigma folded in
    right: torch.Tensor  # [members, rank, columns]

    def added_to(self, mean: torch.Tensor) -> torch.Tensor:
        """The members themselves, not yet rounded to half precision: [members, *mean.shape]."""
        return self.product().view(-1, *mean.shape).add_(mean.detach())

    def product(self) -> torch.Tensor:
        """[members, rows, columns]."""
        left, right = self.left.unsqueeze(-1), self.right.unsqueeze(-2)
        noise = left[:, 0] * right[:, 0]
        for term in range(1, left.shape[1]):
            noise.addcmul_(left[:, term], right[:, term])
        return noise


@dataclass(eq=False, repr=False)
class Population(ABC):
    """What `ask` returns. It holds seeds, not weights: a member is computed when it is read.

    `population[i]` and iteration give vectors if the strategy searches a vector, and else `state_dict(i)`.
    """

    space: Space
    size: int
    seed: int
    generation: int
    _: KW_ONLY
    confidence: float | None = None  # If given, a pair of members is scored only until one leads with this confidence.
    team: Team | None = None  # the workers that share its update
    is_mirrored = False  # whether members 2k and 2k + 1 lie on either side of the mean
    is_quantised = False  # whether members lie on levels of their own, which rounding must keep
    is_from_philox = False  # whether Gaussian noise and bits come from Philox. A journal's line may ask for that.
    keeps_mean = False  # whether it needs a copy of the mean, so that its members can be read after the update
    _draws = 1  # the random numbers that each searched number takes
    _fewest_rows = 2  # in a block

    def __post_init__(self) -> None:
        self.mean: list[torch.Tensor] | None = self.space.tensors  # After the update it is that copy, or None.
        self._thresholds = range(0), _NOTHING

    @cached_property
    def block_size(self) -> int:
        """How many whole members are best made at once, in whole pairs. An update's last bits may depend on it."""
        is_cached = self.space.tensors[0].is_cpu and not self.is_from_philox
        elements, fewest = (_BLOCK_ELEMENTS, self._fewest_rows) if is_cached else (_LARGE_BLOCK_ELEMENTS, 2)
        return max(fewest, elements // (self._draws * self.space.size) // 2 * 2)

    def members(self, parameter: int, span: range) -> torch.Tensor:
        """One searched tensor of consecutive members, in new memory: [len(span), *shape]."""
        if (tie := self.space.ties.get(parameter)) is not None:
            return tie.of(self.members(tie.owner, span))
        mean = self.space.tensors[parameter]
        values = self.rounded(self._unrounded(parameter, span), span, mean.dtype)
        if (row := self.space.padding_rows.get(parameter)) is not None:
            values[:, row] = mean.detach()[row]
        return values

    def alike(self, group: Sequence[int], member: int) -> list[torch.Tensor]:
        """One member's values of a whole group of the space's, or of one tensor."""
        return [self.members(parameter, range(member, member + 1))[0] for parameter in group]

    @abstractmethod
    def _unrounded(self, parameter: int, span: range) -> torch.Tensor:
        """The members as they are drawn, in new memory. They are float32 for a tensor of half precision."""

    def rounded(self, values: torch.Tensor, span: range, dtype: torch.dtype) -> torch.Tensor:
        """Some weights [len(span), ...] of the members `span`, in their parameter's type."""
        if values.dtype == dtype:
            return values
        if self.is_quantised or self.space.module is None:
            return values.to(dtype)
        return round_at_random(values, self.thresholds_of(span).to(values.device), dtype)

    def thresholds_of(self, span: range) -> torch.Tensor:
        """The random bits by which each member is rounded to half precision."""
        if self._thresholds[0] != span:
            drawn = draw_thresholds(self.seed, self.generation, span)
            self._thresholds = span, signs.upload(drawn, self.space.device)
        return self._thresholds[1]

    def factors(self, parameter: int, span: range) -> Factors | None:
        """The same members as low-rank changes to the mean, or None if they are not such."""
        if (tie := self.space.ties.get(parameter)) is not None:
            is_whole = tie.is_transpose and tuple(tie.shape) == self.space.tensors[tie.owner].shape[::-1]
            owners = self.factors(tie.owner, span) if is_whole else None
            return owners and Factors(owners.right, owners.left)
        factors = self._own_factors(parameter, span)
        if factors is not None and (row := self.space.padding_rows.get(parameter)) is not None:
            factors.left[..., row].zero_()
        return factors

    def _own_factors(self, parameter: int, span: range) -> Factors | None:
        """In new memory."""
        return None

    def focus(self, span: range) -> None:  # noqa: B027
        """A hint that only these members will be read for now, so that no others' noise need be made."""

    def has_buffers(self, members: int) -> bool:
        """Whether `buffers` can give a chunk of so many."""
        return False

    def buffers(self, span: range) -> list[torch.Tensor]:
        """A few tensors on the device, from which `on_buffers` computes these members."""
        raise NotImplementedError

    def on_buffers(self, buffers: Sequence[torch.Tensor]) -> Population:
        """One chunk, whose members follow whatever these tensors hold when they are computed."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self.size

    def state_dict(self, member: int) -> dict[str, torch.Tensor]:
        """The searched parameters of one member, by name. Tied parameters appear under their first name."""
        if not -len(self) <= operator.index(member) < len(self):
            raise IndexError(f"member {member} is not in a population of {len(self)}")
        start = operator.index(member) % len(self)
        return {name: self.members(i, range(start, start + 1))[0] for i, name in enumerate(self.space.names)}

    def __getitem__(self, member: int) -> Any:
        values = self.state_dict(member)
        return values if self.space.module is not None else self.space.export(values["x"])

    def __iter__(self) -> Iterator[Any]:
        if self.space.module is not None:
            yield from map(self.state_dict, range(len(self)))
            return
        for span in spans(range(self.size), self.block_size):
            yield from self.space.export(self.members(0, span))


class Candidates(Population):
    """Members that are given as the rows of a matrix [members, space.size]. No strategy need be behind them.

    The seed and the generation fix the loss's own randomness. With `thresholds` [members], members are rounded to half
    precision at random. A traced graph can take both tensors as inputs.
    """

    def __init__(
        self, space: Space, rows: torch.Tensor, seed: int, generation: int, thresholds: torch.Tensor | None = None
    ) -> None:
        super().__init__(space, len(rows), seed, generation)
        self.is_quantised = thresholds is None
        self._given_thresholds = _NOTHING if thresholds is None else thresholds
        self._rows, self._parts = rows, rows.split([tensor.numel() for tensor in space.tensors], 1)

    def has_buffers(self, members: int) -> bool:
        return self.is_quantised and 8 * members * self.space.size <= BUFFER_BYTES

    def buffers(self, span: range) -> list[torch.Tensor]:
        return [self._of(self._rows, span)]

    def on_buffers(self, buffers: Sequence[torch.Tensor]) -> Population:
        return Candidates(self.space, buffers[0], self.seed, self.generation)

    def _of(self, values: torch.Tensor, span: range) -> torch.Tensor:
        """A span as long as the population stands for all of it, since a trace serves chunks at any place."""
        return values if len(span) == len(self) else values[span.start : span.stop]

    def thresholds_of(self, span: range) -> torch.Tensor:
        return self._of(self._given_thresholds, span)

    def _unrounded(self, parameter: int, span: range) -> torch.Tensor:
        return _shaped_like(self.space.tensors[parameter], self._of(self._parts[parameter], span))


def _shaped_like(mean: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """From [members, mean.numel()] to [members, *mean.shape], in new memory."""
    values = rows.view(-1, *mean.shape)
    return values.to(mean.device, working_dtype(mean.dtype), copy=True, memory_format=torch.contiguous_format)


class FlatPopulation(Population):
    """Members that are made whole, as rows of all the searched numbers end to end.

    Rows are made in fixed blocks, so a member has the same bits whoever asks for it, and beside whichever others.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last_block = self._last_rows = range(0), _NOTHING

    @abstractmethod
    def _block(self, span: range) -> torch.Tensor:
        """[len(span), space.size], for one of `blocks()`, in new memory."""

    def blocks(self) -> list[range]:
        return spans(range(self.size), self.block_size)

    def _unrounded(self, parameter: int, span: range) -> torch.Tensor:
        like = self.space.tensors[parameter]
        if self.space.module is not None:
            return _shaped_like(like, self.rows(span)[:, self.space.places[parameter]])
        if len(span) == self.block_size and span.start % len(span) == 0:  # It is not kept, so it needs no copy.
            return self._new_block(span).to(like.dtype)
        return self._copied(span, like.dtype)

    def has_buffers(self, members: int) -> bool:
        return self.confidence is None and 8 * members * self.space.size <= BUFFER_BYTES

    def buffers(self, span: range) -> list[torch.Tensor]:
        return [self.rows(span), self.thresholds_of(span)]

    def on_buffers(self, buffers: Sequence[torch.Tensor]) -> Population:
        rows, thresholds = buffers
        return Candidates(self.space, rows, self.seed, self.generation, None if self.is_quantised else thresholds)

    def rows(self, span: range) -> torch.Tensor:
        """Consecutive members, for reading only: [len(span), space.size]."""
        if self._last_rows[0] != span:
            rows = self._rest_of_block(span)
            self._last_rows = span, rows if len(rows) == len(span) else self._copied(span, rows.dtype)
        return self._last_rows[1]

    def _copied(self, span: range, dtype: torch.dtype) -> torch.Tensor:
        """The same in new memory. Only one block is held at a time."""
        part = self._rest_of_block(span)
        if part.shape[0] == len(span):
            return part.clone() if part.dtype == dtype else part.to(dtype)
        rows, filled = part.new_empty(len(span), self.space.size, dtype=dtype), 0
        while filled < len(span):
            part = self._rest_of_block(span[filled:])
            rows[filled : filled + len(part)] = part
            filled += len(part)
        return rows

    def _rest_of_block(self, span: range) -> torch.Tensor:
        """Those members that lie in the same block as the first."""
        if span.start not in self._last_block[0]:
            start = span.start - span.start % self.block_size
            block = range(start, min(start + self.block_size, self.size))
            self._last_block = block, self._new_block(block)
        block, rows = self._last_block
        return rows if span == block else rows[span.start - block.start : span.stop - block.start]

    def _new_block(self, block: range) -> torch.Tensor:
        with self.space.without_autocast():
            return self._block(block)


def draw_thresholds(seed: int, generation: int, span: range) -> np.ndarray:
    """16 random bits for each member, as int32. A pair shares them."""
    first = span.start // 2
    words = Key(seed, Stream.ROUNDING, generation).words(first, (span.stop + 1) // 2 - first)
    return _top_bits(words).repeat(2)[span.start % 2 :][: len(span)]


def _top_bits(words: np.ndarray) -> np.ndarray:
    return (words >> np.uint64(48)).astype(np.int32)


def round_at_random(values: torch.Tensor, thresholds: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float32 [members, ...] to `dtype`: add each member's threshold to the bits that are dropped, and drop them.

    A bfloat16 weight of 1 has neighbours 0.004 and 0.008 away, so rounding to the nearest would lose a perturbation of
    0.001. Rounded at random, it reaches the neighbour for a share of the members, and is right on average.
    """
    dropped = _DROPPED_BITS[dtype]
    if dropped < 16:
        thresholds = thresholds >> (16 - dropped)
    bits = values.view(torch.int32) + thresholds.view(-1, *[1] * (values.ndim - 1))
    return bits.bitwise_and_(-1 << dropped).view(torch.float32).to(dtype)


def round_update(values: torch.Tensor, key: Key, first_row: int) -> torch.Tensor:
    """Some rows of a parameter, from float32 to bfloat16 at random, so that each is right on average.

    A tensor counts as the matrix [shape[0], rest]. Each column and then each row draws 16 bits, and a weight's
    threshold is the sum of its two, modulo 2^16. So thresholds are uniform and independent in pairs, which gives any
    weighted sum of the errors the variance that independent ones would, and the host draws few numbers.
    """
    columns = math.prod(values.shape[1:])
    rows = values.numel() // columns
    of_columns = signs.upload(_top_bits(key.words(0, columns)), values.device)
    of_rows = signs.upload(_top_bits(key.words(columns + first_row, rows)), values.device)
    thresholds = (of_rows.unsqueeze(1) + of_columns).bitwise_and_(2**16 - 1)
    bits = thresholds.view(values.shape).add_(values.view(torch.int32))
    return bits.bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


def spans(whole: range, size: int) -> list[range]:
    """Cut a range into pieces of `size`; the last may be shorter."""
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def as_losses(losses: Any, count: int) -> np.ndarray:
    try:
        if isinstance(losses, torch.Tensor):
            values = as_rows(losses.detach())
        elif isinstance(losses, np.ndarray):
            values = losses.astype(np.float64, casting="same_kind")
        else:
            values = np.array([loss if isinstance(loss, float) else _as_number(loss) for loss in losses], np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"losses must be one number a member: {first_line(error)}") from None
    if values.shape != (count,):
        raise InputError(f"expected {count} losses, one a member, but got shape {list(values.shape)}")
    return values


def as_rows(points: torch.Tensor) -> np.ndarray:
    return points.to("cpu", torch.float64).numpy()


def as_table(name: str, numbers: Any, count: int, width: int | None = None) -> np.ndarray:
    """float64 [count, width], in new memory. Without a `width`, there may be one number for each point, or any row."""
    try:
        is_plain = isinstance(numbers, np.ndarray) or (isinstance(numbers, list) and isinstance(numbers[0], np.ndarray))
        table = np.array(numbers if is_plain else tree_map_only(torch.Tensor, torch.Tensor.tolist, numbers))
        table = table.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise InputError(f"{name} must be a row of numbers for each point: {first_line(error)}") from None
    if table.shape[:1] != (count,) or table.ndim > 2 or (width and table.shape != (count, width)):
        raise InputError(f"{name} must have the shape [{count}, {width or 'any'}], not {list(table.shape)}")
    return table.reshape(count, -1)


def _as_number(loss: Any) -> float:
    return loss.item() if hasattr(loss, "item") else float(loss)


def philox_integers(key: Key, directions: range, count: int, device: torch.device) -> torch.Tensor:
    """Uniform int32: [directions, count]. A direction takes whole words."""
    return signs.upload(signs.draw(key, directions, 4 * count).view("<i4"), device)


@dataclass(eq=False, repr=False)
class GaussianPopulation(FlatPopulation):
    """Member i is `domain.to_points(centre + sigma * scale * shape(z_i))`, for standard normal z.

    If `mirrored`, members 2k and 2k + 1 take z_k and -z_k. `shape` is a linear map of rows, or None. It must hold its
    own references to the state that it reads, and the strategy must replace that state, not write to it.
    """

    domain: Domain
    centre: torch.Tensor
    sigma: float
    scale: torch.Tensor
    shape: Transform | None
    mirrored: bool
    given: tuple[torch.Tensor, torch.Tensor] | None = None  # the first members, which were not drawn, and their z
    choices: tuple[torch.Tensor, torch.Tensor] | None = None  # columns that are not Gaussian, and each member's values
    is_late: bool = False  # The given members are the strategy's own, from earlier generations.
    _kept: dict[range, torch.Tensor] = field(default_factory=dict)  # the z of each block

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last_shaped = range(0), _NOTHING
        self.is_mirrored = self.mirrored
        if self.mirrored:
            self.scale = torch.stack([self.scale, -self.scale])
        if self.shape is not None:
            self._fewest_rows = _PRODUCT_ROWS

    def _block(self, span: range) -> torch.Tensor:
        y = self.shaped(span)
        rows = torch.addcmul(self.centre, self.scale, y[:, None] if self.mirrored else y, value=self.sigma)
        rows = self.domain.to_points(rows.flatten(0, 1) if self.mirrored else rows)
        if self.choices is not None:
            rows[:, self.choices[0]] = self.choices[1][span.start : span.stop].to(rows)
        return rows if self.given is None else _overwritten(rows, self.given[0], span)

    @property
    def given_count(self) -> int:
        return 0 if self.given is None else len(self.given[0])

    def normals(self, block: range) -> torch.Tensor:
        """The z of one of `blocks()`, with a row for each member or pair. They must not be written to."""
        if len(block) == self.size and not self._kept:
            self._kept[block] = self._drawn(block)
        elif block not in self._kept:
            directions = self.size // 2 if self.mirrored else self.size
            if directions * self.centre.nbytes > _KEPT_BYTES["cpu" if self.centre.is_cpu else "accelerator"]:
                self._kept.clear()
            size = self.block_size
            at_once = size * max(1, splitmix.numbers_at_once(self.centre) // (size * self.space.size))
            members = range(self.size)[block.start - block.start % at_once :][:at_once]  # work for every thread
            parts = self._drawn(members).split(size // 2 if self.mirrored else size)
            self._kept.update(zip(spans(members, size), parts, strict=True))
        return self._kept[block]

    def _drawn(self, members: range) -> torch.Tensor:
        directions = range(members.start // 2, members.stop // 2) if self.mirrored else members
        if self.is_from_philox:
            key = Key(self.seed, Stream.GAUSSIANS, self.generation)
            integers = philox_integers(key, directions, len(self.centre), self.centre.device)
            return integers.double().add_(0.5).mul_(2.0**-31).erfinv_().mul_(math.sqrt(2)).to(self.centre.dtype)
        z = splitmix.normals(self.seed, self.generation, directions, self.centre)
        return z if self.given is None else _overwritten(z.clone(), self.given[1], members)

    def shaped(self, block: range) -> torch.Tensor:
        """The same for `shape(z)`. The product is dear, so the last one is kept."""
        if self.shape is None:
            return self.normals(block)
        if self._last_shaped[0] != block:
            self._last_shaped = block, self.shape(self.normals(block))
        return self._last_shaped[1]

    def moments(self, first: Any, second: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        """`sum of first[i] z_i` and `sum of second[i] z_i^2`, with one weight a member or pair."""
        first = torch.as_tensor(first).to(self.centre)
        second = None if second is None else torch.as_tensor(second).to(self.centre)
        wanted = len(self) // 2 if self.mirrored else len(self)
        if any(weights is not None and weights.shape != (wanted,) for weights in (first, second)):
            raise InputError(f"moments needs {wanted} weights, one for each member or, if they are mirrored, each pair")
        linear = torch.zeros_like(self.centre)
        square = torch.zeros_like(self.centre)
        start = 0
        for z in map(self.normals, self.blocks()):
            rows = slice(start, start := start + len(z))
            linear.addmv_(z.T, first[rows])
            if second is not None:
                square.addmv_(z.square().T, second[rows])
        return linear, square


def _overwritten(rows: torch.Tensor, first: torch.Tensor, span: range) -> torch.Tensor:
    """`rows` are the members `span`, and `first` replaces the population's first ones."""
    part = first[span.start : span.stop]
    rows[: len(part)] = part
    return rows
