"""How many updates do ES and PPO need on HalfCheetah as their batches grow, and what is one worker's part of each?

Each measurement is stored as it ends, and a stored one is not made again. The network is left to `network.py`.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

import es
from backprop_baseline.settings import BASELINE
from es.cli.forecast import EmulatedTrainer
from es.core.settings import Table, without
from es.run.config import ES
from es.run.evolution import make_strategy
from es.run.kinds import load_task
from experiments import harness
from experiments.control import run as races
from experiments.study.many import WORKERS

RESULTS = Path(__file__).with_name("locomotion.json")
TASK = races.CHEETAH._replace(validate_every=25_000)
TRAINERS = {"ES": ES, "PPO": BASELINE}
SEEDS = range(5000, 5003)
_TIMED_UPDATES, _ENOUGH_SECONDS = 8, 3.0  # after a first one


class Size(NamedTuple):
    trainer: str
    changes: Table  # to its defaults
    limit: float  # seconds of training, after which a run has missed the target
    seeds: int = len(SEEDS)


def _es(population: int, top: int, lr: float) -> Table:
    return {"population": population, "top": top, "lr": lr, "starts": 1}


def _ppo(envs: int, rollout_steps: int, lr: float) -> Table:
    return races.QUICK | {"envs": envs, "rollout_steps": rollout_steps, "minibatch": rollout_steps // 8, "lr": lr}


# Each trainer's first size is its default. The rates follow a rule from a few trials, and are not tuned for each size.
SIZES = {
    "ES, 16 members": Size("ES", {}, 150),
    "ES, 64 members": Size("ES", _es(64, 6, 0.028), 120),
    "ES, 256 members": Size("ES", _es(256, 12, 0.04), 200),
    "ES, 1,024 members": Size("ES", _es(1024, 24, 0.057), 500, seeds=1),
    "PPO, 512 time steps": Size("PPO", {}, 200, seeds=1),
    "PPO, 2,048 time steps": Size("PPO", _ppo(16, 2048, 5e-4), 120),
    "PPO, 8,192 time steps": Size("PPO", _ppo(128, 8192, 1e-3), 120),
    "PPO, 32,768 time steps": Size("PPO", _ppo(1024, 32768, 2e-3), 150),
    "PPO, 131,072 time steps": Size("PPO", _ppo(1024, 131072, 4e-3), 250, seeds=1),
}


def settings_of(size: Size) -> Table:
    settings = races.settings_of(TASK._replace(limit=size.limit), races.Entrant(TRAINERS[size.trainer], size.changes))
    return without(settings, "starts", "start_steps") if settings.get("starts") == 1 else settings


def usable_workers(size: Size) -> list[int]:
    """A worker needs a member, or an environment, of its own."""
    settings = settings_of(size)
    most = settings["population" if size.trainer == "ES" else "envs"]
    return sorted({min(count, most) for count in WORKERS})


class Clocked(gym.Wrapper):
    """Each episode adds an entry to `seconds`: the processor's time for all its steps."""

    def __init__(self, env: gym.Env, seconds: list[float]) -> None:
        super().__init__(env)
        self._seconds = seconds

    def reset(self, **options: Any) -> Any:
        self._place = len(self._seconds)
        self._seconds.append(0.0)
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        start = time.thread_time()
        outcome = self.env.step(action)
        self._seconds[self._place] += time.thread_time() - start
        return outcome


def slowest_share(seconds: list[float], workers: int) -> float:
    """Workers get equally many consecutive members, since nobody knows beforehand how long an episode will take."""
    return float(max(share.sum() for share in np.array_split(seconds, workers)))


def _task_and_strategy(size: Size, seed: int) -> tuple[Table, Any, Any]:
    config = ES.resolve({"task": races.command_of(TASK), "seed": seed} | settings_of(size))
    loaded = load_task(config, harness.CPU)
    return config, loaded, make_strategy(config, loaded.task.model, True)[0]


def es_run(size: Size, seed: int) -> dict[str, Any]:
    """`es train`'s generations, validations and confirmation, with a clock on every episode.

    `waiting` says, by workers, how many times as long the slowest takes as the mean one.
    """
    config, loaded, strategy = _task_and_strategy(size, seed)
    clocks: list[float] = []
    episodes = es.Episodes(
        lambda: Clocked(gym.make(TASK.environment, disable_env_checker=True), clocks),
        max_steps=config.get("max_steps"),
        survival_bonus=config["survival_bonus"],
    )
    trainer = es.Trainer(strategy, episodes, comm="local")
    trainer.prepare(None)
    slowest, seconds, reached = Counter[int](), 0.0, False
    while not reached and seconds < size.limit:
        clocks.clear()
        report = trainer.step()
        assert len(clocks) == report.evaluations
        seconds += sum(report.seconds.values())
        slowest.update({count: slowest_share(clocks, count) for count in usable_workers(size)})
        if report.step % config["validate_every"] == 0 and loaded.metrics("validation")["return"] >= TASK.target:
            reached = loaded.confirm(loaded.task.model, TASK.target, report.step)
    return {
        "reached": reached,
        "updates": strategy.generation,
        "env_steps": trainer.engine.env_steps,
        "train_seconds": seconds,
        "waiting": {count: round(count * total / slowest[1], 3) for count, total in slowest.items()},
    }


