"""A generation of `ActivityES`, as the trainer sees it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.activity import plan as notices
from es.activity import plan as routes
from es.activity import sweep as local
from es.activity.full import Site
from es.activity.layers import Layer
from es.activity.probes import MOST_PROBES, Estimate, Part, Probes
from es.activity.record import Trace, record
from es.activity.replay import Passes, in_float32
from es.activity.scores import Team
from es.activity.strategy import ActivityES
from es.activity.sweep import sweep
from es.core.batches import row_count
from es.core.errors import InputError, NonFiniteError, is_out_of_memory
from es.core.mirrored import MirroredPopulation
from es.core.population import spans
from es.core.protocols import Engine, Exchange, Gathered, Plan, Share, Work
from es.evaluation.calls import Caller
from es.evaluation.compile.compiler import can_compile
from es.evaluation.evaluator import Evaluator
from es.evaluation.precision import exact_cudnn

_CHUNK_BYTES = {"cpu": 2**22, "accelerator": 2**29}  # of a chunk's largest activation
_ELEMENT_COST = 32  # what to write an element and pass it on costs, in multiplications


class Job(NamedTuple):
    """One chunk of probes, or of weight-noise members. Jobs follow from the configuration, never the workers."""

    run: Callable[[], Tensor]
    size: int  # the numbers that it gives
    cost: float


class Prober:
    """Call `begin`, then `run` on a share of its jobs, then `estimates` on the numbers of all jobs."""

    def __init__(self, caller: Caller) -> None:
        self.routes: routes.Routes | None = None
        self.jobs: list[Job] = []
        self.evaluations = 0
        self._plan: local.Plan | None = None
        self._sites: list[Site] = []
        self._caller = caller
        self._space = caller.space
        self._notify = caller.notify
        self._loose: tuple[list[int], Evaluator] | None = None  # parameters that get weight noise

    def begin(self, probes: Probes, batch: Any) -> Tensor:
        """Make the clean pass and the jobs. Returns the clean losses, [examples, tokens]. Every worker must call."""
        self._space.check_attached()
        self._probes = probes
        self._batch = batch
        self._forget_the_last_pass()
        with self._caller.isolated(probes) as calls:
            loss = partial(calls.fresh, batch)
            self.tally = calls.tally
            with self.tally.counting():
                self._trace = trace = record(self._space, loss(), taped=probes.is_local)
            self._clean = clean = self._by_example(trace.value, batch)
            passes = Passes(self._space, trace, clean, loss)
            # A layer that starts at zero hides what lies behind it, so all trials are repeated, ever more rarely.
            due = probes.generation > 0 and math.log(probes.generation, 4) % 1 == 0
            self._make_plan()
            if self.routes is None or due or not self.routes.fit(passes, self._plan, probes.generation):
                self._adopt(routes.find(passes, probes))
                self._make_plan()
                if self._plan is not None:
                    for notice in notices.of_bars(self._space, trace, self._plan):
                        self._notify(notice)
        assert self.routes is not None
        self._sites = [Site(trace, index, route, probes, len(clean)) for index, route in self.routes.by_step.items()]
        self.jobs = [*self._probe_jobs(), *self._weight_jobs()]
        members = 0 if self._loose is None else len(self._members)
        self.evaluations = sum(site.rounds * site.groups for site in self._sites) + members
        return clean

    def _forget_the_last_pass(self) -> None:
        """Or two passes would be in memory at once."""
        self._trace = Trace()
        self._plan = None
        self._sites = []
        self.jobs = []

    def _make_plan(self) -> None:
        if self._probes.is_local and self.routes is not None:
            self._plan = local.make_plan(self._trace, self._probes, self._clean.numel(), self.routes.mixed)

    def run(self, jobs: range) -> np.ndarray:
        if not jobs:
            return torch.empty(0, dtype=self._space.loss_dtype).numpy()
        with self._caller.isolated(self._probes) as calls:
            calls.reset()  # The module's state must be saved in its own precision, before any pass widens it.
            self._passes = Passes(self._space, self._trace, self._clean, partial(calls.fresh, self._batch))
            found = [self.jobs[job].run().flatten().to(self._clean.device) for job in jobs]
            del self._passes
            return torch.cat(found).cpu().numpy()

    def estimates(self, numbers: np.ndarray, exchange: Exchange | None) -> list[Estimate]:
        """Every worker must call. `exchange` shares the probes of the hops, and is None for a lone worker."""
        assert self.routes is not None
        finite = bool(np.isfinite(numbers).all()) and bool(self._clean.isfinite().all())
        team = Team(self._caller, exchange, compiles=self._plan is not None and self._compiles)
        credits = self._credits(numbers, finite)
        if self._plan is None:
            found: Iterator[Estimate] = itertools.chain.from_iterable(
                self._trace.steps[index].estimates(credit, finite) for index, credit in credits
            )
        else:
            found = sweep(self._space, self._trace, self._plan, credits, team, finite)
        with torch.no_grad(), exact_cudnn(self._space.device), self._space.without_autocast():
            probed = [estimate for estimate in found if estimate.part.parameter not in self.routes.loose]
        self.evaluations += team.probes
        return [*probed, *self._weight_estimates(numbers)]

    @cached_property
    def _compiles(self) -> bool:
        return self._caller.options.compile and can_compile(self._caller)

    def _credits(self, numbers: np.ndarray, finite: bool) -> Iterator[tuple[int, Tensor]]:
        """Each site's step, and the gradient of its output."""
        values, start = torch.from_numpy(numbers).to(self._space.device), 0
        for site in self._sites:
            shape = (site.rounds, site.groups, len(self._clean), self._tokens(site))
            changes = values[start : (start := start + math.prod(shape))].view(shape)
            yield site.index, site.credit(changes if finite else changes.nan_to_num(0, 0, 0), self._clean.numel())

    def _weight_estimates(self, numbers: np.ndarray) -> Iterator[Estimate]:
        if self._loose is None:
            return
        losses = numbers[-len(self._members) :]
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(losses[0::2] - losses[1::2], nan=0, posinf=0, neginf=0)
        for place, index in enumerate(self._loose[0]):
            gradient = self._members.combine(place, gaps, 1 / (len(self._members) * self._members.sigma))
            yield Estimate(Part.whole(index, self._space.tensors[index]), gradient)

    def state_dict(self) -> dict[str, Any] | None:
        if self.routes is None:
            return None
        plan = None if self._loose is None else self._loose[1].plan
        return {"routes": self.routes.to_state(), "weights": plan and dict(vars(plan))}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.routes = self._loose = None
        if state is not None:
            self._adopt(routes.Routes.from_state(state["routes"]))
            if self._loose is not None:
                self._loose[1].adopt(Plan(**state["weights"]))

    def _by_example(self, value: Any, batch: Any) -> Tensor:
        values, rows = self._caller.values(value), self._caller.objective.count_examples(batch) or row_count(batch)
        if len(values) == 1 and rows != 1:
            raise InputError(
                'ActivityES needs a loss for each example, and this loss gives one number: use reduction="none", or '
                "a weight-space strategy such as OpenES"
            )
        shape = np.shape(value)
        flattened = len(shape) < 2 and rows and len(values) % rows == 0
        return values.view(rows if rows and flattened else shape[0], -1)

    def _adopt(self, found: routes.Routes) -> None:
        self.routes, loose = found, sorted(found.loose)
        if not loose:
            self._loose = None
        elif self._loose is None or self._loose[0] != loose:
            options = dataclasses.replace(self._caller.options, compile=False)
            caller = Caller(self._space.subset(loose), self._caller.objective, options, lambda _: None)
            self._loose = loose, Evaluator(caller)
        for notice in notices.of_routes(self._space, found):
            self._notify(notice)

    def _tokens(self, site: Site) -> int:
        return 1 if site.route.layout.tokens == "all" else self._clean.shape[1]

    def _probe_jobs(self) -> Iterator[Job]:
        """A layer whose probes are cheaper gets more: variance for a given time is least at 1 / sqrt(cost)."""
        costs, largest = _remaining_costs(self._trace, self._clean.numel())
        dearest = costs[0] if self._plan else max((costs[site.entry] for site in self._sites), default=0)
        budget = _CHUNK_BYTES["cpu" if self._space.device.type == "cpu" else "accelerator"]
        sizes = []
        for site in self._sites:
            factor = min(2 ** round(math.log2(dearest / costs[site.entry]) / 2), MOST_PROBES)
            has_matrix = any(len(part.shape) > 1 for part in self._trace.steps[site.index].parts)
            site.allot(self._probes.number * factor if has_matrix or self._plan else max(1, self._probes.number // 4))
            sizes.append(self._caller.options.chunk_size or max(1, budget // largest[site.entry]))
        sizes = self._for_enough_chunks(sizes, [costs[site.entry] for site in self._sites])
        for site, chunk_size in zip(self._sites, sizes, strict=True):
            for round_, groups in itertools.product(range(site.rounds), spans(range(site.groups), chunk_size)):
                size = len(groups) * len(self._clean) * self._tokens(site)
                yield Job(partial(self._changes, site, round_, groups), size, len(groups) * costs[site.entry])

    def _for_enough_chunks(self, sizes: list[int], costs: list[float]) -> list[int]:
        """Each site's chunk size. While they make too few chunks, the dearest chunks are halved."""

        def chunks(sizes: list[int]) -> int:
            return sum(site.rounds * -(-site.groups // size) for site, size in zip(self._sites, sizes, strict=True))

        usual = [min(size, site.groups) for site, size in zip(self._sites, sizes, strict=True)]
        sizes = usual.copy()
        while chunks(sizes) < self._caller.min_chunks and max(sizes, default=1) > 1:
            dearest = max(range(len(sizes)), key=lambda place: (sizes[place] > 1) * sizes[place] * costs[place])
            sizes[dearest] = -(-sizes[dearest] // 2)
        if sizes != usual:
            self._caller.tell_of_smaller_chunks("fewer probes")
        return sizes

    def _changes(self, site: Site, round: int, groups: range) -> Tensor:
        route = site.route
        try:
            found = self._passes.losses(site.entry, site.probed(round, groups), route.batched, route.taped)
        except RuntimeError as error:  # This batch may take the loss down a path that the trials did not.
            if not (route.batched or route.taped) or is_out_of_memory(error):
                raise
            found = self._passes.losses(site.entry, site.probed(round, groups))
        changes = found - self._clean
        return changes.sum(2) if site.route.layout.tokens == "all" else changes

    def _weight_jobs(self) -> Iterator[Job]:
        if self._loose is None:
            return
        probes, evaluator = self._probes, self._loose[1]
        self._members = MirroredPopulation(evaluator.caller.space, 2 * probes.number, *probes[:3], rank=1)
        plan = evaluator.prepare(self._members, self._batch)
        cost = _remaining_costs(self._trace, self._clean.numel())[0][0]
        for span in spans(range(len(self._members)), max(plan.chunk_size, 1)):
            yield Job(partial(self._weight_losses, evaluator, span), len(span), len(span) * cost)

    def _weight_losses(self, evaluator: Evaluator, span: range) -> Tensor:
        with evaluator.sharing(self._members) as calls:
            calls.reset()  # as in `run`
            with in_float32(self._space, self._trace):
                return evaluator.losses(calls, self._members, span, self._batch, evaluator.caller.mean)


def _remaining_costs(trace: Trace, losses: int) -> tuple[list[float], list[int]]:
    """For a probe that enters at each step: the multiplications after it, and the bytes of its largest activation."""
    costs, largest, later = [float(_ELEMENT_COST * losses)], [1], 0
    for step in reversed(trace.steps):
        costs.append(costs[-1] + later + _ELEMENT_COST * step.output.numel())
        largest.append(max(largest[-1], step.output.nbytes))
        later = step.output.numel() * step.call.fan_in if isinstance(step.call, Layer) else 0
    return costs[::-1], largest[::-1]


class ActivityEngine(Engine[Probes]):
    """Every worker makes the clean pass. A job is a chunk of probes, and the losses are those of the examples."""

    scores_every_example = False
    needs_example_losses = True
    keeps_numbers = False  # They are many, and an update reads the data too.

    def __init__(self, strategy: ActivityES, caller: Caller) -> None:
        self._strategy = strategy
        self._caller = caller
        self._prober = Prober(caller)
        self._clean_losses = np.empty(0)
        self._estimates: list[Estimate] = []
        self._has_tied = False

    def ask(self) -> Probes:
        return self._strategy.probes()

    def work(self, trials: Probes, batch: Any) -> Work:
        if self._caller.options.compile and not trials.is_local:
            self._caller.notify("the loss runs uncompiled, as the probes of the full estimator have no compiled path")
        self._clean_losses = self._prober.begin(trials, batch).mean(1).cpu().numpy()
        sizes = [job.size for job in self._prober.jobs]
        few = f"the probes make only {len(sizes)} chunks: raise probes, or lower the chunk size"
        return Work(
            run=lambda jobs: Share(self._prober.run(jobs)),
            edges=np.cumsum([0, *sizes]),
            costs=np.array([job.cost for job in self._prober.jobs]),
            plan=sizes,
            typical_losses=self._clean_losses,
            if_too_few=None if trials.is_local else few,
        )

    def follow_up(self, gathered: Gathered, exchange: Exchange | None) -> None:
        self._estimates = self._prober.estimates(gathered.numbers, exchange)
        self._has_tied = not gathered.numbers.any() and not any(each.gradient.any() for each in self._estimates)

    def settle(self, trials: Probes, batch: Any, gathered: Gathered) -> np.ndarray:
        if not np.isfinite(self._clean_losses).any():
            raise NonFiniteError(
                f"all {len(self._clean_losses)} losses of generation {trials.generation} are NaN or infinite, so the "
                "weights were left as they were: check the loss and the batch, or lower lr"
            )
        self._caller.advance_buffers(trials, batch)
        tally = self._prober.tally
        tally.absorb(tally.to_bytes())  # every worker has seen the same
        return self._clean_losses

    def tell(self, trials: Probes, losses: np.ndarray) -> int:
        estimates, self._estimates = self._estimates, []
        self._strategy.descend(estimates)
        return self._prober.evaluations

    def has_tied(self, losses: np.ndarray) -> bool:
        return self._has_tied

    def repair(self, trials: Probes, state: dict[str, Any]) -> None:
        self._strategy.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {"plan": None, "probing": self._prober.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prober.load_state_dict(state["probing"])
