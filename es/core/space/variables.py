"""Named variables: real numbers, integers and choices.

A point has three forms. Users see a dict. Strategies hold a row of float64, with a choice as its place among the
options. Files hold labels: the dict, with each option as something that JSON can write.
"""

from __future__ import annotations

import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from es.core.errors import InputError, check_choice, check_integer

_LARGEST_INTEGER = 10**15  # so that float64 holds each one, and the halves between them


@dataclass(frozen=True)
class Float:
    """A real variable of a search.

    Args:
        low: the least value.
        high: the greatest value.
        log: whether it is searched by ratios, as suits a learning rate. `low` must then be above 0.
        start: where the search begins. By default in the middle.
    """

    low: float
    high: float
    log: bool = field(default=False, kw_only=True)
    start: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("low", "high") if self.start is None else ("low", "high", "start"):
            object.__setattr__(self, name, self._checked(name, getattr(self, name)))
        if not isinstance(self.log, bool):
            raise InputError(f"log must be true or false, not {self.log!r}")
        if self.low > self.high:
            raise InputError(f"low is {self.low}, which is above high, {self.high}")
        if self.log and self.low <= 0:
            raise InputError(f"a log scale needs a low above 0, not {self.low}")
        if self.start is not None:
            self.number_of(self.start, "start")

    def _checked(self, name: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and abs(value) < 1e300):
            raise InputError(f"{name} must be a finite number, not {value!r}")
        return float(value)

    def number_of(self, value: Any, name: str) -> float:
        """Its entry in a row."""
        if not self.low <= self._checked(name, value) <= self.high:
            raise InputError(f"{name} is {value}, which is not from {self.low} to {self.high}")
        return float(value)

    def value_of(self, number: float) -> Any:
        return number


@dataclass(frozen=True)
class Int(Float):
    """An integer variable from `low` to `high`, both included. `log` and `start` are as for `Float`."""

    def _checked(self, name: str, value: Any) -> int:
        is_whole = isinstance(value, float) and value.is_integer()
        return check_integer(name, int(value) if is_whole else value, -_LARGEST_INTEGER, _LARGEST_INTEGER)

    def value_of(self, number: float) -> Any:
        return int(number)


class Choice:
    """A variable that is one of some options.

    Args:
        options: one or more objects of any kind. They have no order.
        start: the option that is tried first, and favoured. By default none is.
    """

    def __init__(self, options: Sequence[Any], *, start: Any = ...) -> None:
        if isinstance(options, str | bytes) or not isinstance(options, Sequence | np.ndarray) or len(options) == 0:
            raise InputError(f"the choices must be a list of one or more options, not {options!r}")
        self.options = options.tolist() if isinstance(options, np.ndarray) else list(options)
        self.labels: list[Any] = []
        self._places: dict[str, int] = {}
        for place, option in enumerate(self.options):
            label = _label(option)
            if json.dumps(label) in self._places:
                if label is option:
                    raise InputError(f"the choices hold {option!r} twice")
                label = f"{label} #{place + 1}"
            self.labels.append(label)
            self._places[json.dumps(label)] = place
        self.start_place = None if start is ... else int(self.number_of(start, "start"))

    def __repr__(self) -> str:
        start = "" if self.start_place is None else f", start={self.options[self.start_place]!r}"
        return f"Choice({self.options!r}{start})"

    def number_of(self, value: Any, name: str) -> float:
        """`value` is an option or its label."""
        same = (place for place, option in enumerate(self.options) if option is value)
        place = next(same, self._places.get(json.dumps(_label(value))))
        if place is None:
            raise InputError(f"{name} is {value!r}, which is not among the choices {self.labels}")
        return place

    def value_of(self, number: float) -> Any:
        return self.options[int(number)]


def _label(option: Any) -> Any:
    """The same in every process, so that a search can be resumed."""
    option = option.item() if isinstance(option, np.generic) else option
    if option is None or isinstance(option, str | int) or (isinstance(option, float) and math.isfinite(option)):
        return option
    return getattr(option, "__name__", None) or lasting_repr(option)


