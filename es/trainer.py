"""The ES loop: ask, evaluate a share, gather, tell."""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.activity.engine import ActivityEngine
from es.core import checkpoint, migrate, stages
from es.core.batches import copy_of, fingerprint, naming_a_lone_class, quick_fingerprint, raw_bytes
from es.core.errors import InputError, TrainingError, check_number, check_same
from es.core.population import Population
from es.core.protocols import Engine, Gathered, Loss, Objective, Options, Share, StepContext, Work, as_objective
from es.core.scopes import Uninterrupted
from es.core.space.parameters import layout, tensor_scales
from es.distributed.mpi.transport import join
from es.distributed.teams import default_team, team_for
from es.distributed.transport import Audit, Checks
from es.distributed.worker import align
from es.evaluation import precision as rounding
from es.evaluation.calls import Caller
from es.evaluation.compile.guards import held_by
from es.evaluation.engine import PopulationEngine, RaceEngine, scorer
from es.evaluation.windows import WindowEngine
from es.strategies.base import Strategy
from es.strategies.diagnostics import UNKNOWN, Diagnostics, Reading
from es.strategies.stepping import SteppingStrategy

_ENGINES: dict[str, Any] = {"population": PopulationEngine, "race": RaceEngine, "probes": ActivityEngine}
_WEIGHT_CHECK_EVERY = 32  # generations
_TIES_TO_WARN = 3  # generations in a row
_ROUNDING, _HALF_ROUNDING = 1e-4, 2e-2  # of a loss, between honest workers


@dataclass(frozen=True)
class Report:
    """What `Trainer.step` returns. `bytes_sent` and `seconds` are this worker's, and the rest is the same on all.

    Attributes:
        step: the generations finished, this one included.
        loss: the mean of the members' finite losses.
        evaluations: the members evaluated, or the episodes played, in this generation by all workers together.
        nonfinite: the members, or for `ActivityES` the examples, whose loss was NaN or infinite.
        bytes_sent: what this worker sent in this generation.
        seconds: by phase: "evaluate", "gather" (waiting included) and "update".
        env_steps: the time steps of all training episodes so far, or 0 if the loss plays none.
        diagnostics: with `diagnose=True`: "signal", "spread", "ties", "distance" and "random_walk". None is unknown.
        measures: the loss's further named values, or an episode's measures. Each is the mean of the finite ones.
    """

    step: int
    loss: float
    evaluations: int
    nonfinite: int
    bytes_sent: int
    seconds: dict[str, float]
    env_steps: int = 0
    diagnostics: dict[str, float | None] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)


