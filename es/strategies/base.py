"""The ask-and-tell contract that every strategy keeps."""

from __future__ import annotations

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from es.core import migrate
from es.core.batches import copy_of, to_device
from es.core.errors import InputError, NonFiniteError, check_flag, check_integer, check_number, check_same
from es.core.noise.philox import MAX_SEED
from es.core.population import Population, as_losses, as_rows
from es.core.scopes import Uninterrupted
from es.core.space.domains import Domain
from es.core.space.parameters import Space, Vector, layout

MAX_POPULATION = 2**20
P = TypeVar("P", bound=Population)


class BestMember(NamedTuple):
    """The best member told so far."""

    x: Vector
    value: float


class Control:
    """A positive number that a user may set between generations. It is checked, and kept under `_name`."""

    def __init__(self, zero: bool = False) -> None:
        self._may_be_zero = zero

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._kept_as = name, f"_{name}"

    def __get__(self, strategy: object, owner: type) -> Any:
        return self if strategy is None else getattr(strategy, self._kept_as)

    def __set__(self, strategy: object, value: float) -> None:
        setattr(strategy, self._kept_as, check_number(self._name, value, zero=self._may_be_zero))


class Strategy(ABC, Generic[P]):
    """A search distribution over a module's trainable parameters, or over a vector.

    Lower losses are better unless `maximize` is set. A loss that is NaN or infinite, of either sign, ranks worst.

    `_STATE` names all that a class learns besides the mean: attributes, without their underscore. They are saved and
    restored under those names, which are therefore part of the stored format. Each is made of tensors and plain values,
    or has a `_STATE` of its own, or has `state_dict` and `load_state_dict`. A subclass lists only its own.
    """

    engine = "population"  # how a `Trainer` evaluates it: "population", "race" or "probes"
    momentum = 0.0  # the share of a step's direction that the next step keeps
    guards_losses = True  # against huge raw ones. A journal's line says whether its step had the guard.
    _STATE: ClassVar[tuple[str, ...]] = ()
    _CONTROLS: ClassVar[tuple[str, ...]] = ()  # the attributes that `controls` gives
    _waiting_points: tuple[torch.Tensor, ...] = ()  # injected, and not yet told

    def __init__(self, subject: Any, *, seed: int, maximize: bool) -> None:
        self.seed = check_integer("seed", seed, 0, MAX_SEED)
        self.maximize = check_flag("maximize", maximize)
        self.space = subject if isinstance(subject, Space) else Space(subject)
        self.generation = 0
        self._best: tuple[torch.Tensor, float] | None = None
        self._asked: list[weakref.ref[Population]] = []  # A `WeakSet` is slow enough to show in a small search.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        names = vars(cls).get("_STATE", ())
        if isinstance(names, str) or any(name.startswith("_") for name in names):
            raise InputError(f'{cls.__name__}._STATE must be a tuple of names with no underscore, as in ("velocity",)')
        if taken := set(names) & {"best", "asked", *_state_names(cls.__mro__[1:])}:
            raise InputError(f"{cls.__name__}._STATE names {taken.pop()!r}, which its base class uses: rename it")

    def __getstate__(self) -> dict[str, Any]:
        """Populations belong to the strategy that was asked, and not to a copy of it."""
        return {name: value for name, value in vars(self).items() if name != "_asked"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _asked=[])

    @abstractmethod
    def _sample(self) -> P:
        """This generation's population. It must not change the state."""

    @abstractmethod
    def _update(self, population: P, costs: np.ndarray) -> None:
        """Move the distribution. `costs` are float64, lower is better, failures are +inf, and one is finite."""

    def settings(self) -> dict[str, Any]:
        """What is fixed at construction and must match for saved state to fit."""
        return {"strategy": type(self).__name__, "maximize": self.maximize}

    def controls(self) -> dict[str, float]:
        """What the user may change between generations, and every worker must change alike."""
        return {name: getattr(self, name) for name in self._CONTROLS}

    def set_controls(self, values: Mapping[str, Any]) -> None:
        """The inverse of `controls`. Other keys are ignored."""
        for name in self.controls():
            setattr(self, name, values[name])

    def bytes_to_share(self) -> int | None:
        """The memory that an update fills if its population has a team. None if its update cannot be shared."""
        return None

    def ask(self) -> P:
        """The members of this generation. Asking again before `tell` gives the same ones."""
        population = self._sample()
        self._asked = [asked for asked in self._asked if asked() is not None] + [weakref.ref(population)]
        return population

    def inject(self, x: Any) -> None:
        """Make the point `x` a member of the next population that is asked for."""
        raise InputError(
            f"{type(self).__name__} cannot learn from a point that it did not draw: use CMAES, SepCMAES or SNES"
        )

    def _keep_waiting(self, x: Any, domain: Domain) -> None:
        """For a class that takes injected points."""
        point = self.space.as_point(x)
        if not torch.equal(domain.nearest(point), point):
            raise InputError(f"the point is outside the bounds: {x}")
        self._waiting_points = (*self._waiting_points, point)

    def _take_waiting(self) -> Iterator[np.ndarray]:
        """The injected points as rows. Each stops waiting as it is handed out."""
        while self._waiting_points:
            point, self._waiting_points = self._waiting_points[0], self._waiting_points[1:]
            yield as_rows(point)

    def tell(self, population: P, losses: Any) -> None:
        """Update from one loss a member, in the population's order. On an error nothing has changed.

        Ctrl-C takes effect once the update is whole.
        """
        self.check_current(population)
        values = as_losses(losses, len(population))
        finite = np.isfinite(values)
        if not np.count_nonzero(finite):
            raise NonFiniteError(
                f"all {len(values)} losses of generation {self.generation} are NaN or infinite, so the weights were "
                "left as they were: check the loss and the batch, or lower sigma and lr"
            )
        sign = -1.0 if self.maximize else 1.0
        costs = np.where(finite, sign * values, np.inf)
        with self._moving_on(), self.space.without_autocast():
            winner = int(costs.argmin())
            best = self._best
            if self.space.module is None and (best is None or costs[winner] < sign * best[1]):
                best = (population.members(0, range(winner, winner + 1))[0], float(values[winner]))
            self._update(population, costs)
            self._best = best
            self.generation += 1

    @contextmanager
    def _moving_on(self) -> Iterator[None]:
        """Around a change of the mean. Unless it fails, the populations that were asked for are stale after it."""
        with Uninterrupted():
            asked = [population for reference in self._asked if (population := reference()) is not None]
            is_needed = any(population.keeps_mean for population in asked)
            old_mean = list(self.space.snapshot().values()) if is_needed else None
            yield
            for population in asked:
                population.mean = old_mean
            self._asked = []

    def check_current(self, population: Population) -> None:
        """Refuse a population that is not this strategy's, or not of this generation."""
        if not isinstance(population, Population):
            raise InputError(f"expected the population that ask() returned, not a {type(population).__name__}")
        if weakref.ref(population) not in self._asked:
            raise InputError(
                f"this population (generation {population.generation}) is stale or from another strategy: "
                f"the strategy is at generation {self.generation}, so call ask() again"
            )

    def renew(self, population: P) -> None:
        """After another replica's state of this same generation is loaded, make `population` current again."""
        vars(population).update(vars(self._sample()), team=population.team)
        self._asked.append(weakref.ref(population))

    def stop(self) -> dict[str, float]:
        """The reasons to stop, by name, each with the value that gave it. Empty while the search should go on."""
        return {}

    @property
    def mean(self) -> Vector:
        """A copy of the mean. For a module, whose own weights are the mean, its searched parameters end to end."""
        return self.space.export(self.space.flat())

    @property
    def best(self) -> BestMember:
        """The best member told so far, `x`, and its loss, `value`. It is kept only in the search of a vector."""
        if self.space.module is not None:
            raise AttributeError("best is kept for vectors only: a module holds the mean of the search")
        if self._best is None:
            raise AttributeError("there is no best member before the first tell()")
        return BestMember(self.space.export(self._best[0].clone()), self._best[1])

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state, as tensors and plain values."""
        return copy_of(self.live_state())

    def live_state(self) -> dict[str, Any]:
        """The same with no copy made, to be written out before the next generation."""
        return {
            "format": migrate.FORMAT,
            "settings": self.settings(),
            "seed": self.seed,
            "generation": self.generation,
            "mean": {name: tensor.detach() for name, tensor in self.space.named().items()},
            "best": self._best,
            "state": _state_of(self),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, seed included. It must come from a strategy of the same kind, settings and shapes."""
        if not isinstance(state, dict) or not {"settings", "seed", "generation", "mean", "best", "state"} <= set(state):
            raise InputError("this is not the state_dict() of a strategy")
        state = migrate.strategy_state(state, self.settings())
        check_same("the saved state has other settings", state["settings"], self.settings())
        check_same("the saved state is of another model", layout(state["mean"]), layout(self.space.named()))
        with self._moving_on():
            self.space.assign(state["mean"])
            _restore(self, state["state"], self.space.device)
            self.seed, self.generation = state["seed"], state["generation"]
            self._best = to_device(copy_of(state["best"]), self.space.device)


def _state_names(classes: tuple[type, ...]) -> list[str]:
    return [name for kind in reversed(classes) for name in vars(kind).get("_STATE", ())]


def _state_of(part: Any) -> Any:
    if hasattr(part, "_STATE"):
        return {name: _state_of(getattr(part, f"_{name}")) for name in _state_names(type(part).__mro__)}
    return part.state_dict() if hasattr(part, "state_dict") else part


def _restore(holder: object, state: dict[str, Any], device: torch.device) -> None:
    for name in _state_names(type(holder).__mro__):
        part = getattr(holder, f"_{name}")
        if hasattr(part, "_STATE"):
            part = copy.copy(part)  # Populations keep the one that they were drawn from.
            _restore(part, state[name], device)
        elif hasattr(part, "load_state_dict"):
            part.load_state_dict(state[name])
        else:
            part = to_device(copy_of(state[name]), device)
        setattr(holder, f"_{name}", part)


def check_pairs(population: int) -> int:
    if population % 2:
        raise InputError(f"population must be even, as members come in pairs: use {population - 1} or {population + 1}")
    return population
