"""The gradient of the global batch's loss, or else the reason why there is none. All workers decide alike."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from backprop_baseline import splitting as means
from backprop_baseline.lockstep import OutOfStep
from backprop_baseline.messages import gather_json
from backprop_baseline.optimizers import Stepper
from backprop_baseline.schemes.base import Scheme
from backprop_baseline.snapshot import Generators, Snapshot
from es.core.errors import InputError, NonFiniteError
from es.core.protocols import Status

# A worker's tally; whether its gradient is finite, and has missed a parameter; its clock and wish to stop.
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

    def plan(self, batch: Any, is_first: bool) -> None:
        """Decide how the step's batch is cut, and say why if it is not shared out."""
        scheme = self._scheme
        scheme.plan(batch, is_first)
        if self._group.size > 1 and (name := scheme.batch_norm()) is not None:
            self._say_unshared(f"the batch norm {name!r} needs all rows. A group norm would not, nor nn.SyncBatchNorm")

    def probe(self, batch: Any, whole_copy: nn.Module | None) -> None:
        """Try whether the planned cut would change the loss. A collective."""
        with torch.enable_grad():
            objections = gather_json(self._group, self._scheme.probe(batch, whole_copy))
        if any(objections):
            self._object(next(filter(None, objections)), batch)

    def compute(self, batch: Any, step: int, measure: Callable[[], None] | None) -> float:
        """Leave the gradient in the parameters, and return the loss. After an error the model is as it was.

        `measure` is given in the first steps, and called after each forward pass. Those steps are also reviewed.
        """
        snapshot = Snapshot(self._scheme.modules)
        try:
            return self._compute(batch, step, measure, snapshot)
        except BaseException as error:
            self._undo(snapshot)
            if not isinstance(error, OutOfStep):
                raise
        if self._scheme.objection is not None:
            raise InputError("the workers' losses use different parameters for the same rows: use ddp or zero1")
        self._object("the workers' rows use different parameters, which ddp and zero1 would allow", batch)
        return self.compute(batch, step, measure)

    def _undo(self, snapshot: Snapshot) -> None:
        self._scheme.discard()
        snapshot.restore()

    def _compute(self, batch: Any, step: int, measure: Callable[[], None] | None, snapshot: Snapshot) -> float:
        scheme = self._scheme
        generators = Generators(scheme.device) if measure else None
        agreed = self._differentiate(batch, measure)
        objection = None if generators is None else self._review(snapshot, generators)
        if agreed.tally.uneven and agreed.tally.mixed and scheme.parts > 1:
            objection = "the loss adds terms that are means over different counts, which vary within the batch"
        if objection is not None:
            self._undo(snapshot)
            self._object(objection, batch)
            agreed = self._differentiate(batch, measure)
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

    def _review(self, snapshot: Snapshot, generators: Generators) -> str | None:
        """What in the passes just made would let the step depend on how the batch was cut, if anything."""
        scheme = self._scheme
        cutting, changed = scheme.cutting(), snapshot.changed_buffers()
        everyone = gather_json(self._group, [changed, generators.have_moved()])
        buffers, draws = zip(*everyone, strict=True)
        if cutting and any(buffers):
            return f"each forward pass changes the buffer {next(name for own in buffers for name in own)}"
        if cutting and any(draws):
            self._say(f"with {cutting[0]}, dropout and other noise have the same distribution but other values")
        if scheme.data_size > 1 and scheme.has_equal_weights:
            for name in sorted(set().union(*buffers)):
                if any(own.get(name) != changed.get(name) for own in buffers):
                    return f"the buffer {name} follows the rows that it sees"
        return None

    def _object(self, reason: str, batch: Any) -> None:
        """Workers can each take the whole batch. Microbatches cannot, as they are there to save memory."""
        if cutting := self._scheme.cutting():
            cause, way_out = cutting
            raise InputError(f"{cause} would change the result, as {reason}. Change that, or {way_out}")
        self._scheme.objection = reason
        self._scheme.plan(batch, is_first=False)
        self._say_unshared(reason)

    def _say_unshared(self, reason: str) -> None:
        self._say(f"every worker takes the whole batch, so more workers are no faster, as {reason}")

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
