"""Calling the user's loss so that its value depends on the weights and the batch, and on nothing else."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from es.core.batches import copy_of
from es.core.errors import InputError, TrainingError, first_line, is_out_of_memory
from es.core.generators import seeded
from es.core.interrupts import Uninterrupted
from es.core.noise.philox import Key, Stream
from es.core.observations import ObservationNorm, Tally
from es.core.population import Population
from es.core.protocols import Objective
from es.core.space.parameters import Space
from es.core.space.unperturbed import refresh_copies
from es.evaluation.module_state import ModuleState, StateKeeper
from es.evaluation.options import Options
from es.evaluation.precision import exact_cudnn

Reduce = Callable[[Any], torch.Tensor]  # from what a loss returned to what is kept of it


class Trials(Protocol):
    """A population, or probes."""

    @property
    def seed(self) -> int: ...

    @property
    def generation(self) -> int: ...


class OutOfMemory(TrainingError, torch.OutOfMemoryError, MemoryError):
    """It is also each of the errors that it may stand for, so that their handlers get it."""


class Calls:
    """A stretch of calls of the loss. `reset` undoes what one did to the module, and `rewind` to the generators."""

    def __init__(self, caller: Caller, reset: Callable[[], None], rewind: Callable[[], None]) -> None:
        self.tally = Tally(caller.space.parts())  # of the observations that are counted
        self.rewind = rewind
        self._caller = caller
        self._reset = reset

    def reset(self) -> None:
        self._reset()
        self.rewind()

    def fresh(self, batch: Any, subject: Any = None) -> Callable[[], Any]:
        """One call of the loss from a clean slate, on the module or else on the vector `subject`."""
        self.reset()
        subject = self._caller.space.module if subject is None else subject
        return partial(self._caller.objective, subject, copy_of(batch))


class Caller:
    """Each call starts from the same state of the module and the global generators, and gets a copy of the batch."""

    def __init__(
        self,
        space: Space,
        objective: Objective,
        options: Options,
        notify: Callable[[str], None],
        is_first: Callable[[], bool] = lambda: False,
    ) -> None:
        self.space = space
        self.objective = objective
        self.options = options
        self.notify = notify
        self.is_first = is_first  # whether this worker is the one that shows progress
        self.chunk_size = 1  # to be named if memory runs out
        self.min_chunks = 1  # that the default chunk size must make. It decides bits, so it is part of a run's state.
        self.in_float32 = False  # as in a plan
        self._keeper = StateKeeper(space)

    @property
    def autocasts(self) -> bool:
        return self.options.precision == "bfloat16" and not self.in_float32

    def tell_of_smaller_chunks(self, size: str) -> None:
        self.notify(
            f"to have work for {self.min_chunks} workers, a chunk has {size}. That moves the last bits: a new run gets "
            f"the same ones on any number of workers if its min_chunks is {self.min_chunks}"
        )

    @contextmanager
    def isolated(self, trials: Trials, autocast: bool = True) -> Iterator[Calls]:
        """At its end the module is as it was. Without `autocast` the calls run in the weights' own precision."""
        with Uninterrupted(may_hang=True) as signals, self._context(trials, autocast) as rewind:
            state: ModuleState | None = None

            def reset() -> None:
                nonlocal state
                signals.let_through()
                if state is None:  # Not before, since a compiled graph needs none.
                    state = self._keeper.save()
                else:
                    state.restore()

            try:
                yield Calls(self, reset, rewind)
            finally:
                if state is not None:
                    state.close()
            if state is not None:  # A call that failed may not have come to its writes.
                state.remember_constants()

    def advance_buffers(self, trials: Trials, batch: Any) -> None:
        """Let the mean weights update running statistics, if a module in training mode has buffers.

        Random generators that the module holds move on in the same way.
        """
        if self.has_running_state():
            with self._context(trials, autocast=True):
                self.objective(self.space.module, copy_of(batch))

    def has_running_state(self) -> bool:
        if self.space.module is None:
            return False
        changing = (part for part in self.space.parts() if part.training and part._buffers)
        return self._keeper.has_generators or any(not isinstance(part, ObservationNorm) for part in changing)

    @contextmanager
    def _context(self, trials: Trials, autocast: bool) -> Iterator[Callable[[], None]]:
        """Yields a function that rewinds the global generators."""
        device = self.space.device
        refresh_copies()
        torch.clear_autocast_cache()  # inside the caller's own autocast it would serve older weights
        generators = seeded(Key(trials.seed, Stream.LOSS, trials.generation), device)
        is_half = autocast and self.autocasts
        precision = torch.autocast(device.type, torch.bfloat16) if is_half else nullcontext()
        try:
            with torch.inference_mode(False), torch.no_grad(), exact_cudnn(device), precision, generators as rewind:
                yield rewind
        except Exception as error:
            if not is_out_of_memory(error) or isinstance(error, OutOfMemory):
                raise
            remedy = "the batch size"
            if self.chunk_size > 1:
                remedy = f"the chunk size, which is {self.chunk_size}, or {remedy}"
            raise OutOfMemory(f"out of memory in the loss ({first_line(error):.150}): lower {remedy}") from error

    def values(self, value: Any) -> torch.Tensor:
        """What a loss returned, as a vector."""
        if not isinstance(value, torch.Tensor):
            is_listed = isinstance(value, list) and all(isinstance(item, numbers.Real) for item in value)
            if not (is_listed or isinstance(value, numbers.Real | np.ndarray | np.bool_)):
                raise InputError(f"the loss must return a number, or one an example, not {type(value).__name__}")
            value = torch.tensor(np.array(value, np.float64))
        if value.numel() == 0 or value.is_complex():
            raise InputError(f"the loss returned {value.dtype} of shape {list(value.shape)}: it must hold real numbers")
        return value.detach().to(self.space.loss_dtype).reshape(-1)

    def mean(self, value: Any) -> torch.Tensor:
        return self.values(value).mean()

    def example_means(self, examples: int, value: Any) -> torch.Tensor:
        values = self.values(value)
        if len(values) % examples:
            raise InputError(f"to centre by example, the loss must give {examples} values, not {len(values)}")
        return values.view(examples, -1).mean(1)


class Backend(ABC):
    """Computes members' losses. One that `batches` may raise anything: a plain one then takes over."""

    batches: ClassVar[bool] = False

    def __init__(self, caller: Caller) -> None:
        self.caller = caller

    @classmethod
    @abstractmethod
    def suits(cls, caller: Caller) -> bool: ...

    @abstractmethod
    def plan(self, population: Population, batch: Any, wanted: int | None) -> int:
        """The chunk size. `wanted` is the user's."""

    def fault(self, population: Population, batch: Any, chunk_size: int) -> str | None:
        """How its losses are wrong for this plan, if they are. It is asked in every generation, so must remember."""
        return None

    def begin(self, population: Population, batch: Any, chunk_size: int) -> None:  # noqa: B027
        """Get ready for a generation. Every worker calls, whatever its share."""

    def state(self) -> list[str]:
        """What it has settled that decides the losses' bits, besides the plan."""
        return []

    def restore(self, state: list[str]) -> None:  # noqa: B027
        """The inverse of `state`."""

    def isolated(self, population: Population) -> AbstractContextManager[Calls]:
        """Around all the chunks of a share."""
        return self.caller.isolated(population)

    @abstractmethod
    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        """`reduce` of each member's loss: [len(span), ...], on any device."""
