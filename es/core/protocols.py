"""What a generation passes through: the objective, the engine that makes work of it, and that work's results.

`Trainer.step` knows these, and nothing that implements them. This file imports no torch, so that a launcher can use a
transport without waiting for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from es.core.errors import InputError, check_choice, check_flag, check_integer, check_number

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Loss = Callable[[Any, Any], Any]
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class Options:
    """How a `Trainer` evaluates. Its docstring explains each."""

    chunk_size: int | None = None
    precision: str = "float32"
    centre: bool = False
    audit: float = 0.0
    compile: bool = False
    min_chunks: int | None = None
    share_update: bool | None = None
    diagnose: bool = False

    def __post_init__(self) -> None:
        for name in ("chunk_size", "min_chunks"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, 1))
        for name in ("compile", "diagnose"):
            object.__setattr__(self, name, check_flag(name, getattr(self, name)))
        if self.share_update is not None:
            object.__setattr__(self, "share_update", check_flag("share_update", self.share_update))
        check_choice("precision", self.precision, PRECISIONS)
        if check_number("audit", self.audit, zero=True) > 1:
            raise InputError(f"audit is a share of the chunks, from 0 to 1, not {self.audit}")


class StepContext(NamedTuple):
    """The step for which a batch is prepared."""

    seed: int
    step: int
    is_probed: bool = False  # Layers' outputs are perturbed, so each example must have rows of its own in them.
    autocast: bool = False  # The loss will run under autocast to bfloat16.


class Shortened(NamedTuple):
    """Cheaper batches, on which an objective reads the weights as it does on a whole one. It may give any numbers."""

    for_sizing: Any  # Its largest tensors are those of the whole batch.
    for_checking: Any  # Its numbers show any change in the weights.
    times_longer: float = 1.0  # the whole batch's time steps, over those of `for_sizing`


class Objective(ABC):
    """A loss that says more about itself than a plain function can.

    Subclass it and write `__call__`. Write `prepare` too if a batch needs work that is the same for all members.

    Attributes:
        is_reward: higher is better, so the strategy must have `maximize=True`.
        has_example_losses: each value belongs to one example of one forward pass, as `ActivityES` needs.
        evaluations_per_member: what one member counts for in a report, such as the episodes that it plays.
        columns: the names of the numbers that `measured` gives for each member. They are logged, as a loss's further
            named values are. If one is named "reported", a report shows its mean in place of the loss.
    """

    is_reward = False
    has_example_losses = True
    evaluations_per_member = 1
    columns: tuple[str, ...] = ()
    runs_outside_torch = False  # It cannot be traced, so `compile=True` does not try.
    repeats_itself = False  # Only the steps that it hands to `es.core.members.repeat` are compiled.
    windows = 1  # generations for which a member keeps its noise and its state
    compiled_by: str | None = None  # MODULE:CLASS of a backend of its own, for `compile=True`

    def held_bytes(self, model: Any, batch: Any) -> int:
        """What one member keeps throughout a call, such as a cache. The default chunk size counts it."""
        return 0

    def shortened(self, model: Any, batch: Any) -> Shortened:
        """What stands for a prepared batch when the chunks are sized and the batched path is checked."""
        return Shortened(batch, batch)

    def prepare(self, batch: Any) -> Any:
        """Work that is the same for all members, done once a generation. Its result is the batch that they get."""
        return batch

    def precompute(self, model: Any, batch: Any, context: StepContext) -> Any:
        """More such work, on a prepared batch, that needs the model. Its weights are the mean, and must stay so."""
        return batch

    def count_examples(self, batch: Any) -> int | None:
        """How many examples a prepared batch has. None leaves it to the batch's rows."""
        return None

    @abstractmethod
    def __call__(self, model: Any, batch: Any) -> Any:
        """A number, or one for each example, or a dict of those. Its "loss", or else its first, is the loss."""

    def measured(self, member: int) -> Sequence[float]:
        """One number for each of the `columns`, from the latest call for this member of the population."""
        return ()


class Function(Objective):
    """`loss(model, batch)`."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def __call__(self, model: Any, batch: Any) -> Any:
        return self._loss(model, batch)


def as_objective(loss: Loss) -> Objective:
    if isinstance(loss, Objective):
        return loss
    if not callable(loss):
        raise InputError(f"loss must be a function of (model, batch), not {type(loss).__name__}")
    return Function(loss)


def loss_name(named: Mapping[str, Any]) -> str:
    """Which of a loss's named values is the loss itself."""
    if not named or not all(isinstance(name, str) for name in named):
        raise InputError(f"the loss gave a dict, which must have one or more names in it, as text, not {list(named)}")
    return "loss" if "loss" in named else next(iter(named))


