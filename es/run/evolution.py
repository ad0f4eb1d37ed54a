"""From a run's config to a strategy and a `Trainer`, and that trainer as the run's learner."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import journal
from es.core.batches import tensors_in
from es.core.errors import AUTO, InputError
from es.core.muon import roles_of
from es.core.observations import ObservationNorm
from es.core.settings import Table, flag_of, without
from es.distributed.swarm.transport import credit_list
from es.evaluation import halves
from es.evaluation.compile.guards import ValueWatch
from es.evaluation.unrolled import Unrolled
from es.rl.simulators import Rollout
from es.run.learner import Learner
from es.run.loop import Run
from es.run.settings import OFF, SCHEDULES, StrategySettings, TrainerSettings
from es.run.weights import tensors_of
from es.strategies import auto
from es.strategies.base import Strategy
from es.strategies.diagnostics import Trend, has_improved
from es.strategies.methods import check_options, strategy_class
from es.strategies.stepping import SteppingStrategy
from es.trainer import Trainer

# A rough model of a run's length, by which it is compiled or not
_WORTHWHILE_SECONDS = {"cpu": 300.0, "cuda": 120.0, "simulator": 20}  # Compiling takes up to about a minute.
_OPERATIONS_PER_SECOND = {"cpu": 5e10, "cuda": 1e14}
_SECONDS_PER_MODULE = 5e-4  # of Python's, in an uncompiled generation
_TOKENS_PER_PROMPT = 64
_PASSES_OF_THE_LOCAL_ESTIMATOR = 20  # Its step takes about as long as so many forward passes.

_OF_THE_SCHEDULE = ("sigma_schedule", "sigma_final")
_FINAL_SIGMA = 0.1  # of the first
_MEASURED_EXAMPLES = 128  # on which auto tells a trained start from a fresh one
_EARLY_SHARE, _EARLY_STEPS = 0.25, 100  # From the first of these until half its budget, a run must have a signal.
_FEWEST_STEPS = 10


def make_strategy(config: Table, model: nn.Module, maximize: bool) -> tuple[Strategy[Any], Table]:
    """The strategy, and the settings that it has chosen."""
    method = config["method"]
    kind = strategy_class(method)
    keywords = without(StrategySettings.keywords(config), "method", "measured", "adapts", *_OF_THE_SCHEDULE)
    check_options(kind, keywords, flag_of, f"--method {method}")
    strategy: Strategy[Any] = kind(model, seed=config["seed"], maximize=maximize, **keywords)
    own = without(StrategySettings.keywords(strategy.settings() | _rates(strategy)), "method")
    chosen = {name: value for name, value in own.items() if value is not None}
    if given := [name for name in _OF_THE_SCHEDULE if config.get(name, "constant") != "constant"]:
        if "sigma" not in strategy.controls():
            raise InputError(f"{flag_of(given[0])} does not apply to --method {method}, which sets its own noise")
        if config.get("sigma_schedule") == "constant":
            raise InputError("--sigma-final does nothing with --sigma-schedule constant: choose another")
        chosen["sigma_schedule"] = "linear"
    if config.get("lr", chosen.get("lr")) is not None:  # Starts can be compared only at one rate.
        return strategy, chosen | {"lr_schedule": "constant" if "starts" in chosen else "linear"}
    if config.get("lr_schedule", "constant") != "constant":
        raise InputError(f"--lr-schedule does not apply to --method {method}, which sets its own step size")
    return strategy, chosen | {"lr_schedule": "constant"}


def make_trainer(run: Run) -> Trainer:
    """What is chosen on the way is recorded in the run's config. Every worker must call."""
    task, transport, fine_tunes = run.task.task, run.transport, run.task.pretrained is not None
    measured = tuple(name for name in ("sigma", "lr") if run.config.get(name) == AUTO)
    run.record(measured=measured or None, min_chunks=transport.size)
    if fine_tunes and measured:
        run.record(per_tensor=False)
    strategy, chosen = make_strategy(run.config, task.model, task.maximize)
    run.record(**chosen)
    if "compile" not in run.config:
        run.record(compile=should_compile(run.config, strategy, task.loss, run.first_batch))
    config = run.config
    options: Table = TrainerSettings.keywords(config) | {"precision": config["precision"], "diagnose": True}
    trainer = Trainer(strategy, task.loss, comm=transport, **options)
    if measured and isinstance(strategy, SteppingStrategy):
        seconds = config.get("seconds", math.inf) * transport.size
        mean_square = auto.mean_square(SCHEDULES[config["lr_schedule"]])
        steps = config.get("steps", math.inf if "seconds" in config else auto.Outlook().steps)
        strategy.outlook = auto.Outlook(steps, seconds, mean_square, pretrained=fine_tunes)
        is_trained = trainer.measure(*run.first_batches(1 if fine_tunes else _MEASURED_EXAMPLES))
        run.record(adapts=None if fine_tunes else "trained" if is_trained else "fresh")
        run.config |= _rates(strategy)
    if config.get("sigma_schedule", "constant") != "constant":
        run.record(sigma_final=auto.rounded(_FINAL_SIGMA * run.config["sigma"]))
    return trainer


