"""The seams of a generation. `Trainer.step` knows these, and nothing that implements them.

| Seam      | Its question                            | Its table                            |
|-----------|-----------------------------------------|--------------------------------------|
| Objective | What is a member's loss?                | none: the user passes one            |
| Engine    | What is evaluated, and what is learnt?  | `es.activity.engines.ENGINES`                 |
| Backend   | How are a chunk's losses computed?      | `es.evaluation.backends.BACKENDS`    |
| Transport | Who evaluates what, and who is told?    | `es.distributed.join.TRANSPORTS`         |
| Domain    | Which point is a searched vector?       | `es.core.space.domains.DOMAINS`           |

This file imports no torch, so that a launcher can use a transport without waiting for it.
"""

from __future__ import annotations

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from es.core.population import Population
    from es.evaluation.calls import Caller, Calls

T = TypeVar("T")
Loss = Callable[[Any, Any], Any]
Reduce = Callable[[Any], "Tensor"]  # from what a loss returned to what is kept of it
Sizes = Sequence[int] | np.ndarray  # one for each worker
_log = logging.getLogger("seedwise")


class Occasion(NamedTuple):
    """The step for which a batch is got ready."""

    seed: int
    step: int
    is_probed: bool = False  # Layers' outputs are perturbed, so each example must have rows of its own in them.
    autocast: bool = False  # The loss will run under autocast to bfloat16.


class Objective(ABC):
    """A loss that says more about itself than a plain function can.

    Attributes:
        is_reward: higher is better, so the strategy must have `maximize=True`.
        has_example_losses: each value belongs to one example of one forward pass, as `ActivityES` needs.
        evaluations_per_member: what one member counts for in a report, such as the episodes that it plays.
    """

    is_reward = False
    has_example_losses = True
    evaluations_per_member = 1
    runs_outside_torch = False  # It cannot be traced, so `compile=True` does not try.
    only_ranks = False  # Its value orders the members, but means nothing to a reader, who is shown `reported`.
    repeats_itself = False  # Only the steps that it hands to `es.core.members.repeat` are compiled.

    def held_bytes(self, model: Any, batch: Any) -> int:
        """What one member keeps throughout a call, such as a cache. The default chunk size counts it."""
        return 0

    def prepare(self, batch: Any) -> Any:
        """Work that is the same for all members, done once a generation. Its result is the batch that they get."""
        return batch

    def precompute(self, model: Any, batch: Any, occasion: Occasion) -> Any:
        """More such work, on a prepared batch, that needs the model. Its weights are the mean, and must stay so."""
        return batch

    def count_examples(self, batch: Any) -> int | None:
        """How many examples a prepared batch has. None leaves it to the batch's rows."""
        return None

    @abstractmethod
    def __call__(self, model: Any, batch: Any) -> Any:
        """A number, or one for each example."""

    def reported(self, member: int) -> float:
        """If it `only_ranks`: what its latest call for this member of the population has measured."""
        raise NotImplementedError


class Share(NamedTuple):
    """What one worker has found."""

    numbers: np.ndarray  # of its jobs, end to end
    observed: np.ndarray | None = None  # a tally of observations: int64, of one length on all workers
    refusal: str | None = None  # why it could not keep to the plan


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


Exchange = Callable[[Work], np.ndarray]  # has the workers share some work, and gives all its numbers. A collective.


class Gathered(NamedTuple):
    """What all workers have found. It is the same on each, but for the words of a refusal."""

    numbers: np.ndarray  # in the jobs' order
    observed: np.ndarray | None = None  # the sum of the workers' tallies
    refusal: str | None = None
    drifted: str | None = None  # two ranks whose weights differ. The rest is then worthless.


class Checks(NamedTuple):
    """Checksums of what must be the same on all workers."""

    batch: int = 0
    settings: int = 0
    weights: int = 0


