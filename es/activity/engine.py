"""A generation of `ActivityES`: the clean pass on every worker, then each worker's share of the probes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.activity.full import FullProbes, Passes, in_float32
from es.activity.layers import Estimate, Layer, ParameterView
from es.activity.plan import ProbePlan
from es.activity.probes import MOST_PROBES, Probes
from es.activity.scores import Scorer
from es.activity.strategy import ActivityES
from es.activity.sweep import BackwardSweep
from es.activity.tape import Tape
from es.core.batches import row_count
from es.core.errors import InputError, NonFiniteError
from es.core.mirrored import MirroredPopulation
from es.core.population import spans
from es.core.protocols import Engine, Exchange, Gathered, Share, Work, loss_in, loss_name
from es.evaluation.calls import Caller, Calls
from es.evaluation.compile.compiler import can_compile
from es.evaluation.dispatcher import Dispatcher, Plan
from es.evaluation.precision import exact_cudnn

_CHUNK_BYTES = {"cpu": 2**22, "accelerator": 2**29}  # of a chunk's largest activation
_ELEMENT_COST = 32  # what to write an element and pass it on costs, in multiplications


class _ProbeChunk(NamedTuple):
    """Some full probes, or some members with weight noise. Chunks follow from the configuration, never the workers."""

    run: Callable[[Passes], Tensor]
    size: int  # the numbers that it gives
    cost: float


class ActivityEngine(Engine[Probes]):
    """A job is a chunk of probes, and the losses are those of the examples in the clean pass."""

    scores_every_example = False
    needs_example_losses = True
    keeps_numbers = False  # They are many, and an update reads the data too.

    def __init__(self, strategy: ActivityES, caller: Caller) -> None:
        self._strategy = strategy
        self._caller = caller
        self._space = caller.space
        self._plan: ProbePlan | None = None
        self._weight_noise: _WeightNoise | None = None
        self._estimates: list[Estimate] = []
        self._forget_the_last_pass()

    def _forget_the_last_pass(self) -> None:
        """Or two passes would be in memory at once."""
        self._sweep: BackwardSweep | None = None
        self._full: list[FullProbes] = []

    def ask(self) -> Probes:
        return self._strategy.probes()

    def work(self, trials: Probes, batch: Any) -> Work:
        self._space.check_attached()
        self._forget_the_last_pass()
        with self._caller.isolated(trials) as calls:
            self._tally = calls.tally
            with calls.tally.counting():
                tape = Tape(self._space, partial(self._clean_loss, calls.fresh(batch)), decomposes=trials.is_local)
            self._clean = self._by_example(tape.value, batch)
            passes = Passes(tape, self._clean, partial(_fresh_loss, calls, batch))
            plan = self._settle_plan(passes, trials)
        self._losses = self._clean.mean(1).cpu().numpy()

        costs, largest = _remaining_costs(tape, self._clean.numel())
        self._full = [FullProbes(tape.layers[index], own, trials, passes) for index, own in plan.layers.items()]
        chunks = list(self._probe_chunks(trials, costs, largest))
        if self._weight_noise is not None:
            chunks += self._weight_noise.chunks(trials, batch, costs[0])

        def run(jobs: range) -> Share:
            if not jobs:
                return Share(self._losses[:0])
            with self._caller.isolated(trials) as calls:
                calls.reset()  # The module's state must be saved in its own precision, before any pass widens it.
                passes = Passes(tape, self._clean, partial(_fresh_loss, calls, batch))
                found = [chunks[job].run(passes).flatten().to(self._clean.device) for job in jobs]
                return Share(torch.cat(found).cpu().numpy())

        sizes = [chunk.size for chunk in chunks]
        few = f"the probes make only {len(chunks)} chunks: raise probes, or lower the chunk size"
        return Work(
            run,
            edges=np.cumsum([0, *sizes]),
            costs=np.array([chunk.cost for chunk in chunks]),
            plan=sizes,
            typical_losses=self._losses,
            if_too_few=None if trials.is_local else few,
        )

    def _clean_loss(self, call: Callable[[], Any]) -> Any:
        self._returned = call()
        return loss_in(self._returned)

    def measures(self) -> dict[str, np.ndarray]:
        named = self._returned if isinstance(self._returned, Mapping) else {}
        return {name: self._caller.vector(named[name]).cpu().numpy() for name in named if name != loss_name(named)}

    def _by_example(self, value: Any, batch: Any) -> Tensor:
        """What the loss returned, as [examples, tokens]."""
        values, rows = self._caller.vector(value), self._caller.objective.count_examples(batch) or row_count(batch)
        if len(values) == 1 and rows != 1:
            raise InputError(
                'ActivityES needs a loss for each example, and this loss gives one number: use reduction="none", or '
                "a weight-space strategy such as OpenES"
            )
        shape = np.shape(value)
        flattened = len(shape) < 2 and rows and len(values) % rows == 0
        return values.view(rows if rows and flattened else shape[0], -1)

    def _settle_plan(self, passes: Passes, probes: Probes) -> ProbePlan:
        # A layer that starts at zero hides what lies behind it, so all trials are repeated, ever more rarely.
        is_due = probes.generation > 0 and math.log(probes.generation, 4) % 1 == 0
        if self._plan is not None and not is_due:
            self._sweep = self._plan.sweep(passes, probes)
            if self._plan.fits(passes, self._sweep, probes.generation):
                return self._plan
        self._adopt(plan := ProbePlan.make(passes, probes))
        self._sweep = plan.sweep(passes, probes)
        for notice in plan.notices(self._space, self._sweep):
            self._caller.notify(notice)
        return plan

    def _adopt(self, plan: ProbePlan | None) -> None:
        self._plan = plan
        if plan is None or not plan.weight_noise:
            self._weight_noise = None
        elif self._weight_noise is None or self._weight_noise.parameters != sorted(plan.weight_noise):
            self._weight_noise = _WeightNoise(self._caller, sorted(plan.weight_noise))

    def _probe_chunks(self, probes: Probes, costs: list[float], largest: list[int]) -> Iterator[_ProbeChunk]:
        """A layer whose probes are cheaper gets more: variance for a given time is least at 1 / sqrt(cost)."""
        own_costs = [costs[full.entry.place] for full in self._full]
        dearest = costs[0] if probes.is_local else max(own_costs, default=0)
        budget = _CHUNK_BYTES["cpu" if self._space.device.type == "cpu" else "accelerator"]
        sizes = []
        for full, cost in zip(self._full, own_costs, strict=True):
            factor = min(2 ** round(math.log2(dearest / cost) / 2), MOST_PROBES)
            has_matrix = full.layer.weight_view is not None and len(full.layer.weight_view.shape) > 1
            full.allot(probes.number * factor if has_matrix or probes.is_local else max(1, probes.number // 4))
            size = self._caller.options.chunk_size or max(1, budget // largest[full.entry.place])
            sizes.append(min(size, full.groups.number))
        for full, cost, size in zip(self._full, own_costs, self._for_enough_chunks(sizes, own_costs), strict=True):
            for round_, groups in itertools.product(range(full.rounds), spans(range(full.groups.number), size)):
                run = partial(full.changes, round_, groups)
                yield _ProbeChunk(run, len(groups) * full.shape[2:].numel(), len(groups) * cost)

    def _for_enough_chunks(self, usual: list[int], costs: list[float]) -> list[int]:
        """Each layer's chunk size. While they make too few chunks, the dearest chunks are halved."""
        sizes = usual.copy()
        while max(sizes, default=1) > 1 and self._caller.min_chunks > sum(
            full.rounds * math.ceil(full.groups.number / size) for full, size in zip(self._full, sizes, strict=True)
        ):
            dearest = max(range(len(sizes)), key=lambda place: (sizes[place] > 1) * sizes[place] * costs[place])
            sizes[dearest] = math.ceil(sizes[dearest] / 2)
        if sizes != usual:
            self._caller.tell_of_smaller_chunks("fewer probes")
        return sizes

    def follow_up(self, gathered: Gathered, exchange: Exchange | None) -> None:
        """Turn the probes' numbers into estimates. The local estimator probes each call now, sharing the large ones."""
        assert self._plan is not None
        assert self._sweep is not None
        numbers, device = gathered.numbers, self._space.device
        is_finite = bool(np.isfinite(numbers).all() and np.isfinite(self._losses).all())
        sizes = [full.shape.numel() for full in self._full]
        changes = torch.from_numpy(numbers[: sum(sizes)]).to(device).nan_to_num(0, 0, 0).split(sizes)
        scorer = Scorer(self._caller, exchange, self._compiles)
        with torch.no_grad(), exact_cudnn(device), self._space.without_autocast():
            gradients = {full.layer: full.gradient(own) for full, own in zip(self._full, changes, strict=True)}
            found = self._sweep.estimates(gradients, scorer, is_finite)
            self._estimates = [each for each in found if each.view.parameter not in self._plan.weight_noise]
        self._evaluations = scorer.probes + sum(full.shape[:2].numel() for full in self._full)
        if self._weight_noise is not None:
            self._estimates += self._weight_noise.estimates(numbers[sum(sizes) :])
            self._evaluations += len(numbers) - sum(sizes)
        self._has_tied = not numbers.any() and not any(each.gradient.any() for each in self._estimates)

    @cached_property
    def _compiles(self) -> bool:
        if self._caller.options.compile and not self.ask().is_local:
            self._caller.notify("the loss runs uncompiled, as the probes of the full estimator have no compiled path")
            return False
        return self._caller.options.compile and can_compile(self._caller)

    def settle(self, trials: Probes, batch: Any, gathered: Gathered) -> np.ndarray:
        if not np.isfinite(self._losses).any():
            raise NonFiniteError(
                f"all {len(self._losses)} losses of generation {trials.generation} are NaN or infinite, so the "
                "weights were left as they were: check the loss and the batch, or lower lr"
            )
        self._caller.advance_buffers(trials, batch)
        self._tally.absorb(self._tally.to_bytes())  # Every worker has seen the same observations.
        return self._losses

    def tell(self, trials: Probes, losses: np.ndarray) -> int:
        estimates, self._estimates = self._estimates, []
        self._strategy.descend(estimates)
        return self._evaluations

    def has_tied(self, losses: np.ndarray) -> bool:
        return self._has_tied

    def state_dict(self) -> dict[str, Any]:
        if self._plan is None:
            return {"probing": None}
        members = self._weight_noise and self._weight_noise.dispatcher.plan
        return {"probing": {"plan": self._plan.to_state(), "weight_noise": members and dataclasses.asdict(members)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        probing = state["probing"]
        self._adopt(probing and ProbePlan.from_state(probing["plan"]))
        if self._weight_noise is not None:
            self._weight_noise.dispatcher.adopt(Plan(**probing["weight_noise"]))


def _fresh_loss(calls: Calls, batch: Any) -> Callable[[], Any]:
    call = calls.fresh(batch)
    return lambda: loss_in(call())


class _WeightNoise:
    """Mirrored members with low-rank noise, for the parameters that probes cannot train."""

    def __init__(self, caller: Caller, parameters: list[int]) -> None:
        self.parameters = parameters
        options = dataclasses.replace(caller.options, compile=False)
        self.dispatcher = Dispatcher(Caller(caller.space.subset(parameters), caller.objective, options, lambda _: None))

    def chunks(self, probes: Probes, batch: Any, cost: float) -> Iterator[_ProbeChunk]:
        dispatcher = self.dispatcher
        size, seed, generation = 2 * probes.number, probes.seed, probes.generation
        self._members = members = MirroredPopulation(dispatcher.caller.space, size, seed, generation, probes.sigma, 1)

        def losses(span: range, passes: Passes) -> Tensor:
            with dispatcher.sharing(members) as calls:
                calls.reset()  # as for probes
                with in_float32(passes.tape):
                    return dispatcher.losses(calls, members, span, batch, dispatcher.caller.mean)

        for span in spans(range(size), dispatcher.prepare(members, batch).chunk_size):
            yield _ProbeChunk(partial(losses, span), len(span), len(span) * cost)

    def estimates(self, losses: np.ndarray) -> Iterator[Estimate]:
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(losses[0::2] - losses[1::2], nan=0, posinf=0, neginf=0)
        for place, index in enumerate(self.parameters):
            gradient = self._members.combine(place, gaps, 1 / (len(losses) * self._members.sigma))
            yield Estimate(ParameterView.whole(index, self._members.space.tensors[place]), gradient)


def _remaining_costs(tape: Tape, losses: int) -> tuple[list[float], list[int]]:
    """For a probe that enters at each node: the multiplications after it, and the bytes of its largest activation."""
    costs, largest, later = [float(_ELEMENT_COST * losses)], [1], 0
    for node in reversed(tape.nodes):
        elements = 0 if node.is_view or not node.outputs else node.output.numel()
        costs.append(costs[-1] + later + _ELEMENT_COST * elements)
        largest.append(max(largest[-1], elements and elements * node.output.itemsize))
        later = elements * node.fan_in if isinstance(node, Layer) else 0
    return costs[::-1], largest[::-1]
