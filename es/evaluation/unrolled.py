"""`Unrolled`: a loss over a long inner loop, of which each generation takes a short window."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from es.core.batches import copy_of, map_leaves, outline, tensors_in, to_device, values_in
from es.core.errors import InputError, check_integer
from es.core.members import from_members, is_in_a_loss, member_numbers, per_member, repeat
from es.core.noise.philox import Key
from es.core.noise.signs import upload
from es.core.observations import is_counting
from es.core.protocols import Objective, Shortened, StepContext
from es.core.scopes import seeded
from es.evaluation.compile.guards import batch_key

_GLIMPSE = 2  # time steps, from a new start, on which chunks are sized and the batched path is checked


class States(NamedTuple):
    """Those of consecutive members. Each of the state's tensors has a row for each."""

    members: range
    tensors: list[Tensor]

    def of(self, members: range) -> list[Tensor]:
        return [tensor[members.start - self.members.start :][: len(members)] for tensor in self.tensors]


class Window(NamedTuple):
    """What an engine tells the calls of one share, and what they hand back."""

    before: States | None
    is_new: np.ndarray  # by member: whether its unroll begins here
    key: Key  # of the starts
    after: dict[int, list[Tensor]]  # by a call's first member


WINDOW: ContextVar[Window | None] = ContextVar("window", default=None)


class _Prepared(NamedTuple):
    """A trainer's batch. A call with any other, as from a loss that wraps this one, plays a whole unroll."""

    batch: Any
    is_glimpse: bool = False


class Unrolled(Objective):
    """The mean loss of a long inner loop, for a `Trainer` with `OpenES`. Each generation takes one window of it.

    A pair of members keeps its state and its noise for a whole unroll: noise-reuse ES (Li et al. 2023). So the
    estimate counts what a change does to all later windows, and has no bias from the truncation. Outside a trainer,
    `unrolled(model, batch)` gives the mean loss of a whole new unroll.

    Args:
        start: `start()` returns the state of a new unroll: any nesting of tensors.
        advance: `advance(model, state, batch)` takes one time step of one member, and returns `(loss, state)`.
        horizon: the time steps of an unroll.
        truncation: those of a generation. It must divide the horizon.
    """

    has_example_losses = False
    repeats_itself = True

    def __init__(self, start: Callable[[], Any], advance: Callable[..., Any], *, horizon: int, truncation: int) -> None:
        if not (callable(start) and callable(advance)):
            raise InputError("start and advance must be functions")
        self.start, self.advance, self.horizon = start, advance, check_integer("horizon", horizon, 1)
        self.truncation = check_integer("truncation", truncation, 1, self.horizon)
        self.windows, rest = divmod(self.horizon, self.truncation)
        if rest:
            raise InputError(f"truncation must divide the horizon: use a horizon of {self.horizon - rest:,}")
        self._step: _Step | None = None
        self._key: object = None  # of that step
        self._latest: Any = None  # a state that `start` has given, without its values

    def count_examples(self, batch: Any) -> int:
        return 1  # A window has no halves to compare.

    def shortened(self, model: Any, batch: Any) -> Shortened:
        glimpse = batch._replace(is_glimpse=True)
        return Shortened(glimpse, glimpse, self.truncation / _GLIMPSE)

    def precompute(self, model: Any, batch: Any, context: StepContext) -> _Prepared:
        return _Prepared(batch)

    def __call__(self, model: nn.Module, batch: Any = None) -> Tensor:
        """Only the call that scores a member reads or moves its state. Any other, such as a check, starts anew."""
        if not isinstance(model, nn.Module):
            raise InputError(
                f"Unrolled trains a torch module, and not a {type(model).__name__}: put it in an nn.Parameter"
            )
        members, device = member_numbers(), next(model.parameters()).device
        window, times = None, self.horizon
        if isinstance(batch, _Prepared):
            batch, is_glimpse = batch
            if is_glimpse:
                times = min(_GLIMPSE, self.truncation)
            elif is_in_a_loss():
                window, times = WINDOW.get() if is_counting() else None, self.truncation
        state, tensors = self._opening(window, members, device)
        key = self.advance, outline(state, _form), batch_key(batch)
        if self._step is None or key != self._key:
            self._step, self._key = _Step(self.advance, state, batch), key
        total = torch.zeros(len(members), dtype=torch.float64, device=device)
        own = [from_members(tensor) for tensor in (total, *tensors)]
        total, *tensors = repeat(_take, model, [*own, *tensors_in(batch)], times, self._step)[: len(own)]
        if window is not None:
            window.after[members.start] = [per_member(tensor).clone() for tensor in tensors]
        return total / times

    def _opening(self, window: Window | None, members: range, device: torch.device) -> tuple[Any, list[Tensor]]:
        """A state that shows the nesting, and the members' own tensors, in new memory."""
        is_new = np.ones(len(members), bool) if window is None else window.is_new[members.start : members.stop]
        held = [] if window is None or window.before is None else window.before.of(members)
        if self._latest is not None and not is_new.any():
            return self._latest, [tensor.clone() for tensor in held]
        with nullcontext() if window is None else seeded(window.key, device):  # Whoever calls it, the rest draws alike.
            state = to_device(self.start(), device)
        if others := [leaf for leaf in _leaves(state) if not isinstance(leaf, Tensor | None)]:
            raise InputError(
                f"a state may hold only tensors, and start gave {others[0]!r:.60}: use torch.tensor for it"
            )
        fresh = [per_member(tensor) for tensor in tensors_in(state)]
        self._latest = map_leaves(
            lambda leaf: leaf if leaf is None else torch.empty(leaf.shape, dtype=leaf.dtype, device="meta"), state
        )
        if is_new.all():
            return state, [tensor.clone(memory_format=torch.contiguous_format) for tensor in fresh]
        if (then := [_form(tensor[0]) for tensor in held]) != (now := [_form(tensor[0]) for tensor in fresh]):
            raise InputError(f"the states under way are {then}, and start now gives {now}")
        chosen = upload(is_new, device)
        return state, [
            new.where(chosen.view(-1, *[1] * (new.ndim - 1)), old) for new, old in zip(fresh, held, strict=True)
        ]


