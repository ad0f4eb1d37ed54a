"""`Evaluator`: batched evaluation on many workers, for candidates that any algorithm has chosen."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from es.core.batches import naming_a_lone_class, quick_fingerprint
from es.core.errors import InputError, TrainingError, first_line
from es.core.population import Candidates
from es.core.protocols import Loss
from es.distributed.transport import differing_ranks
from es.strategies.base import MAX_POPULATION, Strategy
from es.trainer import Trainer


class Evaluator:
    """Scores any weights for a module, in batches, alone or on every rank of an MPI job. The module is not changed.

    All workers must make the same calls, with the same candidates and batches. Only scores travel.

    Args:
        model: a module. A candidate is its parameters with `requires_grad`, end to end, in their own order.
        loss: as for `Trainer`. It may give one value or a dict of them.
        seed: of the loss's own random numbers. All candidates of a call get the same, and each call gets new ones.
        **options: those of `Trainer` that say how to evaluate: `comm`, `chunk_size`, `precision`, `audit`,
            `timeout`, `compile` and `min_chunks`.

    Attributes:
        size: the numbers in a candidate.
    """

    def __init__(self, model: nn.Module, loss: Loss, *, seed: int = 0, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"the first argument must be a torch module, not {type(model).__name__}")
        if of_updates := [name for name in ("centre", "share_update", "diagnose") if options.get(name)]:
            raise InputError(f"{of_updates[0]} is about a strategy's update, and an Evaluator makes none: leave it out")
        self._given = _Given(model, seed=seed, maximize=getattr(loss, "is_reward", False))
        self._space = self._given.space
        self._space.padding_rows = {}  # A strategy leaves them alone, but a candidate is taken as it is.
        self._scoring = _Scoring(self._given, loss, **options)
        self.size = self._space.size

    @property
    def rank(self) -> int:
        """This worker's number."""
        return self._scoring.rank

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return self._scoring.workers

    @property
    def env_steps(self) -> int:
        """The time steps of all episodes so far."""
        return self._scoring.engine.env_steps

    @property
    def is_reward(self) -> bool:
        """Whether the loss is known to be better when it is higher, as an episode's return is."""
        return self._given.maximize

    def vector(self) -> Tensor:
        """The module's own weights as a candidate: [size]."""
        return self._space.flat()

    def load(self, vector: Any) -> None:
        """Write a candidate [size] into the module."""
        self._space.assign_flat(self._rows(vector, 1))

    def __call__(self, vectors: Any, batch: Any = None) -> Any:
        """Score candidates [candidates, size] on `batch`, which the loss gets as its second argument.

        Returns:
            Each candidate's mean loss [candidates], or a dict of those if the loss has names or measures. They are
            the same on every worker: tensors on the host if `vectors` is a tensor, and else NumPy arrays.
        """
        self._given.rows = self._rows(vectors, 2)
        with naming_a_lone_class(batch):
            scores = self._scoring.scores(batch)
        self._given.rows, self._given.generation = torch.empty(0), self._given.generation + 1
        found = {name: torch.tensor(a) if isinstance(vectors, Tensor) else a.copy() for name, a in scores.items()}
        return found if self._scoring.has_names else next(iter(found.values()))

    def _rows(self, vectors: Any, axes: int) -> Tensor:
        wanted = f"[candidates, {self.size}]" if axes == 2 else f"[{self.size}]"
        try:  # A subclass, such as EvoTorch's read-only tensor, would spread to all that is computed from it.
            rows = vectors.as_subclass(Tensor) if isinstance(vectors, Tensor) else torch.tensor(np.asarray(vectors))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the weights must be numbers of shape {wanted}: {first_line(error)}") from None
        if rows.ndim != axes or rows.shape[-1] != self.size or not len(rows) or rows.is_complex():
            raise InputError(f"the weights must be real numbers of shape {wanted}, not {list(rows.shape)}")
        if axes == 2 and len(rows) > MAX_POPULATION:
            raise InputError(f"a call takes at most {MAX_POPULATION:,} candidates, not {len(rows):,}")
        return rows.detach().to(self._space.device, self._space.loss_dtype).contiguous()


class _Given(Strategy[Candidates]):
    """Stands for the caller's algorithm, so that a trainer can do the evaluating."""

    rows = torch.empty(0)

    def _sample(self) -> Candidates:
        return Candidates(self.space, self.rows, self.seed, self.generation)

    def _update(self, population: Candidates, costs: np.ndarray) -> None:
        raise AssertionError("an evaluator tells nothing")


class _Scoring(Trainer):
    """The half of a step that comes before the update."""

    strategy: _Given
    _plans: dict[int, Any] | None = None  # by the order of the number of candidates, as a chunk's size depends on it
    _order = 0

    @property
    def has_names(self) -> bool:
        return bool(self._caller.names or self.engine.measures())

    def scores(self, batch: Any) -> dict[str, np.ndarray]:
        self._check_candidates()
        self._switch_plan(len(self.strategy.rows).bit_length())
        candidates = self.strategy.ask()
        gathered = self._gathered(candidates, batch)[1]
        losses = self.engine.settle(candidates, ..., gathered._replace(observed=None))  # No statistics move.
        name = (self._caller.names or ["return" if self.strategy.maximize else "loss"])[0]
        return {name: losses} | self.engine.measures()

    def _check_candidates(self) -> None:
        if self.workers == 1:
            return
        checksums = self._transport.gather(np.int64(quick_fingerprint(self.strategy.rows)).tobytes())
        if ranks := differing_ranks(np.frombuffer(checksums, np.int64)):
            raise TrainingError(
                f"the candidates differ between workers {ranks}. Every worker must run the same search: give it the "
                "same seed, threads and kind of hardware on all"
            )

    def _switch_plan(self, order: int) -> None:
        if order != self._order:
            self._plans = (self._plans or {}) | {self._order: self.engine.state_dict()}
            in_float32 = self._caller.in_float32
            self.engine.load_state_dict(self._plans.get(order, self._plans[0]))
            self._order, self._caller.in_float32 = order, in_float32