def _rates(strategy: Strategy[Any]) -> dict[str, float]:
    return {name: getattr(strategy, name) for name in ("lr", "sigma") if hasattr(strategy, name)}


def should_compile(config: Table, strategy: Strategy[Any], loss: Any, batch: Any) -> bool:
    """The choice changes a run's last bits, so it never follows from a clock or from the number of workers.

    Only a loss of plain code and values is compiled, where every change is seen. Of `Completions` only the model is.
    """
    module, is_local = strategy.space.module, config.get("estimator") == "local"
    if (
        module is None
        or getattr(loss, "runs_outside_torch", False)
        or getattr(loss, "members_write", False)
        or not (strategy.engine == "population" or is_local)
    ):
        return False
    device = "cuda" if strategy.space.device.type == "cuda" else "cpu"
    passes = _PASSES_OF_THE_LOCAL_ESTIMATOR if is_local else config.get("population", 0)
    operations = 2 * sum(parameter.numel() for parameter in module.parameters()) * passes * _rows(batch)
    step_seconds = operations / _OPERATIONS_PER_SECOND[device] + _SECONDS_PER_MODULE * len(list(module.modules()))
    worthwhile = _WORTHWHILE_SECONDS[device]
    traced = [] if getattr(loss, "repeats_itself", False) else [loss, batch]
    if isinstance(loss, Rollout):
        step_seconds, worthwhile = step_seconds * loss.horizon, _WORTHWHILE_SECONDS["simulator"]
    elif isinstance(loss, Unrolled):
        step_seconds, traced = step_seconds * loss.truncation, [loss.advance, batch]
    seconds = min(config.get("seconds", math.inf), config.get("steps", math.inf) * step_seconds)
    return seconds >= worthwhile and ValueWatch([module, *traced]).is_complete


def _rows(batch: Any) -> int:
    """Examples, or tokens."""
    first = next(tensors_in(batch), None)
    if first is None:
        return len(batch) * _TOKENS_PER_PROMPT if isinstance(batch, list) else 1
    return first.numel() if first.dtype in (torch.int32, torch.int64) or first.ndim == 0 else len(first)


