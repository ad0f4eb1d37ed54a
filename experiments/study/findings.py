"""Write the study's tables and figures from the stored measurements."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from experiments import harness
from experiments.study import figures, locomotion, network
from experiments.study.contenders import ALL_MODELS, CONTENDERS, ES, levels
from experiments.study.growth import MODEL, SIZES, Size, label, levels_of
from experiments.study.links import RATES
from experiments.study.many import WORKERS
from experiments.study.measured import crossover, record, rungs, seconds_to, step_seconds, wire_bytes

HERE = Path(__file__).parent
ALONE = "backprop, one worker"
Cell = Callable[[str, str], str]


def number(value: float) -> str:
    if math.isinf(value):
        return "-"
    return f"{value:.2g}" if value < 10 else f"{value:,.0f}"


def table(heading: str, columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = ["", *columns]
    lines = [head, ["---"] * len(head), *rows]
    return f"## {heading}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def by_model(heading: str, cell: Cell, names: Iterable[str] = CONTENDERS) -> str:
    rows = ([name, *(cell(model, name) for model in ALL_MODELS)] for name in names)
    return table(heading, map(figures.title, ALL_MODELS), rows)


def _step(model: str, name: str) -> str:
    return " / ".join(number(1e3 * step_seconds(model, name, 1, 2, rate)) for rate in RATES)


def _scaling(model: str, name: str) -> str:
    alone = step_seconds(model, name, 1, 1)
    return f"{alone / 2 / step_seconds(model, name):.0%} / {alone / step_seconds(model, name, 2):.0%}"


def _alone(model: str, name: str) -> str:
    seconds, found = step_seconds(model, name, 1, 1), record(model, name, 1, 1)
    return f"{number(1e3 * seconds)} ({found['loader'] / seconds:.1%})"


def _time(rate: int | None) -> Cell:
    def cell(model: str, name: str) -> str:
        contender = ("DDP", 1) if name == ALONE else (name, 2)
        return " / ".join(number(seconds_to(level, model, *contender, rate)) for level in levels(model))

    return cell


def _best(model: str, name: str) -> str:
    last = rungs(model, name)[-1]
    return f"{min(last['accuracy']):.0%} to {max(last['accuracy']):.0%} in {last['steps']:,}"


def _overtakes(ours: str) -> Cell:
    def words(level: float, model: str, theirs: str) -> str:
        if any(math.isinf(seconds_to(level, model, name)) for name in (ours, theirs)):
            return "-"
        rate = crossover(level, model, ours, theirs)
        return "no" if rate is None else "any" if math.isinf(rate) else "1,000+" if rate > 1000 else number(rate)

    return lambda model, theirs: " / ".join(words(level, model, theirs) for level in levels(model))


def _growth() -> str:
    def steps(name: str, size: Size) -> list[str]:
        return [number(network.steps_needed(level, name, size) or math.inf) for level in levels(MODEL)]

    rows = ([f"{name}: {label(size)}", *steps(name, size)] for name, sizes in SIZES.items() for size in sizes)
    heading = f"Steps to each level as a step's work grows: {figures.title(MODEL)}"
    return table(heading, (f"{level:.0%}" for level in levels(MODEL)), rows)


def _many(level: float) -> str:
    def cell(entry: network.Entry) -> str:
        scheme = "" if entry.name in ES else f"{entry.name} "
        return f"{number(entry.seconds)} ({scheme}{' x '.join(re.findall('[0-9]+', entry.size))})"

    names = [name for name in ES if level in levels_of(name)] + [network.BACKPROP]
    rows = (
        [f"{name}, {words}", *(cell(network.best(level, name, count, link)) for count in WORKERS)]
        for words, link in network.LINKS.items()
        for name in names
    )
    heading = f"Seconds to {level:.0%} by workers, with a modelled network (and the best of the sizes above)"
    return table(heading, (f"{count:,}" for count in WORKERS), rows)


def _locomotion_sizes(results: network.Results) -> str:
    def row(size: str, runs: network.Results) -> list[str]:
        measured = (network.median_of(runs, cost) for cost in ("updates", "env_steps", "train_seconds"))
        computed = network.locomotion_seconds(results, size, network.Link(1, 0)).get(1, math.inf)
        waiting = [max(run["waiting"].values()) for run in runs if "waiting" in run]
        reached = f"{sum(run['reached'] for run in runs)} of {len(runs)}"
        return [size, reached, *map(number, [*measured, computed]), f"{max(waiting):.2f}" if waiting else "-"]

    columns = [
        "Reached",
        "Updates",
        "Time steps",
        "Seconds on one worker",
        "The same, computed",
        "Slowest / mean worker",
    ]
    rows = (row(size, runs) for size in locomotion.SIZES if (runs := network.runs_of(results, size)))
    return table(f"{figures.LOCOMOTION}, as the batch grows (medians)", columns, rows)


def _locomotion_workers(results: network.Results) -> str:
    def cell(entry: network.Entry) -> str:
        return number(entry.seconds) + (f" ({entry.size.split()[1]} on {entry.name})" if entry.size else "")

    rows = (
        [f"{trainer}, {words}", *(cell(network.best_locomotion(results, trainer, count, link)) for count in WORKERS)]
        for words, link in network.LINKS.items()
        for trainer in locomotion.TRAINERS
    )
    heading = f"{figures.LOCOMOTION}: seconds by workers, with a modelled network (the batch, on the workers used)"
    return table(heading, (f"{count:,}" for count in WORKERS), rows)


def locomotion_tables(results: network.Results) -> list[str]:
    return [_locomotion_sizes(results), _locomotion_workers(results)] if results else []


def tables() -> Iterator[str]:
    yield (
        "# The study's tables\n\nWritten by `python -m experiments.study.findings`. "
        "[The study](../../docs/study.md) has the method. "
        "Columns are models, with their parameters. All is on two workers unless it says otherwise. Levels "
        "are 75% / 85% for the MLP, and 50% / 75% for the transformer. A dash is a level that no budget reached.\n"
    )
    for rate in RATES:
        link = f"at {rate:,} Mbit/s" if rate else "with no cap"
        yield by_model(f"Seconds to each level, {link}", _time(rate), [ALONE] * (not rate) + list(CONTENDERS))
    for ours in ES:
        heading = f"The Mbit/s under which {ours} reaches each level sooner (no: not even at 10)"
        yield by_model(heading, _overtakes(ours), [name for name in CONTENDERS if name not in ES])
    learners = [*ES, "DDP", "PowerSGD", "local SGD"]
    yield by_model("Test accuracy over three seeds, in the steps of the longest budget", _best, learners)
    yield by_model("One worker: ms a step, and the loader's share of it", _alone, [*ES, "DDP"])
    yield by_model("ms a step: no cap / 1,000 / 100 / 10 Mbit/s", _step)
    yield by_model("Scaling efficiency from one worker to two: strong / weak", _scaling)
    yield by_model("kB on the wire a step, both ways", lambda model, name: number(wire_bytes(model, name) / 1e3))
    yield by_model(
        "MB that training adds to the larger worker's peak",
        lambda model, name: f"{record(model, name)['added_memory_bytes'] / 1e6:.0f}",
    )
    yield _growth()
    yield from map(_many, levels(MODEL))
    yield from locomotion_tables(harness.stored(locomotion.RESULTS))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    (HERE / "tables.md").write_text("\n".join(tables()))
    figures.links(HERE / "links.png")
    figures.workers(HERE / "workers.png")
    if results := harness.stored(locomotion.RESULTS):
        figures.locomotion_workers(results, HERE / "locomotion.png")


if __name__ == "__main__":
    main()
