"""The ES loop: ask, evaluate a share, gather, tell."""

from __future__ import annotations

import dataclasses
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.activity.engine import Prober
from es.activity.strategy import ActivityES
from es.batches import copy_of, fingerprint, row_count
from es.cluster.audit import cross_check
from es.cluster.exchange import Checks, Exchange, Gathered, Work
from es.cluster.group import Group, join
from es.cluster.replicas import align
from es.errors import InputError, NonFiniteError, check_number, check_same
from es.evaluation.evaluator import Evaluator, Loss, Plan
from es.noise.population import Population
from es.objectives.gym.episodes import Episodes
from es.objectives.language.completions import Completions
from es.observations import pool
from es.space.parameters import layout
from es.store import checkpoint
from es.strategies.base import Strategy
from es.strategies.parts.shaping import centred_by_example

_WEIGHT_CHECK_EVERY = 32  # generations
_ROUNDING = {False: 1e-4, True: 2e-2}  # of a loss, between honest workers: in float32, and in half precision


@dataclass(frozen=True)
class Report:
    """One generation. `bytes_sent` and `seconds` are this worker's; the rest is the same on all."""

    step: int  # generations finished, this one included
    loss: float  # the mean of the members' finite losses
    evaluations: int  # members evaluated, or episodes played, in this generation by all workers together
    nonfinite: int  # members, or for ActivityES examples, whose loss was NaN or infinite
    bytes_sent: int
    seconds: dict[str, float]  # by phase: "evaluate", "gather" (waiting included) and "update"