def loss_in(returned: Any) -> Any:
    """What a loss has returned, without any further named values."""
    return returned[loss_name(returned)] if isinstance(returned, Mapping) else returned


class Share(NamedTuple):
    """What one worker has found."""

    numbers: np.ndarray  # of its jobs, end to end
    observed: np.ndarray | None = None  # a tally of observations: int64, of one length on all workers
    fallback_reason: str | None = None  # why it could not keep to the plan


class Work(NamedTuple):
    """A generation as numbered jobs. A job's numbers must not depend on who runs it, or beside which others."""

    run: Callable[[range], Share]  # some consecutive jobs
    edges: np.ndarray  # where each job's numbers start, and their total
    costs: np.ndarray  # of each job, in any unit
    plan: object  # what the workers must have chosen alike
    typical_losses: np.ndarray | None = None  # what an audit judges rounding by, if the numbers are not losses
    if_too_few: str | None = None  # what to tell the user if there are more workers than jobs
    observed_bytes: int = 0  # of a share's tally
    as_sums: Callable[[np.ndarray], np.ndarray] = np.asarray  # a tally as real numbers: NaN if it is impossible
    is_pinned: bool = False  # whether a job must go to the same worker in each generation


Exchange = Callable[[Work], np.ndarray]  # has the workers share some work, and gives all its numbers. A collective.


class Gathered(NamedTuple):
    """What all workers have found. It is the same on each, but for the wording of a fallback reason."""

    numbers: np.ndarray  # in the jobs' order
    observed: np.ndarray | None = None  # the sum of the workers' tallies
    fallback_reason: str | None = None
    drifted: str | None = None  # two ranks whose weights differ. The rest is then worthless.


class Engine(ABC, Generic[T]):
    """Turns a strategy's trials T, such as a population, into work, and the gathered numbers into its update.

    Nothing may change before `settle`, so that a generation can start again when a worker is lost.
    """

    scores_every_example: ClassVar[bool] = True  # whether every member meets the whole batch
    needs_example_losses: ClassVar[bool] = False
    keeps_numbers: ClassVar[bool] = True  # whether `entry` holds all that an update reads
    is_pinned: ClassVar[bool] = False  # whether members have states, which stay on their workers
    team: Team | None = None  # the workers that share the updates of what it asks for
    env_steps = 0  # the sum of the objective's column of that name, over all generations
    reading: dict[str, float | None] | None = None  # under `diagnose`: how the latest generation's members compared

    @abstractmethod
    def ask(self) -> T: ...

    @abstractmethod
    def work(self, trials: T, batch: Any) -> Work:
        """Every worker calls it, and must come to the same plan."""

    def follow_up(self, gathered: Gathered, exchange: Exchange | None) -> None:
        """Do any further work that needs those numbers. Every worker calls it. A lone one has no `exchange`."""

    @abstractmethod
    def settle(self, trials: T, batch: Any, gathered: Gathered) -> np.ndarray:
        """Take in what was found besides the losses, such as running statistics. Returns the losses."""

    @abstractmethod
    def tell(self, trials: T, losses: np.ndarray) -> int:
        """Update the strategy. Returns the evaluations that went into it."""

    def reported(self, losses: np.ndarray) -> np.ndarray:
        """What a report shows of the generation that was settled with these losses."""
        return losses

    def measures(self) -> dict[str, np.ndarray]:
        """That generation's further named values, each for every member or example."""
        return {}

    def has_tied(self, losses: np.ndarray) -> bool:
        """Whether the trials that gave these losses were all alike, so that they showed no direction."""
        return bool((losses == losses[0]).all())

    @property
    def chunk_size(self) -> int | None:
        return None

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What it has chosen by measurement, under keys of a checkpoint."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def entry(self) -> dict[str, Any]:
        """What the last update read, under keys of a journal's line."""
        return {}

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        """Take a step again from its line, if `keeps_numbers`. A `batch` of ... leaves running statistics alone."""
        raise NotImplementedError


class Team:
    """Workers that compute an exact update between them. Each is told its `place` among their `count`.

    All workers must make the same calls. The part of one that is lost falls to the others.
    """

    has_memory = False  # whether `fill` works

    def add_up(self, part: Callable[[int, int], Tensor]) -> Tensor:
        """The sum of `part(place, count)` over the team. One that has memory leaves each sum to a single worker."""
        return part(0, 1)

    def fill(self, write: Callable[[np.ndarray, int, int], None]) -> np.ndarray:
        """Bytes that all have filled in, by `write(memory, place, count)`. They last through the next call, no more."""
        raise NotImplementedError