def es_worker(size: Size, workers: int) -> dict[str, Any]:
    """One real worker among made-up ones. It plays its share of the episodes, and makes the whole update."""
    _, loaded, strategy = _task_and_strategy(size, 0)
    trainer = EmulatedTrainer(strategy, loaded.task.loss, workers)
    trainer.step()
    reports, deadline = [], time.perf_counter() + _ENOUGH_SECONDS
    while len(reports) < _TIMED_UPDATES and time.perf_counter() < deadline:
        reports.append(trainer.step())
    return {
        "playing": statistics.median(report.seconds["evaluate"] for report in reports),
        "updating": statistics.median(report.seconds["update"] + report.seconds["gather"] for report in reports),
        "gathered_bytes": trainer.transport.gathered_bytes,
    }


def ppo_run(size: Size, seed: int) -> dict[str, Any]:
    flags = harness.flags(settings_of(size) | {"seed": seed, "threads": 1})
    summary, _ = harness.train(races.command_of(TASK), *flags, package=BASELINE.package)
    kept = {name: summary[name] for name in ("env_steps", "train_seconds")}
    return {"reached": summary["stop_reason"] == "target", "updates": summary["steps"], **kept}


def ppo_worker(size: Size, workers: int) -> dict[str, Any]:
    """The real command, with one worker's share of the environments and of every minibatch."""
    settings = without(settings_of(size), "target") | {"threads": 1, "eval_episodes": 1}
    share = {name: settings[name] // workers for name in ("envs", "rollout_steps", "minibatch")}
    budget = {"steps": 1 + _TIMED_UPDATES, "seconds": 2 * _ENOUGH_SECONDS, "validate_every": 1000}
    _, rows = harness.train(races.command_of(TASK), *harness.flags(settings | share | budget), package=BASELINE.package)
    timed = [row["phase_seconds"] for row in rows[1:] or rows]
    task = load_task(BASELINE.resolve({"task": races.command_of(TASK)} | settings), harness.CPU).task
    numbers = task.loss.observation_space.shape[0] + task.loss.action_space.shape[0] + 3
    return {
        "playing": statistics.median(phases["rollout"] for phases in timed),
        "updating": statistics.median(phases["update"] for phases in timed),
        "gradients": settings["epochs"] * settings["rollout_steps"] // settings["minibatch"],
        "gradient_bytes": 2 * sum(one.nbytes for one in task.model.parameters()),  # The critic is about as large.
        "rollout_bytes": 4 * numbers * settings["rollout_steps"],  # with a log-probability, an advantage and a return
    }


def measure(key: dict[str, Any]) -> dict[str, Any]:
    size = SIZES[key["size"]]
    run, worker = (es_run, es_worker) if size.trainer == "ES" else (ppo_run, ppo_worker)
    return run(size, key["seed"]) if "seed" in key else worker(size, key["workers"])


def _jobs(names: list[str], seeds: list[int] | None, path: Path) -> Iterator[harness.Job]:
    """The timings, and then the runs seed by seed, so that a part of the work already covers every size."""
    timings = [{"size": name, "workers": count} for name in names for count in usable_workers(SIZES[name])]
    runs = [{"size": name, "seed": seed} for name in names for seed in seeds or SEEDS[: SIZES[name].seeds]]
    for key in timings + sorted(runs, key=lambda key: key["seed"]):
        in_a_process = partial(harness.last_json_line, 1, "-m", __spec__.name, "--one", json.dumps(key))
        yield harness.Job(path, key, in_a_process, 1.4 * SIZES[key["size"]].limit + 30 if "seed" in key else 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", help=f"by default all: {'; '.join(SIZES)}")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each size's own")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start nothing that may end later")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the file of the results")
    parser.add_argument("--one", type=json.loads, metavar="KEY", help="print this measurement, and store nothing")
    options = parser.parse_args()
    if options.one:
        torch.set_num_threads(1)
        print(json.dumps(measure(options.one)))
        return
    jobs = _jobs(options.sizes or list(SIZES), options.seeds, options.out)
    for job in harness.work_through(jobs, time.monotonic() + 60 * options.minutes):
        print("not measured:", job.key)


if __name__ == "__main__":
    main()
