"""Calling the user's loss so that its value depends on the weights and the batch, and on nothing else."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from es.core.batches import copy_of
from es.core.errors import InputError, TrainingError, first_line, is_out_of_memory
from es.core.members import refresh_copies
from es.core.noise.philox import Key, Stream
from es.core.observations import ObservationNorm, Tally
from es.core.protocols import Objective, Options, loss_name
from es.core.scopes import Uninterrupted, seeded
from es.core.space.parameters import Space
from es.evaluation.module_state import ModuleState
from es.evaluation.precision import exact_cudnn

T = TypeVar("T")
Reduce = Callable[[torch.Tensor], torch.Tensor]  # from [..., values] of a loss to a new tensor, which is kept


class Seeded(Protocol):
    """A population, or probes. Its seed and generation decide the loss's random numbers."""

    seed: int
    generation: int


class OutOfMemory(TrainingError, torch.OutOfMemoryError, MemoryError):
    """It is also each of the errors that it may stand for, so that their handlers get it."""


def outcome(attempt: Callable[[], T]) -> T | Exception:
    """What a fast path gives, or its error. Lack of memory is raised, as no choice of a path may depend on it."""
    try:
        return attempt()
    except Exception as error:
        if isinstance(error, TrainingError) or is_out_of_memory(error):
            raise
        return error


class Calls:
    """A series of calls of the loss, which all start from the same state of the module and of the global generators."""

    def __init__(self, caller: Caller, rewind: Callable[[], None], signals: Uninterrupted) -> None:
        self.caller = caller
        self.tally = Tally(caller.space.parts())  # of the observations that are counted
        self.rewind = rewind  # undoes what a call did to the global generators
        self.state: ModuleState | None = None  # saved before the first call, since a compiled graph needs none
        self._signals = signals

    def reset(self) -> None:
        """Undo all that the last call did. A Ctrl-C that came during it takes effect here."""
        self._signals.let_through()
        if self.state is None:
            space, last = self.caller.space, self.caller.closed_state
            self.caller.closed_state = None  # A series within this one needs a state of its own.
            self.state = ModuleState(space, {}) if last is None else last.renewed(space)
            self.caller.has_generators |= self.state.has_generators
        else:
            self.state.restore()
        self.rewind()

    def fresh(self, batch: Any, vector: Any = None) -> partial[Any]:
        """The next call, on a copy of the batch. The loss gets the module, or else the searched `vector`."""
        self.reset()
        return partial(self.caller.objective, self.caller.space.module if vector is None else vector, copy_of(batch))


class Caller:
    """A loss, with the weights that it is called on and the options of the run."""

    def __init__(
        self,
        space: Space,
        objective: Objective,
        options: Options,
        notify: Callable[[str], None],
        is_first: Callable[[], bool] = lambda: False,
        workers: Callable[[], int] = lambda: 1,
    ) -> None:
        self.space = space
        self.objective = objective
        self.options = options
        self.notify = notify
        self.is_first = is_first  # whether this worker is the one that shows progress
        self.workers = workers  # how many there are now
        self.chunk_size = 1  # to be named if memory runs out
        self.min_chunks = 1  # that the default chunk size must make. It decides bits, so it is part of a run's state.
        self.in_float32 = False  # as in a plan
        self.closed_state: ModuleState | None = None  # that of the last series of calls
        self.names: list[str] | None = None  # of the loss's values, the loss first. None before its first call.
        self.has_generators = False  # whether the module holds a random generator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"closed_state": None}  # It watches the original module.

    @property
    def autocasts(self) -> bool:
        return self.options.precision == "bfloat16" and not self.in_float32

    def tell_of_smaller_chunks(self, size: str) -> None:
        self.notify(
            f"to have work for {self.min_chunks} workers, a chunk has {size}. That moves the last bits: a new run gets "
            f"the same ones on any number of workers if its min_chunks is {self.min_chunks}"
        )

    @contextmanager
    def isolated(self, trials: Seeded, autocast: bool = True) -> Iterator[Calls]:
        """At its end the module is as it was. Without `autocast` the calls run in the weights' own precision."""
        with Uninterrupted(may_hang=True) as signals, self._context(trials, autocast) as rewind:
            calls = Calls(self, rewind, signals)
            try:
                yield calls
            finally:
                if calls.state is not None:
                    calls.state.close()
            if calls.state is not None:  # Not after an error, as that call may not have come to its writes.
                self.closed_state = calls.state

    def advance_buffers(self, trials: Seeded, batch: Any) -> None:
        """Call the loss on the mean weights, so that the module's running statistics and random generators move on."""
        if self.has_running_state():
            with self._context(trials, autocast=True):
                self.objective(self.space.module, copy_of(batch))

    def has_running_state(self) -> bool:
        """Whether the module holds a random generator, or has a part in training mode that has buffers."""
        changing = (part for part in self.space.parts() if part.training and part._buffers)
        return self.has_generators or any(not isinstance(part, ObservationNorm) for part in changing)

    @contextmanager
    def _context(self, trials: Seeded, autocast: bool) -> Iterator[Callable[[], None]]:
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

    @property
    def further_names(self) -> list[str]:
        return (self.names or [])[1:]

    def values(self, returned: Any) -> torch.Tensor:
        """What a loss returned, as a vector: the loss's own values, and then the mean for each of `further_names`."""
        names = list(dict.fromkeys([loss_name(returned), *returned])) if isinstance(returned, Mapping) else []
        if self.names is None:
            self.names = names
        if sorted(names) != sorted(self.names):
            raise InputError(f"the loss must always return the same names, but gave {self.names} and then {names}")
        if not names:
            return self.vector(returned)
        loss, *further = (self.vector(returned[name], f"for {name!r}, the loss") for name in self.names)
        return torch.cat([loss, *(part.mean(0, keepdim=True).to(loss.device) for part in further)])

    def vector(self, value: Any, source: str = "the loss") -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            is_listed = isinstance(value, list) and all(isinstance(item, numbers.Real) for item in value)
            if not (is_listed or isinstance(value, numbers.Real | np.ndarray | np.bool_)):
                raise InputError(f"{source} must return a number, or one an example, not {type(value).__name__}")
            value = torch.tensor(np.array(value, np.float64))
        if value.numel() == 0 or value.is_complex():
            raise InputError(f"{source} returned {value.dtype} of shape {list(value.shape)}: it must hold real numbers")
        return value.detach().to(self.space.loss_dtype).reshape(-1)

    @staticmethod
    def mean(values: torch.Tensor) -> torch.Tensor:
        return values.mean(-1)

    @staticmethod
    def example_means(examples: int, values: torch.Tensor) -> torch.Tensor:
        if values.shape[-1] % examples:
            raise InputError(f"to centre by example, the loss must give {examples} values, not {values.shape[-1]}")
        return values.unflatten(-1, (examples, -1)).mean(-1)