class _Step:
    """`advance`, with the nestings around its tensors. A compiled step is kept for as long as this object is."""

    def __init__(self, advance: Callable[..., Any], state: Any, batch: Any) -> None:
        self.advance, self.state, self.batch = advance, map_leaves(_blank, state), map_leaves(_blank, batch)
        self.forms, places = [*map(_form, values_in(state))], itertools.count()
        numbered = map_leaves(lambda leaf: np.array(next(places)) if isinstance(leaf, Tensor) else leaf, state)
        # `values_in` sorts keys, so `advance` may give them in any order. This puts its tensors back in ours.
        self.order = np.argsort([leaf for leaf in values_in(numbered) if isinstance(leaf, np.ndarray)]).tolist()


def _take(model: nn.Module, tensors: list[Tensor], step: _Step) -> list[Tensor]:
    """One time step. The tensors are the sum of the losses, the state's, and the batch's."""
    given = iter(tensors[1:])
    state, batch = (
        map_leaves(lambda leaf: next(given) if leaf is Tensor else copy_of(leaf), one)
        for one in (step.state, step.batch)
    )
    result = step.advance(model, state, batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"advance must return (loss, state), not {type(result).__name__}")
    loss, state = result
    leaves = list(values_in(state))
    if (forms := [*map(_form, leaves)]) != step.forms:
        raise InputError(f"advance must keep the form of the state, which start gave as {step.forms}, not {forms}")
    loss = loss.mean(dtype=torch.float64) if isinstance(loss, Tensor) else float(loss)
    moved = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return [tensors[0] + loss, *(moved[place] for place in step.order), *tensors[1 + len(moved) :]]


def _leaves(state: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, state)
    return found


def _blank(leaf: Any) -> Any:
    """The class stands for each tensor."""
    return Tensor if isinstance(leaf, Tensor) else leaf


def _form(leaf: Any) -> str:
    return f"{leaf.dtype}{[*leaf.shape]}" if isinstance(leaf, Tensor) else str(leaf)