class Audit(NamedTuple):
    share: float = 0.0  # of the jobs, to be run again by a second worker
    rounding: float = 0.0  # by which honest workers may differ, as a share of a typical loss


class Status(NamedTuple):
    """What workers must agree on although each has its own view: the time, and whether to stop."""

    seconds: float = 0.0
    stop: bool = False


class Engine(ABC, Generic[T]):
    """Turns a strategy's trials T, such as a population, into work, and the gathered numbers into its update.

    Nothing may change before `settle`, so that a generation can start again when a worker is lost.
    """

    scores_every_example: ClassVar[bool] = True  # whether every member meets the whole batch
    needs_example_losses: ClassVar[bool] = False
    has_members: ClassVar[bool] = False  # whether its numbers are the losses of a population
    keeps_numbers: ClassVar[bool] = True  # whether `entry` holds all that an update reads
    team: Team | None = None  # the workers that share the updates of what it asks for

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

    def losses_of(self, gathered: Gathered) -> np.ndarray:
        """Without the numbers that were gathered only to be reported."""
        return gathered.numbers

    def reported(self, losses: np.ndarray) -> np.ndarray:
        """What a report shows of the generation that was settled with these losses."""
        return losses

    def has_tied(self, losses: np.ndarray) -> bool:
        """Whether the trials that gave these losses were all alike, so that they showed no direction."""
        return bool((losses == losses[0]).all())

    @abstractmethod
    def repair(self, trials: T, state: dict[str, Any]) -> None:
        """Give the strategy another replica's state of this generation, and keep `trials` current."""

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


@dataclass
class Plan:
    """How members are evaluated. It decides the losses' last bits, so workers share it and checkpoints keep it.

    The journal stores the fields in this order.
    """

    chunk_size: int
    batched: bool
    batch_elements: int  # the size of the batch that it was made for
    in_float32: bool = False  # though bfloat16 was asked for, as its rounding drowned the members' differences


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

    def fault(self, population: Population, batch: Any, plan: Plan) -> str | None:
        """How its losses are wrong for this plan, if they are. It is asked in every generation, so must remember."""
        return None

    def begin(self, population: Population, batch: Any, plan: Plan) -> None:  # noqa: B027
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
    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> Tensor:
        """`reduce` of each member's loss: [len(span), ...], on any device."""


class Proof(NamedTuple):
    """What shows that two workers have the same weights."""

    checksum: int
    sample: list[float]  # a few weights, for machines that round differently
    machine: str