class Trainer:
    """Runs a strategy on a loss, alone or on every rank of an MPI job.

    All workers must make the same calls with the same batches, from construction on. Only `save` is exempt,
    unless the loss is an `Unrolled`.

    Args:
        strategy: the search. Workers whose modules start from different weights get those of rank 0.
        loss: `loss(model, batch)`, giving a number or one an example, or an `es.Objective`. If the strategy searches
            a vector, `model` is a member. It runs under `no_grad`, and may turn autograd on itself. It may
            give a dict of such values. The one named "loss", or else the first, is trained on, and the rest reported.
        comm: an mpi4py communicator, an `es.Swarm`, or "local" to work alone. By default the world, under a launcher.
        chunk_size: members evaluated at once. By default it follows from the size of their activations.
        precision: "bfloat16" runs the loss under autocast. Updates are never below float32.
        centre: centre each example's losses over the population and scale them alike, before their mean is taken.
            Workers then send a value for each member and example.
        audit: the share of the chunks that a second worker evaluates again. Wrong returns raise, naming their worker.
        timeout: seconds that workers wait for one that has stalled, before they raise and name it.
        compile: trace a chunk's pass once and compile it. That takes a while, and then each generation is quicker.
        min_chunks: the default chunk size makes at least so many. By default it is the workers that the run began with.
        share_update: the workers of a host each compute a part of the update. The result has the same bits.
            By default they do so on CPUs, where it saves time and there is memory to spare.
        diagnose: measure whether the search is learning, for each `Report`. `fit` and `es train` always do.
    """

    def __init__(
        self,
        strategy: Strategy[Any],
        loss: Loss,
        *,
        comm: Any = None,
        chunk_size: int | None = None,
        precision: str = "float32",
        centre: bool = False,
        audit: float = 0.0,
        timeout: float | None = None,
        compile: bool = False,
        min_chunks: int | None = None,
        share_update: bool | None = None,
        diagnose: bool = False,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(f"the first argument must be a strategy, such as es.OpenES(model), not {type(strategy)}")
        options = Options(chunk_size, precision, bool(centre), audit, compile, min_chunks, share_update, diagnose)
        self.options, self.strategy = options, strategy
        self.diagnostics = Diagnostics(strategy.space, strategy.momentum) if diagnose else None
        self._objective = as_objective(loss)
        engine = WindowEngine if self._objective.windows > 1 else _ENGINES[strategy.engine]
        _check_together(strategy, engine, self._objective, options)

        self._transport = join(comm)
        if engine.is_pinned and self._transport.has_peers and self.workers == 1:
            raise InputError("volunteers come and go, and so cannot keep the states of an Unrolled: use mpirun")
        if timeout is not None:
            self._transport.timeout = check_number("timeout", timeout)
        self._notified: set[str] = set()
        self._caller = Caller(
            strategy.space, self._objective, options, self._notify_once, lambda: self.rank == 0, lambda: self.workers
        )
        if chunk_size is None:
            self._caller.min_chunks = options.min_chunks or self.workers
        self.engine: Engine[Any] = engine(strategy, self._caller)
        self._ties = 0  # generations in a row in which all members have tied
        self._precision_checked = -1  # the generation in which it last was
        has_halves = self._caller.autocasts or any(tensor.element_size() < 4 for tensor in strategy.space.tensors)
        self._audit = Audit(float(audit), _HALF_ROUNDING if has_halves else _ROUNDING)

        module = strategy.space.module
        if module is not None and any(held is module for held in held_by(loss)):
            self._notify_once(
                "the loss holds the searched module, which inside the loss is the member and not the mean: for an "
                "opponent or a reference, use es.unperturbed(model)"
            )

        settings = strategy.settings() | vars(options) | {"seed": strategy.seed, "chunk_size": None}
        self._transport.retry(lambda: align(self._transport, strategy.space.named() | self.unsearched(), settings))
        if self.workers > 1:
            self._take_scales()
        self._transport.lead(self)
        if self.workers > 1 and options.share_update is not False:
            self.engine.team = (team_for if share_update else default_team)(self._transport, strategy)

    @property
    def rank(self) -> int:
        """This worker's number. It may change when another worker is lost."""
        return self._transport.rank

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return self._transport.size

    @property
    def chunk_size(self) -> int | None:
        """Members evaluated at once. None before the first batch, and for `ActivityES`, whose layers each have one."""
        return self.engine.chunk_size

    def step(self, batch: Any = None) -> Report:
        """Run one generation on `batch`, which the loss gets as its second argument."""
        with naming_a_lone_class(batch):
            return self._transport.supervise(self._step, batch)

    def _step(self, batch: Any) -> Report:
        engine, transport = self.engine, self._transport
        self.measure(batch)
        start, sent_before, waited_before = time.perf_counter(), transport.bytes_sent, transport.seconds_waited

        trials = engine.ask()
        prepared, gathered = self._gathered(trials, batch)
        self._before_update()
        with Uninterrupted():  # Running statistics and weights move together, or not at all.
            losses = engine.settle(trials, prepared, gathered)
            evaluated = time.perf_counter()
            transport.announce()
            evaluations = engine.tell(trials, losses)
            diagnostics = self._after_update()
        self._watch_for_ties(losses)
        if self.diagnostics is None:  # Or they have waited already.
            self.strategy.space.wait_for_device()

        waited = transport.seconds_waited - waited_before
        finite = engine.reported(losses)[np.isfinite(losses)]
        updating = time.perf_counter() - evaluated
        return Report(
            step=self.strategy.generation,
            loss=float(finite.mean(dtype=np.float64)),
            evaluations=evaluations,
            nonfinite=len(losses) - len(finite),
            bytes_sent=transport.bytes_sent - sent_before,
            seconds={"evaluate": evaluated - start - waited, "gather": waited, "update": updating},
            env_steps=self.engine.env_steps,
            diagnostics=diagnostics,
            measures={name: _finite_mean(values) for name, values in engine.measures().items()},
        )

    def _before_update(self) -> None:
        if self.diagnostics is not None:
            self.diagnostics.walk.before_step()

    def _after_update(self) -> Reading:
        return {} if self.diagnostics is None else self.diagnostics.after_step(self.engine.reading or UNKNOWN)

    def evaluate(self, population: Population, batch: Any = None) -> torch.Tensor:
        """Every member's loss on `batch`: [len(population)], on the host, the same on every worker.

        The population is what `strategy.ask()` returned, and the result is for `strategy.tell`.
        """
        self.strategy.check_current(population)
        return torch.from_numpy(self.engine.settle(population, *self._gathered(population, batch)))

    def _gathered(self, trials: Any, batch: Any) -> tuple[Any, Gathered]:
        """The prepared batch, and what all workers have found on it."""
        self._check_precision(batch)
        prepared = self.prepared(batch)
        return prepared, self._transport.retry(partial(self._gather, trials, batch, prepared))

    def _gather(self, trials: Any, batch: Any, prepared: Any) -> Gathered:
        """Evaluate this worker's share, and gather everyone's. It can start again if a worker is lost."""
        while True:
            work = self.engine.work(trials, prepared)
            idle = self.workers - len(work.costs)
            if idle > 0 and work.if_too_few is not None:
                self._notify_once(f"{idle} of {self.workers} workers sit idle, as {work.if_too_few}")
            gathered = self._transport.run(work, self._checks(work, batch), self._audit)
            if gathered.drifted is None:
                self.engine.follow_up(gathered, self._exchange if self._transport.has_peers else None)
                return gathered
            self._repair(trials, gathered.drifted)  # These were not the losses of one population.

    def _exchange(self, work: Work) -> np.ndarray:
        return self._transport.run(work, Checks(), self._audit).numbers

    def _checks(self, work: Work, batch: Any) -> Checks:
        if not self._transport.has_peers:
            return Checks()
        strategy = self.strategy
        is_due = strategy.generation % _WEIGHT_CHECK_EVERY == 0
        return Checks(
            batch=quick_fingerprint(batch),
            settings=fingerprint((strategy.generation, strategy.seed, strategy.controls(), work.plan)),
            weights=quick_fingerprint(strategy.space.tensors) if is_due else 0,
        )

    def _repair(self, trials: Any, ranks: str) -> None:
        state = self._transport.from_first(lambda: checkpoint.encode(self.strategy.live_state()))
        self.strategy.load_state_dict(checkpoint.decode(state))
        if isinstance(trials, Population):
            self.strategy.renew(trials)
        self._notify_once(
            f"the weights of workers {ranks} had drifted apart, so all now have the state of worker 0. This will "
            "recur if their hardware or threads differ, except under OpenES with a built-in optimizer"
        )

    def _watch_for_ties(self, losses: np.ndarray) -> None:
        self._ties = self._ties + 1 if self.engine.has_tied(losses) else 0
        if self._ties == _TIES_TO_WARN and self.strategy.space.module is not None:
            self._notify_once(
                f"all members have tied for {_TIES_TO_WARN} steps, so nothing is being learnt. Unless the task is "
                "solved, raise sigma or the batch size, or give the reward partial credit"
            )

    def prepare(self, batch: Any = None) -> int | None:
        """Try the loss on `batch` and settle how members are evaluated, as the first step would. Returns chunk_size."""
        self.measure(batch)
        self._check_precision(batch)
        self.work(batch)
        return self.chunk_size

    def measure(self, batch: Any, *more: Any) -> bool:
        """Put numbers in place of "auto". Rank 0 measures alone, so they do not depend on the workers.

        Returns whether it has found the start to be trained. `more` batches make that surer.
        """
        strategy = self.strategy
        if not isinstance(strategy, SteppingStrategy) or not (wanted := strategy.unmeasured):
            return False
        self._take_scales()
        losses_of = [self._scorer(one, self.options.precision) for one in (batch, *more)]
        measure = naming_a_lone_class(batch)(lambda: strategy.measure(self._objective, batch, losses_of)._asdict())
        chosen = self._transport.value_from_first(measure)
        for name in wanted:
            setattr(strategy, name, chosen[name])
        in_words = " and ".join(f"{name} {chosen[name]:g}" for name in wanted)
        stages.announce(f"auto chose {in_words}: {chosen['reason']}")
        return chosen["is_trained"]

    def _take_scales(self) -> None:
        """Each tensor's scale comes from the start weights as they now are, and as rank 0 rounds them."""
        strategy = self.strategy
        if isinstance(strategy, SteppingStrategy) and strategy.scales is not None and strategy.generation == 0:
            strategy.scales = self._transport.value_from_first(lambda: tensor_scales(strategy.space))

    def _check_precision(self, batch: Any) -> None:
        """Go on in float32 if bfloat16 drowns the members' differences. Rank 0 measures, and the plan records it."""
        generation = self.strategy.generation
        is_due = rounding.is_due(generation) and generation != self._precision_checked
        if not (is_due and self._caller.autocasts and isinstance(self.engine, PopulationEngine)):
            return

        def measure() -> float:
            population = self.engine.ask()
            rounded = self._scorer(batch, "bfloat16")(population, rounding.MEMBERS)
            try:
                return rounding.agreement(rounded, self._scorer(batch, "float32")(population, rounding.MEMBERS))
            except RuntimeError:  # The loss cannot run without autocast, so there is no choice.
                return 1.0

        agreement = self._transport.value_from_first(measure)
        self._precision_checked = generation
        if agreement < rounding.LEAST_AGREEMENT:
            self._caller.in_float32 = True
            self._notify_once(
                f"the loss runs in float32 from step {generation + 1}, as bfloat16 rounds away the differences between "
                f"members: their cosine with the true ones is {agreement:.2f}"
            )

    def _scorer(self, batch: Any, precision: str) -> Callable[..., np.ndarray]:
        options = Options(chunk_size=self.options.chunk_size, precision=precision)
        prepared = partial(self._precomputed, batch, is_probed=False, autocast=precision == "bfloat16")
        return scorer(self.strategy.space, self._objective, options, prepared)

    def prepared(self, batch: Any) -> Any:
        """The batch that the members of the present generation get."""
        return self._precomputed(batch, self.engine.needs_example_losses, self._caller.autocasts)

    def _precomputed(self, batch: Any, is_probed: bool, autocast: bool) -> Any:
        context = StepContext(self.strategy.seed, self.strategy.generation, is_probed, autocast)
        return self._objective.precompute(self.strategy.space.module, self._objective.prepare(batch), context)

    def work(self, batch: Any) -> Work:
        """The present generation as jobs."""
        return self.engine.work(self.engine.ask(), self.prepared(batch))

    def entry(self) -> dict[str, Any]:
        """The journal's line for the last step. See docs/formats.md."""
        return {"step": self.strategy.generation, **self.strategy.controls(), **self.engine.entry()}

    def redo(self, entry: dict[str, Any], batch: Any = ...) -> None:
        """Take a step again from its `entry`. Without the `batch`, running statistics stay as they are."""
        self.strategy.set_controls(entry)
        if self.engine.is_pinned and batch is not ...:  # The states must move on too.
            self._gathered(self.engine.ask(), batch)
        if self.engine.keeps_numbers:
            self._before_update()
            self.engine.redo(entry, batch if batch is ... else self.prepared(batch))
            self._after_update()
        else:
            self.step(batch)

    def save(self, folder: str | os.PathLike[str], *, frozen: bool = True) -> None:
        """Add a checkpoint to `folder`, atomically. Rank 0 writes it; on other ranks the call does nothing.

        With `frozen=False` it holds only a digest of the frozen parameters, and `load` needs a module that has them.
        """
        state = self.checkpoint_state(frozen) if self.rank == 0 or self.engine.is_pinned else None
        if self.rank == 0:
            checkpoint.write(Path(folder), state)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from the newest intact checkpoint, with any number of workers. Only rank 0 needs to see `folder`."""
        data = self._transport.from_first(lambda: checkpoint.read(Path(folder), self._transport.notify))
        self.load_state_dict(checkpoint.decode(data))

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a checkpoint holds: the strategy, the rest of the module, and how it is evaluated."""
        return copy_of(self.checkpoint_state())

    def checkpoint_state(self, with_frozen: bool = True) -> dict[str, Any]:
        """The same with no copy made, to be written out before the next generation."""
        unsearched = self.unsearched()
        left_out = {} if with_frozen else _frozen(unsearched)
        return {
            "format": migrate.FORMAT,
            "strategy": self.strategy.live_state(),
            "module": {name: tensor.detach() for name, tensor in unsearched.items() if name not in left_out},
            "frozen": _digest(left_out) if left_out else None,
            "min_chunks": self._caller.min_chunks,
            "env_steps": self.engine.env_steps,
            "diagnostics": self.diagnostics and self.diagnostics.state_dict(),
            **self.engine.state_dict(),
            **({"unrolls": self._unrolls(self.engine)} if isinstance(self.engine, WindowEngine) else {}),
        }

    def _unrolls(self, engine: WindowEngine) -> dict[str, Any] | None:
        """All members' states. This is the only time that they travel."""

        def gather() -> list[Any]:
            nothing = Work(lambda _: Share(np.zeros(0)), np.zeros(1, int), np.ones(0), None)
            try:  # A worker that has gone on to its next step is found out by this, and not left to hang.
                self._transport.run(nothing, Checks(), Audit())
            except TrainingError as error:
                raise TrainingError(f"with an Unrolled, every worker must call save or state_dict: {error}") from None
            return list(map(checkpoint.decode, self._transport.gather_each(checkpoint.encode(engine.own_states()))))

        return engine.joined([engine.own_states()] if self.workers == 1 else self._transport.retry(gather))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict()`. It must come from a trainer with the same kind of strategy and model."""
        if not isinstance(state, dict) or not {"strategy", "module"} <= state.keys():
            raise InputError("this is not the state of an es.Trainer")
        unsearched = self.unsearched()
        state = migrate.trainer_state(state, unsearched)
        if state["frozen"] is not None:
            frozen = _frozen(unsearched)
            if _digest(frozen) != state["frozen"]:
                raise InputError(
                    "the saved state was trained on other frozen weights, and does not hold them: "
                    "load the same base model, in the same type, and freeze the same parameters"
                )
            unsearched = {name: tensor for name, tensor in unsearched.items() if name not in frozen}
        check_same("the saved state is of another model", layout(state["module"]), layout(unsearched))
        with Uninterrupted():
            self.strategy.load_state_dict(state["strategy"])
            for name, tensor in unsearched.items():
                tensor.detach().copy_(state["module"][name])
            self.engine.load_state_dict(state)
            self.engine.env_steps = state["env_steps"]
            if self.diagnostics is not None:
                self.diagnostics = Diagnostics(self.strategy.space, self.strategy.momentum, state["diagnostics"])
        self._precision_checked = -1
        if self.options.chunk_size is None and self.options.min_chunks is None:
            self._caller.min_chunks = state["min_chunks"]

    def unsearched(self) -> dict[str, torch.Tensor]:
        """The module's frozen parameters and persistent buffers."""
        space = self.strategy.space
        if space.module is None:
            return {}
        searched = set(map(id, space.tensors))
        entries = space.module.state_dict(keep_vars=True).items()
        return {name: t for name, t in entries if isinstance(t, torch.Tensor) and id(t) not in searched}

    def _notify_once(self, message: str) -> None:
        if message not in self._notified:
            self._notified.add(message)
            self._transport.notify(message)


def _check_together(strategy: Strategy[Any], engine: type[Engine[Any]], objective: Objective, options: Options) -> None:
    """Refuse parts that cannot work together, by the traits that they declare."""
    if objective.is_reward and not strategy.maximize:
        raise InputError(f"{type(objective).__name__} gives rewards, so make the strategy with maximize=True")
    if options.centre and not engine.scores_every_example:
        raise InputError("centre needs all members scored on all examples, which probes and races are not")
    if engine.needs_example_losses and not objective.has_example_losses:
        name = type(strategy).__name__
        raise InputError(f"{name} cannot tell which step of an episode or text paid: use ARS or OpenES")


def _finite_mean(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.mean(dtype=np.float64)) if len(finite) else math.nan


def _frozen(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: t for name, t in tensors.items() if isinstance(t, torch.nn.Parameter) and not t.requires_grad}


def _digest(tensors: dict[str, torch.Tensor]) -> str:
    """SHA-256 of each one's name and bytes, in the order of the names."""
    total = hashlib.sha256()
    for name in sorted(tensors):
        total.update(name.encode())
        total.update(raw_bytes(tensors[name]).data)
    return total.hexdigest()
