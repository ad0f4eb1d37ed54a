"""The gradient of the global batch's loss, or else the reason why there is none. All workers decide alike."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from backprop_baseline import means
from backprop_baseline.messages import gather_json
from backprop_baseline.schemes.base import Scheme
from backprop_baseline.snapshot import Generators, Snapshot
from backprop_baseline.stepper import Stepper
from es.errors import InputError, NonFiniteError
from es.protocols import Status

# A worker's tally; whether its gradient is finite, and has missed a parameter; its clock, and its wish to stop.
_HEADER = struct.Struct("<I5d???f?")


class _Agreed(NamedTuple):
    tally: means.Tally
    finite: bool  # whether all gradients are
    all_missed: bool  # whether every worker's loss has missed some parameter


class Gradient:
    def __init__(self, scheme: Scheme, stepper: Stepper) -> None:
        self._scheme = scheme
        self._stepper = stepper
        self._group = scheme.group
        self._said: set[str] = set()

    def compute(self, batch: Any, step: int, measure: Callable[[], None] | None) -> float:
        """Leave the gradient in the parameters, and return the loss. After an error the model is as it was.

        `measure` is given in the first steps, and called after each forward pass. Those steps are also reviewed.
        """
        snapshot = Snapshot(self._scheme.modules)
        try:
            return self._compute(batch, step, measure, snapshot)
        except BaseException:
            self._undo(snapshot)
            raise

    def _undo(self, snapshot: Snapshot) -> None:
        self._scheme.discard()
        snapshot.restore()

    def _compute(self, batch: Any, step: int, measure: Callable[[], None] | None, snapshot: Snapshot) -> float:
        scheme = self._scheme
        generators = Generators(scheme.device) if measure else None
        agreed = self._differentiate(batch, measure)
        if generators is not None:
            self._review(snapshot, generators)
        if agreed.tally.uneven and agreed.tally.mixed:
            self._object("the loss adds terms that are means over different counts, which vary within the batch")
        elif agreed.tally.uneven and not scheme.by_count:  # From now on. Until now, weights would only have rounded.
            self._undo(snapshot)
            scheme.by_count = True
            agreed = self._differentiate(batch, measure)

        tally = agreed.tally
        loss = tally.loss
        if scheme.by_count and tally.total:
            loss = tally.weighted / tally.total
            self._stepper.scale(tally.parts / tally.total)
        if not math.isfinite(loss):
            raise NonFiniteError(f"the loss of step {step} is {loss}: check the batch, or lower lr")
        if not agreed.finite:
            raise self._bad_gradient(step, loss)
        if agreed.all_missed:
            self._drop_unreached()
        return loss

    def _differentiate(self, batch: Any, measure: Callable[[], None] | None) -> _Agreed:
        """It also sets `group.status`."""
        with torch.enable_grad():
            parts = self._scheme.differentiate(batch, measure or (lambda: None))
        finite = math.isfinite(self._stepper.square_norm())
        mine = _HEADER.pack(*means.tally(parts), finite, bool(self._scheme.unreached), *self._group.own_status())
        headers = list(_HEADER.iter_unpack(self._group.gather(mine)))
        *_, finites, missed, clocks, stops = zip(*headers, strict=True)
        self._group.status = Status(max(clocks), any(stops))
        tally = means.merged([means.Tally(*header[:-4]) for header in headers])
        return _Agreed(tally, all(finites), all(missed))

    def _review(self, snapshot: Snapshot, generators: Generators) -> None:
        """Look for what would make the step depend on how the batch was cut."""
        cutting = self._scheme.cutting()
        objection = self._scheme.objection
        if cutting and (changed := snapshot.changed_buffers()):
            objection = f"each forward pass changes the buffer {changed[0]}"
        everyone = gather_json(self._group, [objection, generators.have_moved()])
        objections, draws = zip(*everyone, strict=True)
        if any(objections):
            self._object(next(filter(None, objections)))
        if cutting and any(draws):
            self._say(f"with {cutting[0]}, dropout and other noise have the same distribution but other values")

    def _object(self, reason: str) -> None:
        """Data parallelism is known to give each worker a loss of its own, so that alone gets only a notice."""
        if cutting := self._scheme.cutting():
            cause, way_out = cutting
            raise InputError(f"{cause} would change the result, as {reason}. Change that, or {way_out}")
        self._say(f"each worker takes the loss of its own rows, and the result depends on their number, as {reason}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._group.notify(message)

    def _bad_gradient(self, step: int, loss: float) -> NonFiniteError:
        found = [line for lines in gather_json(self._group, self._stepper.bad_gradients()) for line in lines]
        reason = found[-1] if found else "the gradient's norm overflows"
        return NonFiniteError(
            f"in step {step} the loss is {loss:.5g}, but {reason}: "
            "look for a root, a logarithm or a division at 0, or lower lr"
        )

    def _drop_unreached(self) -> None:
        """A parameter that no worker's loss has reached gets no step and no decay, as in one process."""
        parameters = self._stepper.parameters
        mine = [name for name, parameter in parameters.items() if parameter in self._scheme.unreached]
        for name in set(mine).intersection(*gather_json(self._group, mine)):
            parameters[name].grad = None
