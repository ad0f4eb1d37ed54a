"""The share of COCO's 58 hypervolume targets that each solver reaches on bbob-biobj.

Each function has one instance, from 6 to 10. Seedwise's constants were chosen on instances 1 to 5.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cocoex
import numpy as np

from experiments import harness
from experiments.fronts.solvers import SOLVERS

RESULTS = Path(__file__).with_suffix(".json")
TARGETS = np.concatenate([-np.logspace(-4, -5, 6), [0], np.logspace(-5, 0, 51)])  # above the best known hypervolume
DIMENSIONS, BUDGETS = (2, 5, 10, 20), (100, 1000)  # evaluations a dimension
FUNCTIONS = range(1, 56)


class Spent(Exception):
    """The budget is."""


def targets_reached(solve: Callable[..., None], function: int, instance: int, dimension: int, budget: int) -> list[int]:
    """After each of the `BUDGETS` up to `budget`, by COCO's own logger."""
    cocoex.log_level("error")
    suite = cocoex.Suite(
        "bbob-biobj", f"instances: {instance}", f"dimensions: {dimension} function_indices: {function}"
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        problem = suite[0].observe_with(cocoex.Observer("bbob-biobj", "log_nondominated: none"))

        def f(x: np.ndarray) -> np.ndarray:
            if problem.evaluations == budget * dimension:
                raise Spent
            return problem(x)

        with contextlib.suppress(Spent):
            solve(f, dimension, 100 * function + instance, problem.largest_fvalues_of_interest)
        problem.free()
        evaluations, gaps = np.loadtxt(next(Path().rglob("*.tdat")), comments="%", ndmin=2).T
    return [int((gaps[evaluations <= each * dimension][-1] <= TARGETS).sum()) for each in BUDGETS if each <= budget]


def measure(name: str, dimension: int) -> dict[str, Any]:
    """Optuna's time grows with the square of the evaluations, so it gets fewer functions, and the small budget."""
    functions = FUNCTIONS[2::7] if name == "Optuna" else FUNCTIONS
    budget, began = BUDGETS[name != "Optuna" or dimension == 2], time.process_time()
    reached = {str(one): targets_reached(SOLVERS[name], one, 6 + one % 5, dimension, budget) for one in functions}
    return {"solver": name, "dimension": dimension, "targets": reached, "cpu_seconds": time.process_time() - began}


def table(results: list[dict[str, Any]]) -> None:
    """In each cell, the solver's share of the targets and Seedwise's on the same functions."""
    found = {(result["solver"], result["dimension"]): result["targets"] for result in results}
    for column, budget in enumerate(BUDGETS):
        print(f"\n| {budget:,} evaluations a dimension |", " | ".join(f"{n}-D" for n in DIMENSIONS), "|")
        for name in SOLVERS:
            cells = []
            for theirs, ours in ((found.get((name, n), {}), found.get(("Seedwise", n), {})) for n in DIMENSIONS):
                shared = [function for function, counts in theirs.items() if len(counts) > column]
                shares = [
                    np.mean([one[f][column] for f in shared]) / len(TARGETS) for one in (theirs, ours) if one and shared
                ]
                cells.append(" / ".join(f"{100 * share:.1f}" for share in shares))
            print(f"| {name} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solvers", nargs="*", default=list(SOLVERS), help="the others keep their stored results")
    for name in parser.parse_args().solvers:
        for dimension in DIMENSIONS:
            result, key = measure(name, dimension), (name, dimension)
            kept = [one for one in harness.stored(RESULTS) if (one["solver"], one["dimension"]) != key]
            harness.save(RESULTS, [*kept, result])
            print(name, dimension, f"{result['cpu_seconds']:.0f} s", flush=True)
    table(harness.load(RESULTS))


if __name__ == "__main__":
    main()
