"""How much longer than backprop does ActivityES take? Every run has a full schedule for its own budget."""

from __future__ import annotations

import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

from experiments import harness
from experiments.activity.methods import OPENES, together
from experiments.activity.tune import best, sources

HERE = Path(__file__).parent
SEEDS = range(3)
Point = dict[str, Any]


class Race(NamedTuple):
    model: str
    metric: str
    levels: tuple[float, ...]
    budgets: dict[str, tuple[float, ...]]  # seconds, by method


_WEIGHT_NOISE = dict.fromkeys(("OpenES", "OpenES, dense", "EvoTorch PGPE"), (4,))
RACES = {
    "text": Race(
        "transformer",
        "bits_per_byte",
        (3.2, 2.9, 2.6),
        {"backprop": (2, 4, 8, 20), "ActivityES": (15, 30, 60, 120), "ActivityES, full": (20,)},
    ),
    "mlp": Race(
        "mlp",
        "accuracy",
        (0.85, 0.88),
        {"backprop": (0.25, 0.5, 0.75, 1, 1.5, 2), "ActivityES": (0.5, 1, 1.5, 2, 3, 4), "ActivityES, full": (2, 6, 14)}
        | _WEIGHT_NOISE,
    ),
    "cnn": Race("cnn", "accuracy", (0.85, 0.88), {"backprop": (1, 2, 4, 8), "ActivityES": (3, 6, 12, 24)}),
    "signs": Race("signs", "accuracy", (), {"backprop": (8,), "ActivityES": (8,)}),
}


def goodness(race: Race, value: float) -> float:
    return value if race.metric == "accuracy" else -value


def curves_of(race: Race, source: str) -> dict[str, list[Point]]:
    """A method that was tuned for several lengths runs with each of those settings, and the better one counts."""
    entries = [
        (method, budget, settings)
        for method, budgets in race.budgets.items()
        for budget in budgets
        for settings in ([OPENES] if method == "OpenES" else best(race.model, method))
    ]
    by_seed = [together(source, race.model, seed, entries, "test") for seed in SEEDS]
    points: dict[tuple[str, float], list[Point]] = {}
    for (method, budget, settings), *runs in zip(entries, *by_seed, strict=True):
        values = [round(run["test"][race.metric], 4) for run in runs]
        point = {"settings": settings, "seconds": statistics.median(run["seconds"] for run in runs)}
        point |= {"steps": [run["steps"] for run in runs], race.metric: values, "median": statistics.median(values)}
        print(method, point, flush=True)
        points.setdefault((method, budget), []).append(point)

    def better(method: str, budget: float) -> Point:
        return max(points[method, budget], key=lambda point: goodness(race, point["median"]))

    return {method: [better(method, budget) for budget in budgets] for method, budgets in race.budgets.items()}


def seconds_to(race: Race, level: float, points: list[Point]) -> float | None:
    """Between the first budget whose median passes `level` and the one before, linearly in the logarithm of time."""
    for before, after in zip([None, *points], points, strict=False):
        if goodness(race, after["median"]) >= goodness(race, level):
            if before is None:
                return after["seconds"]
            share = (level - before["median"]) / (after["median"] - before["median"])
            return math.exp((1 - share) * math.log(before["seconds"]) + share * math.log(after["seconds"]))
    return None


def draw(race: Race, curves: dict[str, list[Point]], path: Path) -> None:
    figure, axis = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for method, points in curves.items():
        times = [point["seconds"] for point in points]
        axis.semilogx(times, [point["median"] for point in points], marker="o", label=method)
        axis.fill_between(times, *([end(point[race.metric]) for point in points] for end in (min, max)), alpha=0.2)
    axis.set(xlabel="seconds of training, one thread", ylabel=f"test {race.metric.replace('_', ' ')}", title=race.model)
    axis.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = sources(__doc__)
    parser.add_argument("parts", nargs="+", choices=RACES)
    options = parser.parse_args()
    for part in options.parts:
        race = RACES[part]
        curves = curves_of(race, options.text if part == "text" else options.data)
        levels = list(race.levels)
        if part == "text":  # and what backprop has after 4 s
            levels.append(curves["backprop"][race.budgets["backprop"].index(4)]["median"])
        times = {method: [seconds_to(race, level, points) for level in levels] for method, points in curves.items()}
        print(levels, times, flush=True)
        harness.save(HERE / f"{part}.json", {"curves": curves, "levels": levels, "seconds_to_levels": times})
        if part in ("text", "mlp"):
            draw(race, curves, HERE / f"{part}.png")


if __name__ == "__main__":
    main()
