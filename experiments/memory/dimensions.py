"""How do the time and the memory of the CMA family grow, up to a million dimensions?"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

import es
from es.core.hardware import peak_memory
from experiments import harness


def large(name: str, dimension: int) -> dict[str, Any]:
    before = peak_memory(harness.CPU)
    strategy = getattr(es, name)(np.ones(dimension))
    scales = np.geomspace(1, 1e6, dimension)

    def step() -> None:
        strategy.stop()
        population = strategy.ask()
        strategy.tell(population, [scales @ (x * x) for x in population])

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
    results = []
    for name in ("SepCMAES", "LMMAES"):
        for dimension in (10**4, 10**5, 10**6):
            results.append(harness.last_json_line(1, "-m", __spec__.name, "--large", name, str(dimension)))
            print(results[-1], flush=True)
    harness.save(Path(__file__).with_name("dimensions.json"), results)


if __name__ == "__main__":
    main()