class Leader(ABC):
    """A trainer, for a transport whose workers may come at any time and must then catch up."""

    can_be_followed: bool  # by its journal alone
    least_state_bytes: int

    @property
    @abstractmethod
    def generation(self) -> int: ...

    @abstractmethod
    def terms(self) -> dict[str, Any]:
        """What a follower must have alike from the start, as plain values."""

    @abstractmethod
    def situation(self) -> tuple[dict[str, float], tuple[int, bool, int, bool], list[str]]:
        """What it must have alike in this generation: the controls, the plan and the back end's state."""

    @abstractmethod
    def proof(self) -> Proof: ...

    @abstractmethod
    def checksum(self) -> int:
        """Of the weights. It is cheaper than a proof, and can be compared only on one kind of device."""

    @abstractmethod
    def state(self, with_frozen: bool) -> bytes:
        """A checkpoint."""

    @abstractmethod
    def next_line(self) -> bytes:
        """The journal's line for the generation that has been settled, and not yet told."""

    @abstractmethod
    def load(self, state: bytes) -> None:
        """The inverse of `state`."""

    @abstractmethod
    def set_controls(self, values: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def adopt(self, controls: Mapping[str, float], plan: Sequence[Any], graphs: list[str]) -> None:
        """The inverse of `situation`."""

    @abstractmethod
    def work(self, batch: Any) -> Work:
        """Of the present generation."""

    @abstractmethod
    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        """Take a step again from its line. A `batch` of ... leaves running statistics alone."""


class Transport(ABC):
    """The workers of one run. All must call the methods that communicate, in the same order.

    Where the loss of a worker can be survived, the rest are numbered anew: `rank` and `size` may change in any call.
    """

    def __init__(self) -> None:
        self.timeout = 1800.0  # seconds that workers wait for one another
        self.bytes_sent = 0  # the payload that this worker has handed over
        self.seconds_waited = 0.0  # in `run`, for the others and their numbers
        self.own_status: Callable[[], Status] = Status  # read once in each `run`
        self.status = Status()  # the latest agreed one: the longest time, and any wish to stop

    @classmethod
    @abstractmethod
    def open(cls, comm: Any) -> Transport | None:
        """The transport that `comm=` asks for, or None if that is of another kind."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def names(self) -> list[int]:
        """The rank that each worker had at the start."""

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def has_peers(self) -> bool:
        """Whether anyone else may evaluate. Volunteers do, though they take no part in collectives and have no rank."""
        return self.size > 1

    @property
    def contributors(self) -> int:
        """The workers of the last generation."""
        return self.size

    def lead(self, leader: Leader) -> None:  # noqa: B027
        """A new trainer will use this transport."""

    def announce(self) -> None:  # noqa: B027
        """The leader is about to make the update for the numbers of the last `run`."""

    def supervise(self, step: Callable[[Any], T], batch: Any) -> T:
        """Take the leader's `step`. If earlier steps prove to rest on wrong losses, they may be taken again too."""
        return step(batch)

    @abstractmethod
    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        """Evaluate this worker's share, and gather everyone's. It also sets `status`. Call it within `retry`."""

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until no worker is lost during it."""
        return attempt()

    @abstractmethod
    def gather(self, mine: bytes, sizes: Sizes | None = None) -> bytes:
        """Every worker's bytes, end to end in rank order.

        With their lengths in `sizes` it needs them all, so call it within `retry`. Without, it takes the survivors'.
        """

    def add_up(self, mine: np.ndarray) -> np.ndarray:
        """The sum of every worker's integers. Call it within `retry`."""
        everyone = self.gather(mine.tobytes(), np.full(self.size, mine.nbytes))
        return np.frombuffer(everyone, mine.dtype).reshape(self.size, -1).sum(0)

    @abstractmethod
    def broadcast(self, data: bytes | None) -> bytes:
        """Rank 0's bytes. The other ranks pass None. Call it within `retry`."""

    @abstractmethod
    def from_first(self, produce: Callable[[], bytes]) -> bytes:
        """Call `produce` on rank 0 alone. All workers get its result, or all raise its InputError."""

    def value_from_first(self, compute: Callable[[], object]) -> Any:
        """`from_first` for what JSON can hold. Rank 0 too gets it by way of JSON, so that all have the same."""
        return json.loads(self.from_first(lambda: json.dumps(compute()).encode()))

    @abstractmethod
    def host_peers(self) -> tuple[int, int]:
        """This worker's rank among those on its host, and their number."""

    def notify(self, message: str) -> None:
        """Tell the user something, from one worker for all."""
        if self.rank == 0:
            _log.warning("seedwise: %s", message)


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


class Domain(Protocol):
    """Maps the unbounded coordinates [..., dimension] that a strategy searches to the user's points [..., size]."""

    dimension: int
    free: Tensor | slice  # the numbers of a point that are searched
    widest: Tensor | None  # the largest deviation that makes sense in each coordinate

    def to_points(self, coordinates: Tensor) -> Tensor: ...

    def to_coordinates(self, points: Tensor) -> Tensor: ...

    def nearest(self, point: Tensor) -> Tensor:
        """The point itself if it is within the bounds, and else the nearest one that is."""

    def off_the_folds(self, coordinates: Tensor) -> Tensor:
        """The nearest coordinates at which the two members of a mirrored pair are different points."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...