class Trainer:
    """Runs a strategy on a loss, alone or on every rank of an MPI job.

    All workers must make the same calls with the same batches, from construction on. Only `save` is exempt.

    Args:
        strategy: the search. Workers whose modules start from different weights get those of rank 0.
        loss: `loss(model, batch)`, giving a number or one an example. If the strategy searches a vector, `model`
            is a member. It runs under `no_grad`, and may turn autograd on itself.
        comm: an mpi4py communicator, or "local" to work alone. By default the world, if there is a launcher.
        chunk_size: members evaluated at once. By default it follows from the size of their activations.
        precision: "bfloat16" runs the loss under autocast. Updates are never below float32.
        centre: centre each example's losses over the population and scale them alike, before their mean is taken.
            Workers then send a value for each member and example.
        audit: the share of the chunks that a second worker evaluates again. Wrong returns raise, naming their worker.
        timeout: seconds that workers wait for one that has stalled, before they raise and name it.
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
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(f"the first argument must be a strategy, such as es.OpenES(model), not {type(strategy)}")
        if isinstance(loss, Episodes | Completions) and not strategy.maximize:
            raise InputError(f"{type(loss).__name__} gives rewards, so make the strategy with maximize=True")
        if centre and (isinstance(strategy, ActivityES) or strategy.settings().get("confidence")):
            raise InputError("centre needs all members scored on all examples, which probes and races are not")
        self.strategy, self._centre = strategy, bool(centre)
        self._evaluations_each = loss.episodes if isinstance(loss, Episodes) else 1
        self._notified: set[str] = set()
        self._evaluator = Evaluator(strategy.space, loss, chunk_size, precision, self._notify_once)
        self._group = comm if isinstance(comm, Group) else join(comm)
        self._group.timeout = self._group.timeout if timeout is None else check_number("timeout", timeout)
        self._exchange = Exchange(self._group)
        self._audit_share = check_number("audit", audit, zero=True)
        if self._audit_share > 1:
            raise InputError(f"audit is a share of the chunks, from 0 to 1, not {audit}")
        rounded = precision != "float32" or any(tensor.element_size() < 4 for tensor in strategy.space.tensors)
        self._rounding = _ROUNDING[rounded]
        self._read: tuple[np.ndarray | None, bytes] = None, b""  # by the last update: losses and observations
        self._prober: Prober | None = None
        if isinstance(strategy, ActivityES):
            if isinstance(loss, Episodes) or (isinstance(loss, Completions) and loss.objective == "reward"):
                raise InputError("ActivityES cannot tell which step of an episode or text paid: use ARS or OpenES")
            if precision != "float32":
                raise InputError(f"{precision} would round ActivityES's probes away: use float32, or OpenES")
            self._prober = Prober(self._evaluator, loss, chunk_size, self._notify_once)
        settings = strategy.settings() | {
            "seed": strategy.seed,
            "precision": precision,
            "centre": self._centre,
            "audit": audit,
        }
        self._group.retry(lambda: align(self._group, strategy.space.named() | self._unsearched(), settings))

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def workers(self) -> int:
        return self._group.size

    @property
    def chunk_size(self) -> int | None:
        """Members evaluated at once. None before the first batch, and for `ActivityES`, whose layers each have one."""
        return None if self._evaluator.plan is None else self._evaluator.plan.chunk_size

    def step(self, batch: Any = None) -> Report:
        """One generation on `batch`."""
        start, sent, waited = time.perf_counter(), self._group.bytes_sent, self._exchange.seconds
        if self._prober is None:
            population = self.strategy.ask()
            losses = self.evaluate(population, batch).numpy()
            evaluated, evaluations = time.perf_counter(), len(losses) * self._evaluations_each
            self.strategy.tell(population, losses)
        else:
            assert isinstance(self.strategy, ActivityES)
            losses, numbers = self._group.retry(partial(self._probe, self.strategy, self._prober, batch))
            evaluated, evaluations = time.perf_counter(), self._prober.evaluations
            self.strategy.descend(self._prober.estimates(numbers))
        finite, waited = losses[np.isfinite(losses)], self._exchange.seconds - waited
        return Report(
            step=self.strategy.generation,
            loss=float(finite.mean(dtype=np.float64)),
            evaluations=evaluations,
            nonfinite=len(losses) - len(finite),
            bytes_sent=self._group.bytes_sent - sent,
            seconds={
                "evaluate": evaluated - start - waited,
                "gather": waited,
                "update": time.perf_counter() - evaluated,
            },
        )

    def evaluate(self, population: Population, batch: Any = None) -> torch.Tensor:
        """Every member's loss: [len(population)], on the host, the same on every worker."""
        self.strategy.check_current(population)
        return self._group.retry(lambda: self._evaluate(population, batch))

    def _evaluate(self, population: Population, batch: Any) -> torch.Tensor:
        """Nothing changes until the last collective is over, so this can start again if a worker is lost."""
        evaluator = self._evaluator
        plan = evaluator.prepare(population, batch)
        edges = np.append(np.arange(0, len(population), plan.chunk_size), len(population))
        if (idle := self.workers - len(edges) + 1) > 0:
            self._notify_once(
                f"{idle} of {self.workers} workers sit idle, as {len(population)} members make only "
                f"{self.workers - idle} chunks of {plan.chunk_size}: raise the population or lower the chunk size"
            )

        examples = self._examples(batch) if self._centre else None

        def run(chunks: range) -> np.ndarray:
            share = range(edges[chunks.start], edges[chunks.stop])
            return self._share_losses(population, share, batch, examples).numpy().reshape(-1)

        work = Work(run, edges * (examples or 1), np.ones(len(edges) - 1), lambda: evaluator.refusal is not None)
        gathered = self._exchange(work, self._checks(plan, batch))
        if gathered.drifted:  # These losses are not those of one population, so they are measured again.
            self.strategy.repair(self._first_state(gathered.drifted), population)
            return self._evaluate(population, batch)
        tally, observed = evaluator.tally, b""
        if self._audit_share:
            self._audit(work, gathered, gathered.numbers)
        if tally.norms:
            mine = tally.to_bytes()
            observed = pool(self._group.gather(mine, [len(mine)] * self.workers), self.workers)
        if gathered.unbatched:
            evaluator.stop_batching()
        losses = centred_by_example(gathered.numbers.reshape(-1, examples)) if examples else gathered.numbers
        # With no finite loss the batch may be the cause, and must not reach the running statistics.
        if np.isfinite(losses).any():
            evaluator.advance_buffers(population, batch)
            tally.absorb(observed)
        self._read = losses, observed
        return torch.from_numpy(losses)

    def _probe(self, strategy: ActivityES, prober: Prober, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each example's clean loss, and the numbers of all workers' probes."""
        probes = strategy.probes()
        losses = prober.begin(probes, batch).mean(1).cpu().numpy()
        sizes, costs = [job.size for job in prober.jobs], [job.cost for job in prober.jobs]
        work = Work(prober.run, np.cumsum([0, *sizes]), np.array(costs))
        gathered = self._exchange(work, self._checks(sizes, batch))
        if gathered.drifted:
            strategy.load_state_dict(self._first_state(gathered.drifted))
            return self._probe(strategy, prober, batch)
        if self._audit_share:
            self._audit(work, gathered, losses)
        if not np.isfinite(losses).any():
            raise NonFiniteError(
                f"all {len(losses)} losses of generation {strategy.generation} are NaN or infinite, so the weights "
                "were left as they were: check the loss and the batch, or lower lr"
            )
        self._evaluator.advance_buffers(probes, batch)
        prober.tally.absorb(prober.tally.to_bytes())  # every worker has seen the same
        return losses, gathered.numbers

    def _audit(self, work: Work, gathered: Gathered, losses: np.ndarray) -> None:
        """The tolerance follows rank 0's smallest quartile of `losses`, so that a liar cannot widen it."""
        if self.workers > 1:
            refusal, sizes = self._evaluator.refusal, np.abs(losses[np.isfinite(losses)])
            scale = self._group.broadcast(np.float64(np.quantile(sizes, 0.25) if len(sizes) else 0).tobytes())
            cross_check(self._group, work, gathered, self._audit_share, self._rounding * float(np.frombuffer(scale)[0]))
            self._evaluator.refusal = refusal

    def _share_losses(self, population: Population, share: range, batch: Any, examples: int | None) -> torch.Tensor:
        return self._evaluator.losses(population, share, batch, examples)

    def _examples(self, batch: Any) -> int:
        count = row_count(batch) or (len(batch) if isinstance(batch, list | tuple) else self._evaluations_each)
        if count < 2:
            raise InputError("centre needs a batch of two or more examples, or several episodes a member")
        return count

    def _first_state(self, ranks: str) -> Any:
        """Rank 0's state of the strategy, to repair a drift with."""
        state = self._group.from_first(lambda: checkpoint.encode(self.strategy.live_state()))
        self._notify_once(
            f"the weights of workers {ranks} had drifted apart, so all now have the state of worker 0. This will "
            "recur if their hardware or threads differ, except under OpenES with a built-in optimizer"
        )
        return checkpoint.decode(state)

    def prepare(self, batch: Any = None) -> int | None:
        """Try the loss on `batch` and settle how members are evaluated, as the first step would. Returns chunk_size."""
        if self._prober is not None and isinstance(self.strategy, ActivityES):
            self._prober.begin(self.strategy.probes(), batch)
        else:
            self._evaluator.prepare(self.strategy.ask(), batch)
        return self.chunk_size

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Add a checkpoint to `folder`, atomically. Rank 0 writes it; on other ranks the call does nothing."""
        if self.rank == 0:
            checkpoint.write(Path(folder), self.live_state())

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from the newest intact checkpoint, with any number of workers. Only rank 0 needs to see `folder`."""
        data = self._group.from_first(lambda: checkpoint.read(Path(folder), self._group.notify))
        self.load_state_dict(checkpoint.decode(data))

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a checkpoint holds: the strategy, the rest of the module, and how it is evaluated."""
        return copy_of(self.live_state())

    def live_state(self) -> dict[str, Any]:
        plan = self._evaluator.plan
        return {
            "strategy": self.strategy.live_state(),
            "module": {name: tensor.detach() for name, tensor in self._unsearched().items()},
            "plan": None if plan is None else dataclasses.asdict(plan),
            "probing": None if self._prober is None else self._prober.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or not {"strategy", "module", "plan"} <= state.keys():
            raise InputError("this is not the state of an es.Trainer")
        unsearched = self._unsearched()
        check_same("the saved state is of another model", layout(state["module"]), layout(unsearched))
        self.strategy.load_state_dict(state["strategy"])
        for name, tensor in unsearched.items():
            tensor.detach().copy_(state["module"][name])
        self._evaluator.adopt(None if state["plan"] is None else Plan(**state["plan"]))
        if self._prober is not None:
            self._prober.load_state_dict(state["probing"])

    def _unsearched(self) -> dict[str, torch.Tensor]:
        """The module's frozen parameters and persistent buffers."""
        space = self.strategy.space
        if space.module is None:
            return {}
        searched = set(map(id, space.tensors))
        entries = space.module.state_dict(keep_vars=True).items()
        return {name: t for name, t in entries if isinstance(t, torch.Tensor) and id(t) not in searched}

    def _checks(self, plan: object, batch: Any) -> Checks:
        if self.workers == 1:
            return Checks()
        strategy = self.strategy
        due = strategy.generation % _WEIGHT_CHECK_EVERY == 0
        return Checks(
            batch=fingerprint(batch),
            settings=fingerprint((strategy.generation, strategy.seed, strategy.controls(), plan)),
            weights=fingerprint(strategy.space.tensors) if due else 0,
        )

    def _notify_once(self, message: str) -> None:
        if message not in self._notified:
            self._notified.add(message)
            self._group.notify(message)
