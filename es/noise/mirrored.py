"""Members of sign noise, mirrored unless asked otherwise, and the exact weighted sum of their directions."""

from __future__ import annotations

import math

import numpy as np
import torch

from es.errors import InputError
from es.noise import rounding, signs
from es.noise.philox import Key, Stream
from es.noise.population import Factors, Population, spans
from es.space.parameters import Rows, Space, working_dtype

EXACT_LIMIT = 2**24  # float32 holds every integer up to here
_BLOCK_ELEMENTS = {"cpu": 2**20, "accelerator": 2**26}  # signs unpacked at once in an update
_KEPT_ELEMENTS = 2**24
_FLIPS = np.array([0x00, 0xFF], np.uint8).reshape(2, 1, 1)


class MirroredPopulation(Population):
    """Members 2k and 2k + 1 are `mean + sigma * direction k` and `mean - sigma * direction k`.
    Without `pairs`, member k is `mean + sigma * direction k`.

    With a `rank`, a direction of a matrix is `sum of rank terms a b^T / sqrt(rank)`, and its bytes are those of
    a, b, a, b and so on. Vectors, and all tensors if `rank` is None, take one sign an element.
    Low-rank members are from Sarkar et al. 2025 (EGGROLL); we use signs where they use Gaussians.
    """

    def __init__(
        self, space: Space, size: int, seed: int, generation: int, sigma: float, rank: int | None, pairs: bool = True
    ) -> None:
        super().__init__(space, size, seed, generation)
        self.sigma = sigma
        self._rank, self._pairs = rank, pairs
        self._means: list[torch.Tensor] | None = space.tensors

    def _unrounded(self, parameter: int, span: range) -> torch.Tensor:
        if self._means is None:
            raise InputError(
                f"the mean has moved on, and over {_KEPT_ELEMENTS:,} parameters no copy of the old one is kept: "
                "read members before tell()"
            )
        mean = self._means[parameter].detach()
        if (factors := self.factors(parameter, span)) is not None:
            return factors.added_to(mean)
        packed, _ = self._mirrored(parameter, span)
        noise = signs.unpack(packed[:, 0], mean.numel(), working_dtype(mean.dtype), mean.device, self.sigma)
        return noise.contiguous().view(-1, *mean.shape).add_(mean)

    def factors(self, parameter: int, span: range) -> Factors | None:
        if (tie := self.space.ties.get(parameter)) is not None:
            owner = self.space.tensors[tie.owner]
            is_whole = tie.is_transpose and tuple(tie.shape) == owner.shape[::-1]
            factors = self.factors(tie.owner, span) if is_whole else None
            return factors and Factors(factors.right, factors.left)
        terms, rows, columns = self._shape(parameter)
        if not columns:
            return None
        mean = self.space.tensors[parameter]
        dtype = working_dtype(mean.dtype)
        left, right = self._mirrored(parameter, span)
        factors = Factors(
            signs.unpack(left, rows, dtype, mean.device, self.sigma / math.sqrt(terms)),
            signs.unpack(right, columns, dtype, mean.device),
        )
        if (row := self.space.padding_rows.get(parameter)) is not None:
            factors.left[..., row].zero_()
        return factors

    def combine(self, parameter: int, weights: np.ndarray, scale: float, part: Rows = ...) -> torch.Tensor:
        """`scale * sum of weights[k] * direction k`, for the rows `part`, which start at a multiple of 8.

        If they are integers whose magnitudes times the rank sum to less than EXACT_LIMIT, every partial sum is an
        integer that float32 holds. The order of summation cannot matter then, and any hardware gives the same bits.
        """
        mean = self.space.tensors[parameter]
        if parameter in self.space.ties:
            return torch.zeros_like(mean.detach()[part], dtype=working_dtype(mean.dtype))
        device, dtype = mean.device, _exact_dtype(mean.device)
        terms, rows, columns = self._shape(parameter)
        shape, first = mean.detach()[part].shape, 0
        if isinstance(part, slice):
            first, rows = part.start * rows // len(mean), shape[0] * rows // len(mean)
        budget = _BLOCK_ELEMENTS["cpu" if device.type == "cpu" else "accelerator"]
        total = torch.zeros(rows, max(columns, 1), dtype=dtype, device=device)
        for block in spans(range(len(weights)), max(1, budget // (terms * (rows + columns)))):
            weight = signs.upload(weights[block.start : block.stop], device).to(dtype)
            left, right = self._packed(parameter, block)
            a = signs.unpack(left[..., first // 8 : signs.packed_size(first + rows)], rows, dtype, device)
            if columns:  # In-place products are out of autocast's reach.
                b = signs.unpack(right, columns, dtype, device)
                total.addmm_(a.mul_(weight[:, None, None]).flatten(0, 1).T, b.flatten(0, 1))
            else:
                total.view(-1).addmv_(a[:, 0].T, weight)
        total = total.to(working_dtype(mean.dtype)).mul_(scale / math.sqrt(terms)).view(shape)
        if (row := self.space.padding_rows.get(parameter)) is not None:
            row -= part.start if isinstance(part, slice) else 0
            if 0 <= row < len(total):
                total[row].zero_()
        return total

    def detach(self) -> None:
        small = self.space.size <= _KEPT_ELEMENTS
        self._means = list(self.space.snapshot().values()) if small else None

    def attach(self) -> None:
        self._means = self.space.tensors

    def _shape(self, parameter: int) -> tuple[int, int, int]:
        """Terms, and the signs in each term's a and b. Dense noise is one term with no b."""
        mean = self.space.tensors[parameter]
        if self._rank is None or mean.ndim < 2:
            return 1, mean.numel(), 0
        return self._rank, mean.shape[0], mean.numel() // mean.shape[0]

    def _packed(self, parameter: int, pairs: range) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of a and of b: [pairs, terms, bytes] each."""
        terms, rows, columns = self._shape(parameter)
        split, rest = signs.packed_size(rows), signs.packed_size(columns)
        key = Key(self.seed, Stream.SIGNS, self.generation, parameter)
        packed = signs.draw(key, pairs, terms * (split + rest)).reshape(len(pairs), terms, split + rest)
        return packed[..., :split], packed[..., split:]

    def _mirrored(self, parameter: int, span: range) -> tuple[np.ndarray, np.ndarray]:
        """The same for members: each odd one has its pair's a with every sign flipped."""
        if not self._pairs:
            return self._packed(parameter, span)
        left, right = self._packed(parameter, range(span.start // 2, (span.stop + 1) // 2))
        wanted = slice(span.start % 2, span.start % 2 + len(span))
        left = (left[:, None] ^ _FLIPS).reshape(-1, *left.shape[1:])
        return left[wanted], right.repeat(2, axis=0)[wanted]


def _exact_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if rounding.rounds_products(device) else torch.float32
