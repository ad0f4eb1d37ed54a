"""The losses of a worker's share of a population, by the fastest path that is right."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from es.activity.probes import Probes
from es.batches import copy_of, element_count
from es.errors import InputError, TrainingError, check_choice, check_integer, first_line, is_out_of_memory
from es.evaluation.arithmetic import exact_cudnn, float32_losses
from es.evaluation.backends.reference import reference_losses
from es.evaluation.backends.vmap import verification
from es.evaluation.backends.vmap.audit import audit
from es.evaluation.backends.vmap.batched import Survey, batched_losses
from es.evaluation.backends.vmap.chunking import default_chunk_size, keep_temporaries_in_heap
from es.evaluation.backends.vmap.padding import padding_encoders, zeroing_padding
from es.evaluation.module_state import StateKeeper
from es.evaluation.racing import race
from es.noise.generators import seeded
from es.noise.philox import Key, Stream
from es.noise.population import Population, spans
from es.noise.rounding import rounds_products
from es.observations import ObservationNorm, Tally
from es.space.parameters import Space

Loss = Callable[[Any, Any], Any]
Fresh = Callable[[Any], Callable[[], Any]]  # a module or vector -> one call of the loss on it, from a clean slate
Reduce = Callable[[Any], torch.Tensor]
PRECISIONS = ("float32", "bfloat16")


class OutOfMemory(TrainingError, torch.OutOfMemoryError, MemoryError):
    """It is also each of the errors that it may stand for, so that their handlers get it."""


@dataclass
class Plan:
    """How members are evaluated. It decides the losses' last bits, so workers share it and checkpoints keep it."""

    chunk_size: int
    batched: bool
    batch_elements: int  # the size of the batch that it was made for


