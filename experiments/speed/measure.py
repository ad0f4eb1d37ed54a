"""The process that measures one row.

A *case* is a generator of contenders. It takes Seedwise's first step and yields Seedwise, and only then builds the
others, so that they add nothing to the start-up time.
"""

from __future__ import annotations

import json
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

_SHORTEST_TURN = 0.05  # seconds, so that refilling the caches costs little
_HOPELESS = 1.3  # A rival that takes so many times as long as the quickest gets no further turns.


@dataclass(frozen=True)
class Setting:
    """What a case is told, besides its row's arguments."""

    device: str = "cpu"
    rounds: int = 1
    clock: str = "perf_counter"  # a function of the module `time`
    prompts: str | None = None  # a file like GSM8K's
    profile: str | None = None  # where to write one of Seedwise's step
    begun: float = 0.0  # `time.time()` as the process was started

    def now(self) -> float:
        """The clock, once the device has done its work."""
        if self.device == "cuda":
            import torch

            torch.cuda.synchronize()
        return getattr(time, self.clock)()


class Reading(NamedTuple):
    """What a turn returns if it measures itself. One that starts a program of its own also gives that start-up."""

    value: float
    start_up: float | None = None


class Contender(NamedTuple):
    name: str
    turn: Callable[[], object]
    steps: float = 1  # how many of the row's steps one turn stands for


Case = Iterator[Contender]


def command(case: str, arguments: dict[str, Any], setting: Setting, result: Path | None) -> list[str]:
    """Without a file for the result, the process takes one of Seedwise's turns for each line that it reads."""
    job = [case, arguments, asdict(setting) | {"begun": time.time()}, result and str(result)]
    return [sys.executable, "-c", f"from {__name__} import main; main()", json.dumps(job)]


def take_turn(contender: Contender, setting: Setting) -> Reading:
    start, calls = setting.now(), 1
    if isinstance(own := contender.turn(), Reading):
        return own._replace(value=own.value / contender.steps)
    while (seconds := setting.now() - start) < _SHORTEST_TURN:
        contender.turn()
        calls += 1
    return Reading(seconds / calls / contender.steps)


def take_turns(ours: Contender, rivals: list[Contender], setting: Setting) -> dict[str, list[Reading]]:
    """The readings of Seedwise, and of the rivals that were still in at the end."""
    warm_up = setting.rounds > 1
    readings: dict[str, list[Reading]] = {one.name: [] for one in (ours, *rivals)}
    for done in range(setting.rounds + warm_up):
        for one in (ours, *rivals):
            readings[one.name].append(take_turn(one, setting))
        if done:
            best = {one.name: min(reading.value for reading in readings[one.name]) for one in rivals}
            rivals = [one for one in rivals if best[one.name] <= _HOPELESS * min(best.values())]
    return {one.name: readings[one.name][warm_up:] for one in (ours, *rivals)}


def write_profile(ours: Contender, setting: Setting, path: Path) -> None:
    import torch

    seconds = min(take_turn(ours, setting).value for _ in range(2))
    with torch.profiler.profile() as profiler:
        ours.turn()
    order = "self_device_time_total" if setting.device == "cuda" else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=80)
    path.write_text(f"Without the profiler, a step takes {seconds:.4g} s.\n\n{table}")


def measure(case: Case, setting: Setting) -> dict[str, Any]:
    ours = next(case)
    start_up = time.time() - setting.begun
    if setting.profile:
        write_profile(ours, setting, Path(setting.profile))
    readings = take_turns(ours, list(case), setting)
    own = readings.pop(ours.name)
    rivals = {name: statistics.median(one.value for one in turns) for name, turns in readings.items()}
    best = min(rivals, key=rivals.__getitem__)
    return {
        "ours": statistics.median(one.value for one in own),
        "beside": best,
        "theirs": rivals[best],
        "start_up": statistics.median(one.start_up or start_up for one in own),
    }


def hardware(device: str) -> dict[str, Any]:
    """It also checks that code which Inductor compiled has kept to torch's instructions."""
    import torch

    from es.core.hardware import describe

    found = describe(torch.device(device))
    inductor = sys.modules.get("torch._inductor.cpu_vec_isa") if found["instructions"] == "AVX2" else None
    has_compiled = inductor and inductor.valid_vec_isa_list.cache_info().currsize
    if has_compiled and "avx512" in str(inductor.pick_vec_isa()):
        raise RuntimeError("torch is limited to AVX2, but Inductor compiled for AVX-512")
    return found


def main() -> None:
    name, arguments, fields, result = json.loads(sys.argv[1])
    setting = Setting(**fields)
    case = pkgutil.resolve_name(name)(setting, **arguments)
    if result is None:
        ours = next(case)
        print(json.dumps("ready"), flush=True)
        for _ in sys.stdin:
            print(json.dumps(take_turn(ours, setting)), flush=True)
    else:
        Path(result).write_text(json.dumps(measure(case, setting) | {"hardware": hardware(setting.device)}))
