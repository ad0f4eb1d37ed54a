"""The time to a level on many workers: measured steps, times measured work plus a modelled network.

A host has eight workers and one full-duplex link. A collective takes the latency of each doubling of the hosts, and the
time of its bytes on the link (Thakur, Rabenseifner and Gropp 2005).
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from experiments import harness
from experiments.study import growth, locomotion, many
from experiments.study.contenders import CONTENDERS, ES
from experiments.study.growth import SIZES, Size, label
from experiments.study.many import PER_HOST
from experiments.study.measured import PLAIN_STEPS
from experiments.study.quality import steps_to

BACKPROP = "backprop"
_HIDDEN = 0.5  # of a step of DDP: so much of its traffic runs beside the backward pass
_load = cache(harness.load)
Results = list[dict[str, Any]]  # of `locomotion.py`


class Link(NamedTuple):
    bits_per_second: float
    latency: float  # seconds, one way

    def allgather(self, workers: int, size: float) -> float:
        """`size` is the bytes of all workers together."""
        hosts = math.ceil(workers / PER_HOST)
        return math.ceil(math.log2(hosts)) * self.latency + 8 * size * (hosts - 1) / hosts / self.bits_per_second

    def allreduce(self, workers: int, size: float) -> float:
        """Scattered and then gathered, or whole in each doubling if that is quicker."""
        doublings = math.ceil(math.log2(math.ceil(workers / PER_HOST)))
        return min(2 * self.allgather(workers, size), doublings * (self.latency + 8 * size / self.bits_per_second))


LINKS = {"100 Mbit/s": Link(1e8, 5e-3), "10 Gbit/s": Link(1e10, 5e-5), "400 Gbit/s": Link(4e11, 2e-6)}


class Entry(NamedTuple):
    seconds: float
    name: str = ""
    size: str = ""


def steps_needed(level: float, name: str, size: Size) -> float | None:
    if level not in growth.levels_of(name):
        return None
    return steps_to(level, _load(growth.RESULTS)[name][label(size)])


def _es_step(name: str, size: Size, workers: int, link: Link) -> float:
    """The headers are gathered, and then the losses."""
    worker = _load(many.RESULTS)[name][label(size)][str(workers)]
    return worker["seconds"] + link.allgather(workers, 0) + link.allgather(workers, worker["gathered_bytes"])


def _backprop_run(name: str, size: Size, steps: float, workers: int, link: Link) -> float:
    """A replica of local SGD may be several workers of one host, which then add up their gradients in each step."""
    measured = _load(many.RESULTS)[BACKPROP]
    together = workers // size.get("replicas", 1)
    if name == "local SGD" and not 1 <= together <= PER_HOST:
        return math.inf
    work = (
        measured["seconds"][str(max(1, size["batch_size"] // together))] + (together > 1) * measured["adding_seconds"]
    )
    whole = link.allreduce(workers, measured["gradient_bytes"])
    if name == "local SGD":
        return steps * (work + (measured["adding_seconds"] + whole) / CONTENDERS[name]["local_steps"])
    plain = work + max(0, whole - _HIDDEN * work)
    if name == "DDP":
        return steps * plain
    compressed = work + measured["compressing_seconds"] + 2 * link.allreduce(workers, measured["compressed_bytes"] / 2)
    return PLAIN_STEPS * plain + (steps - PLAIN_STEPS) * compressed if workers > 1 else math.inf


def _entries(level: float, name: str, workers: int, link: Link) -> Iterator[Entry]:
    for size in SIZES[name]:
        if (steps := steps_needed(level, name, size)) is None:
            continue
        if name in ES:
            yield Entry(steps * _es_step(name, size, workers, link), name, label(size))
        else:
            yield Entry(_backprop_run(name, size, steps, workers, link), name, label(size))


def best(level: float, name: str, workers: int, link: Link) -> Entry:
    """With the best population or batch for these workers and this link. `BACKPROP` also takes its best scheme."""
    names = [scheme for scheme in SIZES if scheme not in ES] if name == BACKPROP else [name]
    return min((entry for one in names for entry in _entries(level, one, workers, link)), default=Entry(math.inf))


def runs_of(results: Results, size: str) -> Results:
    return [result for result in results if result["size"] == size and "seed" in result]


def median_of(runs: Results, cost: str) -> float:
    """A run that missed the target counts as endless."""
    return statistics.median([run[cost] if run["reached"] else math.inf for run in runs] or [math.inf])


def _ars_update(worker: dict[str, Any], runs: Results, link: Link) -> float:
    """All wait for the slowest. They then gather the headers and the returns, and add up the observations' sums."""
    count = worker["workers"]
    waiting = statistics.fmean(run["waiting"][str(count)] for run in runs)
    traffic = link.allgather(count, 0) + link.allgather(count, worker["gathered_bytes"]) + link.allreduce(count, 0)
    return worker["playing"] * waiting + traffic + worker["updating"]


def _ppo_update(worker: dict[str, Any], one_host: dict[str, Any], link: Link) -> float:
    """All workers average every gradient. Or, if that is quicker, each host gets the whole rollout and learns alone."""
    count = worker["workers"]
    together = worker["updating"] + worker["gradients"] * link.allreduce(count, worker["gradient_bytes"])
    by_host = link.allgather(count, worker["rollout_bytes"]) + one_host["updating"]
    return worker["playing"] + link.allreduce(count, 0) + min(together, by_host)


def locomotion_seconds(results: Results, size: str, link: Link) -> dict[int, float]:
    """To the target, by the workers that are used."""
    runs = runs_of(results, size)
    timed = {result["workers"]: result for result in results if result["size"] == size and "workers" in result}
    if math.isinf(updates := median_of(runs, "updates")):
        return {}
    if locomotion.SIZES[size].trainer == "ES":
        return {count: updates * _ars_update(worker, runs, link) for count, worker in timed.items()}
    return {
        count: updates * _ppo_update(worker, timed.get(min(count, PER_HOST), {"updating": math.inf}), link)
        for count, worker in timed.items()
    }


def best_locomotion(results: Results, trainer: str, workers: int, link: Link) -> Entry:
    """With the size that is best. A trainer may leave workers idle, and `Entry.name` says how many it uses."""
    entries = (
        Entry(seconds, f"{count:,}", size)
        for size in locomotion.SIZES
        if locomotion.SIZES[size].trainer == trainer
        for count, seconds in locomotion_seconds(results, size, link).items()
        if count <= workers
    )
    return min(entries, default=Entry(math.inf))