class Evaluator:
    """Calls `loss(module, batch)` for members. A member's loss depends on nothing but itself, the plan and the batch.

    Each call starts from the same buffers, the same global generators and a fresh copy of the batch.
    """

    def __init__(
        self, space: Space, loss: Loss, chunk_size: int | None, precision: str, notify: Callable[[str], None]
    ) -> None:
        if not callable(loss):
            raise InputError(f"loss must be a function of (model, batch), not {type(loss).__name__}")
        self.plan: Plan | None = None
        self.refusal: str | None = None  # why a chunk could not be batched, although the plan said it could
        self.tally = Tally(None)  # the observations of the last share
        self.space, self._loss, self._notify = space, loss, notify
        self._chunk_size = None if chunk_size is None else check_integer("chunk_size", chunk_size, 1)
        self._autocast = check_choice("precision", precision, PRECISIONS) == "bfloat16"
        self._keeper = StateKeeper(space, notify)
        self._encoders = padding_encoders(space.module)
        self._verified: set[tuple[bool, ...]] = set()  # the training modes in which the plan has been checked
        keep_temporaries_in_heap()

    def prepare(self, population: Population, batch: Any) -> Plan:
        """Make the plan on the first batch, and again if batches grow to twice the size. Every worker must call."""
        self.space.check_attached()
        if self.plan is None or (self.plan.batched and element_count(batch) > 2 * self.plan.batch_elements):
            survey = None if self.space.module is None else self._survey(population, batch)
            size = 1
            if survey is not None:
                size = self._chunk_size or default_chunk_size(
                    len(population), survey.member_bytes, self.space.device, survey.products
                )
            self.plan = Plan(min(size, len(population)), survey is not None, element_count(batch))
            self._verified.clear()
        if self.plan.batched and self.space.module is not None:
            modes = tuple(part.training for part in self.space.module.modules())
            if modes not in self._verified:
                self._verify(population, batch)
                self._verified.add(modes)
        if population.race is not None:  # a pair must stay together
            self.plan.chunk_size += self.plan.chunk_size % 2
        return self.plan

    def adopt(self, plan: Plan | None) -> None:
        """Go on with a saved plan, unless the user has since asked for another chunk size."""
        self.plan = plan
        if plan is not None and plan.batched and self._chunk_size is not None:
            plan.chunk_size = self._chunk_size

    def _verify(self, population: Population, batch: Any) -> None:
        """Leave the fast path if it gives some members other losses than plain evaluation does."""
        assert self.plan is not None
        try:
            reason = self._disagreement(population, batch, autocast=False)  # float32 shows far smaller faults
        except Exception as error:
            if isinstance(error, TrainingError) or not self._autocast:
                raise
            reason = self._disagreement(population, batch, autocast=True)  # The loss cannot run without.
        if reason is not None and self.space.revision == 0:
            self._notify(
                f"this run goes on as it began, with losses that are wrong ({reason}): start a new one, which "
                "will have the right ones"
            )
        elif reason is not None:
            self._notify_unbatched(reason)
            self.plan = Plan(1, False, self.plan.batch_elements)

    def _disagreement(self, population: Population, batch: Any, autocast: bool) -> str | None:
        assert self.plan is not None
        survey, fast = Survey(), dict[int, torch.Tensor]()
        with self.isolated(population, autocast) as isolate:
            fresh = partial(isolate, batch)
            for span in verification.spans_to_check(population, self.plan.chunk_size):
                values, refusal = _batched_or_not(
                    partial(self._batched, population, span, fresh, self.values, survey),
                    partial(self._one_at_a_time, population, span, fresh, self._mean),
                )
                if refusal is not None:
                    return refusal
                fast.update(zip(span, values, strict=True))
            if len(fast) == 4:
                del fast[len(population) - 2]  # A plain call is dear, and its mirror image shows as much.

            def plain() -> Callable[[], torch.Tensor]:
                call = fresh(self.space.module)
                return lambda: self.values(call())

            tolerance = verification.FLOAT64 if self._is_double() else verification.FLOAT32
            if survey.has_halves or rounds_products(self.space.device):
                tolerance = verification.HALF
            return verification.disagreement(population, fast, plain, tolerance)

    def _is_double(self) -> bool:
        return all(tensor.dtype == torch.float64 for tensor in self.space.tensors)

    def stop_batching(self) -> None:
        """From now on evaluate one member at a time. Every worker must call, in the same generation."""
        self._notify_unbatched(self.refusal or "vmap failed on another worker")
        self.plan, self.refusal = Plan(1, False, 0), None

    def losses(self, population: Population, share: range, batch: Any, examples: int | None = None) -> torch.Tensor:
        """The losses of `share`, which starts at a chunk's edge, on the host: [len(share)] or [len(share), examples].

        Call `prepare` first.
        """
        assert self.plan is not None
        self.tally = Tally(self.space.module)
        if not share:
            return torch.empty(0, dtype=self.space.loss_dtype)
        with self.isolated(population) as fresh:
            if population.race is not None:

                def score(field: Population, rows: Any) -> torch.Tensor:
                    return self._scores(field, range(len(field)), partial(fresh, rows), self.values)

                return torch.cat([race(population, span, batch, score) for span in spans(share, self.plan.chunk_size)])
            chunks = spans(share, self.plan.chunk_size) if self.plan.batched else [share]
            reduce = self._mean if examples is None else partial(self._means, examples)
            return torch.cat([self._scores(population, span, partial(fresh, batch), reduce) for span in chunks]).cpu()

    def advance_buffers(self, population: Population | Probes, batch: Any) -> None:
        """Let the mean weights update running statistics, if a module in training mode has buffers.

        Random generators that the module holds move on in the same way.
        """
        module = self.space.module
        parts = [] if module is None else [part for part in module.modules() if not isinstance(part, ObservationNorm)]
        if self._keeper.has_generators or any(part.training and len(part._buffers) for part in parts):
            with self._context(population, self._autocast):
                self._loss(module, copy_of(batch))

    def _scores(self, population: Population, span: range, fresh: Fresh, reduce: Reduce) -> torch.Tensor:
        """`reduce` of each member's loss."""
        if self.plan is None or not self.plan.batched:
            return self._one_at_a_time(population, span, fresh, reduce)

        def attempt() -> torch.Tensor:
            with self.tally.counting():
                return self._batched(population, span, fresh, reduce)

        # This batch may take the loss down a path that the survey did not.
        losses, refusal = _batched_or_not(attempt, lambda: self._one_at_a_time(population, span, fresh, reduce))
        self.refusal = self.refusal or refusal
        return losses

    def _batched(
        self, population: Population, span: range, fresh: Fresh, reduce: Reduce, survey: Survey | None = None
    ) -> torch.Tensor:
        call = fresh(self.space.module)
        with zeroing_padding(self._encoders):
            return batched_losses(population, span, call, reduce, survey)

    def _one_at_a_time(self, population: Population, span: range, fresh: Fresh, reduce: Reduce) -> torch.Tensor:
        def loss(subject: Any) -> torch.Tensor:
            call = fresh(subject)
            with self.tally.counting(), float32_losses():
                return reduce(call())

        return reference_losses(population, span, loss)

    def _survey(self, population: Population, batch: Any) -> Survey | None:
        """Try the fast path on one member. None if it cannot be used."""
        survey, first = Survey(), range(1)
        with self.isolated(population) as isolate:
            fresh = partial(isolate, batch)

            def attempt() -> torch.Tensor:
                audit(self.space, fresh(self.space.module))
                return self._batched(population, first, fresh, self._mean, survey)

            _, refusal = _batched_or_not(attempt, lambda: self._one_at_a_time(population, first, fresh, self._mean))
        if refusal is not None:
            self._notify_unbatched(refusal)
            return None
        if survey.slow:
            uses = ", ".join(f"{self.space.names[index]} (in {use})" for index, use in survey.slow.items())
            self._notify(f"these parameters are copied for each member, as their use has no low-rank rule: {uses}")
        return survey

    @contextmanager
    def isolated(
        self, population: Population | Probes, autocast: bool | None = None
    ) -> Iterator[Callable[[Any, Any], Callable[[], Any]]]:
        """Yields `fresh(batch, subject)`, which resets all that a call can change and gives one call of the loss."""
        with self._context(population, self._autocast if autocast is None else autocast) as rewind:
            state = self._keeper.save()

            def fresh(batch: Any, subject: Any) -> Callable[[], Any]:
                state.restore()
                rewind()
                return partial(self._loss, subject, copy_of(batch))

            try:
                yield fresh
            finally:
                state.close()

    def _notify_unbatched(self, reason: str) -> None:
        reason = re.sub(r"\. .*?(\)?)$", r"\1", reason).rstrip(".")  # torch's first sentence is enough
        self._notify(
            f"all parameters take the slow path, one member at a time, as the loss cannot be batched: {reason}"
        )

    @contextmanager
    def _context(self, population: Population | Probes, autocast: bool) -> Iterator[Callable[[], None]]:
        device = self.space.device
        key = Key(population.seed, Stream.LOSS, population.generation)
        torch.clear_autocast_cache()  # inside the caller's own autocast it would serve older weights
        generators = seeded(key, device)
        precision = torch.autocast(device.type, torch.bfloat16) if autocast else nullcontext()
        try:
            with torch.inference_mode(False), torch.no_grad(), exact_cudnn(device), precision, generators as rewind:
                yield rewind
        except Exception as error:
            if not is_out_of_memory(error) or isinstance(error, OutOfMemory):
                raise
            remedy = "the batch size"
            if self.plan is not None and self.plan.chunk_size > 1:
                remedy = f"the chunk size, which is {self.plan.chunk_size}, or {remedy}"
            raise OutOfMemory(f"out of memory in the loss ({first_line(error):.150}): lower {remedy}") from error

    def _mean(self, value: Any) -> torch.Tensor:
        return self.values(value).mean()

    def _means(self, examples: int, value: Any) -> torch.Tensor:
        values = self.values(value)
        if len(values) % examples:
            raise InputError(f"to centre by example, the loss must give {examples} values, not {len(values)}")
        return values.view(examples, -1).mean(1)

    def values(self, value: Any) -> torch.Tensor:
        """A loss's result as a vector."""
        dtype = self.space.loss_dtype
        if not isinstance(value, torch.Tensor):
            listed = isinstance(value, list) and all(isinstance(item, numbers.Real) for item in value)
            if not (listed or isinstance(value, numbers.Real | np.ndarray | np.bool_)):
                raise InputError(f"the loss must return a number, or one an example, not {type(value).__name__}")
            value = torch.tensor(np.array(value, np.float64))
        if value.numel() == 0 or value.is_complex():
            raise InputError(f"the loss returned {value.dtype} of shape {list(value.shape)}: it must hold real numbers")
        return value.detach().to(dtype).reshape(-1)


def _batched_or_not(
    attempt: Callable[[], torch.Tensor], reference: Callable[[], torch.Tensor]
) -> tuple[torch.Tensor, str | None]:
    """The fast path's losses, or else the reference's and the reason. The loss's own errors are raised."""
    outcome = _outcome(attempt)
    if isinstance(outcome, torch.Tensor):
        return outcome, None
    losses = reference()  # A fault of the loss's own shows up here.
    if isinstance(_outcome(attempt), torch.Tensor):
        raise outcome  # It does not repeat, so vmap was not the cause.
    return losses, first_line(outcome)


def _outcome(attempt: Callable[[], torch.Tensor]) -> torch.Tensor | Exception:
    """The result, or the error. Our own verdicts are raised, and so is lack of memory: a plan must not depend on it."""
    try:
        return attempt()
    except Exception as error:
        if isinstance(error, TrainingError) or is_out_of_memory(error):
            raise
        return error
