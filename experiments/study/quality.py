"""How many steps does each contender need to reach a level of accuracy? Nothing here is timed.

Every budget has a full schedule of its own. At each, every contender gets the same tuning: three rates around the last
budget's best, judged on validation data.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from es.core.errors import NonFiniteError
from es.distributed.mpi.transport import join
from es.run.settings import SCHEDULES
from experiments import harness
from experiments.study.contenders import ALL_MODELS, LARGE, MODELS, Entrant, levels

RESULTS = Path(__file__).with_name("quality.json")
SEEDS, RATES = (0, 1, 2), (1 / 2.5, 1, 2.5)
EXAMPLES = {"validation": 1000, "test": 2000}
# A ladder ends with the first budget that passes the last level, or that takes a core longer than this:
LAST_SECONDS = (60, 10)  # before the first level is passed, and after. Large batches always have the former.
# By workers: (contender, scale, the first budget). The others' updates do not depend on the number of workers.
LADDERS = {
    1: [("DDP", 1, 3), ("DDP", LARGE, 3), ("ActivityES", 1, 9), ("OpenES", 1, 27)],
    2: [(name, scale, first) for name, first in (("PowerSGD", 3), ("local SGD", 8)) for scale in (1, LARGE)],
}


def trained(data: str, model: str, name: str, scale: int, steps: int, factor: float, seed: int) -> Entrant:
    entrant = Entrant(data, model, name, seed, scale)
    try:
        for step in range(steps):
            entrant.step(factor * SCHEDULES[entrant.settings["lr_schedule"]](step / steps))
    except NonFiniteError:
        pass  # It is judged as it stands.
    return entrant


@torch.no_grad()
def accuracy(entrant: Entrant, split: str) -> float:
    """Workers share the examples. Their models are alike, as local SGD's budgets end on an average."""
    group, (x, y) = join(), entrant.held_out(split, EXAMPLES[split])
    mine = slice(group.rank, None, group.size)
    right = int((torch.cat([entrant.model(part) for part in x[mine].split(250)]).argmax(1) == y[mine]).sum())
    return sum(map(int, group.gather(b"%8d" % right).split())) / len(y)


def ladder(data: str, model: str, name: str, scale: int, steps: int) -> list[dict[str, Any]]:
    rungs, factor = [], 1.0
    while True:
        start = time.process_time()
        trials = {factor * rate: trained(data, model, name, scale, steps, factor * rate, SEEDS[0]) for rate in RATES}
        seconds = float(join().from_first(lambda start=start: b"%f" % ((time.process_time() - start) / len(RATES))))
        scores = {rate: accuracy(entrant, "validation") for rate, entrant in trials.items()}
        factor = max(scores, key=scores.__getitem__)
        finals = [trials[factor], *(trained(data, model, name, scale, steps, factor, seed) for seed in SEEDS[1:])]
        tests = [accuracy(entrant, "test") for entrant in finals]
        rungs.append({"steps": steps, "lr": float(f"{factor * finals[0].settings['lr']:.3g}"), "accuracy": tests})
        passed = sum(statistics.median(tests) >= level for level in levels(model))
        if passed == len(LAST_SECONDS) or seconds > LAST_SECONDS[passed if scale == 1 else 0]:
            return rungs
        steps *= 3


def steps_to(level: float, rungs: list[dict[str, Any]]) -> float | None:
    """Between the first budget whose median passes `level` and the one before, linearly in the logarithm of steps."""
    points = [(rung["steps"], statistics.median(rung["accuracy"])) for rung in rungs]
    for (few, low), (many, high) in zip([(None, 0), *points], points, strict=False):
        if high >= level:
            return many if few is None else few * math.pow(many / few, (level - low) / (high - low))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--model", help="run this model's ladders, as one rank of a job")
    parser.add_argument("--only", choices=MODELS, help="measure these models again, and keep the other results")
    parser.add_argument("--contender", help="likewise, this contender")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.model:
        mine = [one for one in LADDERS[join().size] if options.contender in (None, one[0])]
        found = {f"{name} x{scale}": ladder(options.data, options.model, name, scale, n) for name, scale, n in mine}
        if join().rank == 0:
            print(json.dumps(found))
        if join().size > 1:
            torch.distributed.destroy_process_group()
        return
    results: dict[str, Any] = harness.load(RESULTS) if RESULTS.exists() else {model: {} for model in ALL_MODELS}
    models = MODELS.get(options.only, ALL_MODELS)

    def job(workers: int, model: str) -> None:
        flags = ["--data", options.data, "--model", model]
        flags += ["--contender", options.contender] if options.contender else []
        results[model] |= harness.last_json_line(workers, "-m", __spec__.name, *flags)
        print(model, json.dumps(results[model]), flush=True)

    for workers, ladders in LADDERS.items():
        if options.contender not in (None, *(name for name, _, _ in ladders)):
            continue
        with ThreadPoolExecutor(2 // workers) as pool:
            list(pool.map(job, [workers] * len(models), reversed(models)))
        harness.save(RESULTS, results)


if __name__ == "__main__":
    main()