def lasting_repr(value: Any) -> str:
    """Without the addresses in memory, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


class Variables:
    """A dict of variables. `numeric` and `choices` are the columns of those that have more than one value.

    Numeric ones are searched on a unit scale, from 0 to 1, on which an integer's range reaches a half beyond each end.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        if not variables:
            raise InputError("the space has no variables")
        for name, variable in variables.items():
            if not isinstance(name, str) or not isinstance(variable, Float | Choice):
                raise InputError(f"a space maps names to es.Float, es.Int or es.Choice, but {name!r} is {variable!r}")
        self.by_name: dict[str, Float | Choice] = dict(variables)
        kinds = list(self.by_name.values())
        numeric = {at: kind for at, kind in enumerate(kinds) if isinstance(kind, Float) and kind.low < kind.high}
        choices = {at: kind for at, kind in enumerate(kinds) if isinstance(kind, Choice) and len(kind.options) > 1}
        self.numeric, self.choices = np.array(list(numeric), int), np.array(list(choices), int)
        self.counts = [len(kind.options) for kind in choices.values()]
        self.favoured = [kind.start_place for kind in choices.values()]
        self.is_integer = np.array([isinstance(kind, Int) for kind in numeric.values()], bool)
        self.low = np.array([kind.low for kind in numeric.values()], float)
        self.high = np.array([kind.high for kind in numeric.values()], float)
        self._is_log = np.array([kind.log for kind in numeric.values()], bool)
        self._origin = self._warped(self.low - self.is_integer / 2)
        self._length = self._warped(self.high + self.is_integer / 2) - self._origin

        self.start = np.array(
            [(kind.start_place or 0) if isinstance(kind, Choice) else kind.low for kind in kinds], float
        )
        middles = self.from_unit(np.full(len(numeric), 0.5))
        for (at, kind), middle in zip(numeric.items(), middles, strict=True):
            self.start[at] = middle if kind.start is None else kind.start

    def _warped(self, numbers: np.ndarray) -> np.ndarray:
        return np.log(numbers, out=numbers.copy(), where=self._is_log)

    def to_unit(self, numbers: np.ndarray) -> np.ndarray:
        """[..., numeric]"""
        return (self._warped(numbers) - self._origin) / self._length

    def from_unit(self, units: np.ndarray) -> np.ndarray:
        """The nearest values that the variables can have."""
        numbers = self._origin + units.clip(0, 1) * self._length
        np.exp(numbers, out=numbers, where=self._is_log)
        return np.where(self.is_integer, np.floor(numbers + 0.5), numbers).clip(self.low, self.high)

    def combinations(self) -> float:
        """How many points there are."""
        sizes = (self.high - self.low + 1).tolist()
        return math.prod([*sizes, *map(float, self.counts)]) if self.is_integer.all() else math.inf

    def to_dict(self, row: np.ndarray) -> dict[str, Any]:
        return {name: kind.value_of(at) for (name, kind), at in zip(self.by_name.items(), row.tolist(), strict=True)}

    def to_labels(self, row: np.ndarray) -> dict[str, Any]:
        return {
            name: kind.labels[int(at)] if isinstance(kind, Choice) else kind.value_of(at)
            for (name, kind), at in zip(self.by_name.items(), row.tolist(), strict=True)
        }

    def to_row(self, point: Any) -> np.ndarray:
        """From a dict, or from labels."""
        if not isinstance(point, Mapping):
            raise InputError(f"a point of this space is a dict, not {point!r}")
        for name in point:
            check_choice("variable", name, self.by_name)
        if missing := [name for name in self.by_name if name not in point]:
            raise InputError(f"the point has no value for {', '.join(missing)}")
        return np.array([kind.number_of(point[name], name) for name, kind in self.by_name.items()], float)

    def describe(self) -> dict[str, dict[str, Any]]:
        """As the tables of a space's file, with every start given."""
        starts = self.to_labels(self.start)
        return {
            name: {"choices": kind.labels, "start": starts[name]}
            if isinstance(kind, Choice)
            else {"low": kind.low, "high": kind.high, "log": kind.log, "start": starts[name]}
            for name, kind in self.by_name.items()
        }
