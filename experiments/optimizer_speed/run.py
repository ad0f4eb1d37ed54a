"""What does a generation of the CMA family cost: beside pycma, and up to a million dimensions?"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import es
from es.core.hardware import peak_memory
from experiments import harness

GENERATIONS = {10: 50, 100: 100, 1000: 100}  # in a round; enough for each library's lazy decompositions to count


def loop(strategy: Any, generations: int, scales: np.ndarray) -> Callable[[], None]:
    """The loop that both libraries' manuals show, on an ellipsoid."""

    def run() -> None:
        for _ in range(generations):
            strategy.stop()
            population = strategy.ask()
            strategy.tell(population, [scales @ (x * x) for x in population])

    return run


def beside_pycma(dimension: int) -> dict[str, Any]:
    import cma

    start, scales, count = np.ones(dimension), np.geomspace(1, 1e6, dimension), GENERATIONS[dimension]
    strategies = {
        "Seedwise": es.CMAES(start, sigma=0.5),
        "pycma": cma.CMAEvolutionStrategy(start, 0.5, {"verbose": -9, "verb_log": 0, "seed": 1}),
    }
    seconds = harness.side_by_side({name: loop(strategy, count, scales) for name, strategy in strategies.items()}, 5)
    return {"dimension": dimension, "seconds": {name: [s / count for s in values] for name, values in seconds.items()}}


def large(name: str, dimension: int) -> dict[str, Any]:
    before = peak_memory(harness.CPU)
    strategy = getattr(es, name)(np.ones(dimension))
    step = loop(strategy, 1, np.geomspace(1, 1e6, dimension))
    if name == "LMMAES":  # It adds a direction each generation. Skip to where it uses all, as that costs most.
        state = strategy.state_dict()
        state["state"]["updates"] = len(state["state"]["directions"])
        strategy.load_state_dict(state)
        del state
    seconds = statistics.median(harness.side_by_side({"step": step}, 5)["step"])
    size, memory = len(strategy.ask()), peak_memory(harness.CPU) - before
    return {"strategy": name, "dimension": dimension, "population": size, "seconds": seconds, "added_bytes": memory}


def main() -> None:
    from threadpoolctl import threadpool_limits

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", nargs=2, metavar=("STRATEGY", "DIMENSION"), help="one size, in this process")
    torch.set_num_threads(1)
    threadpool_limits(1)
    if case := parser.parse_args().large:
        print(json.dumps(large(case[0], int(case[1]))))
        return
    results: dict[str, list[Any]] = {"pycma": [], "large": []}
    for dimension in GENERATIONS:
        results["pycma"].append(beside_pycma(dimension))
        ours, theirs = harness.medians(results["pycma"][-1]["seconds"]).values()
        print(f"{dimension}: {ours * 1e3:.2f} ms, pycma {theirs * 1e3:.2f} ms, {theirs / ours:.2f}x", flush=True)
    for name in ("SepCMAES", "LMMAES"):
        for dimension in (10**4, 10**5, 10**6):
            results["large"].append(harness.last_json_line(1, "-m", __spec__.name, "--large", name, str(dimension)))
            print(results["large"][-1], flush=True)
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