class EsLearner(Learner):
    keeps_journal = True

    def __init__(self, run: Run) -> None:
        self.run = run
        self._trainer = make_trainer(run)
        self._credits: dict[str, Any] = {}
        self._early_costs: list[float] | None = [] if run.is_fresh else None  # while it looks for a signal
        if run.config.get("audit") and not run.transport.has_peers:
            run.transport.notify("one worker has no other to audit it")

    def prepare(self, batch: Any) -> str:
        chunk_size, config = self._trainer.prepare(batch), self.run.config
        trials = f"{config.get('population')} members in chunks of {chunk_size}" if chunk_size else "probes"
        return f"{config['method']} on {self._trainer.strategy.space.size:,} parameters: {trials}"

    def step(self, batch: Any, lr_factor: float) -> dict[str, Any]:
        strategy = self._trainer.strategy
        self._set_rates(strategy, lr_factor)
        before = self._trainer.engine.env_steps
        report = self._trainer.step(batch)
        self._look_for_a_signal(-report.loss if strategy.maximize else report.loss)
        return {
            "loss": report.loss,
            **_rates(strategy),
            **report.diagnostics,
            **({"measures": report.measures} if report.measures else {}),
            "evaluations": report.evaluations,
            **({"env_steps": report.env_steps - before} if self.run.counts_env_steps else {}),
            "nonfinite": report.nonfinite,
            "bytes_sent": report.bytes_sent,
            "phase_seconds": report.seconds,
        }

    @property
    def _trend(self) -> Trend:
        assert self._trainer.diagnostics is not None
        return self._trainer.diagnostics.trend

    def _look_for_a_signal(self, cost: float) -> None:
        """A faint one may be enough, so a run whose loss or validation has clearly improved is left alone."""
        run, trend, costs = self.run, self._trend, self._early_costs
        if costs is None or (spent := run.spent()) > 0.5:
            return
        costs.append(cost)
        is_due = len(costs) >= _EARLY_STEPS or (spent >= _EARLY_SHARE and len(costs) >= _FEWEST_STEPS)
        if is_due and trend.has_no_signal(min(run.config.get("population", 2), halves.MEMBERS) // 2):
            self._early_costs = None
            if not (has_improved(costs) or (run.learning() or {}).get("has_learnt")):
                more = "episodes" if run.counts_env_steps else "examples in a batch"
                run.transport.notify(
                    f"no signal after {len(costs)} steps: members that do well on one half of a step's examples do no "
                    f"better on the other (correlation {trend.total / trend.measured:.2f}), so the weights may only be "
                    f"drifting. Give more {more}, another sigma, or a reward with partial credit"
                )

    def _set_rates(self, strategy: Any, lr_factor: float) -> None:
        """By the schedules, and by the readings so far if they came from auto. The journal records the result."""
        config = self.run.config
        adapted = config["measured"] if "adapts" in config else ()
        if "lr" in config:
            haste = self._trend.haste(config["adapts"] == "trained") if "lr" in adapted else 1.0
            strategy.lr = config["lr"] * lr_factor * haste
        if (final := config.get("sigma_final")) is not None:
            strategy.sigma = final + (config["sigma"] - final) * SCHEDULES[config["sigma_schedule"]](self.run.spent())
        elif "sigma" in adapted:
            strategy.sigma = config["sigma"] * self._trend.widening

    def state(self, folder: Path) -> dict[str, Any]:
        state = self._trainer.checkpoint_state(with_frozen=self.run.task.pretrained is None)
        return state | {"volunteers": self.credits()}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._trainer.load_state_dict(state)
        self._credits = state.get("volunteers", {})

    def credits(self) -> dict[str, Any]:
        """Those of the run's volunteers. They are kept through a resume that has none."""
        return self._credits

    def model(self) -> nn.Module:
        return self.run.task.task.model

    def facts(self) -> dict[str, Any]:
        run, starts = self.run, self.run.config.get("starts", 0)
        if run.totals.steps < (needed := starts * run.config.get("start_steps", 0)) and not run.is_on_target:
            run.transport.notify(
                f"the {starts} starts take {needed:,} steps, and the run has ended before the best was chosen: "
                "resume it, or use its best model"
            )
        facts: Table = {"chunk_size": self._trainer.chunk_size}
        if self._trend.measured:
            facts["signal"] = self._trend.total / self._trend.measured
        if self.credits() or run.config.get("listen", OFF) != OFF:
            facts["volunteers"] = credit_list(self.credits())
        return facts

    def journal_header(self) -> dict[str, Any]:
        model, strategy = self.model(), self._trainer.strategy
        names: dict[tuple[Any, ...], list[str]] = {}
        for name, tensor in tensors_of(model.state_dict()).items():
            names.setdefault(_place(tensor), []).append(name)
        searched = [
            [name, *(tie for tie in names.get(_place(tensor), []) if tie != name)]
            for name, tensor in strategy.space.named().items()
        ]
        counting = [name for name, part in model.named_modules() if isinstance(part, ObservationNorm) and part.training]
        header: Table = {
            "searched": searched,
            "norms": [name and f"{name}." for name in counting],
            "maximize": strategy.maximize,
        }
        if scales := getattr(strategy, "scales", None):
            header["scales"] = scales
        if self.run.config.get("optimizer") == "muon":
            header["roles"] = [role.value for role in roles_of(model, strategy.space.tensors)]
        if (base := self.run.task.pretrained) is not None:
            name = Path(base.name).name if Path(base.name).is_absolute() else base.name
            header["base"] = {"name": name, "sha256": journal.weights_hash(model), "labels": base.labels}
        return header

    def entry(self) -> dict[str, Any]:
        return self._trainer.entry()

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        self._trainer.redo(entry, batch)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for two names of one tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()
