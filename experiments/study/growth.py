"""How do the steps to a level fall as a step's work grows? Nothing here is timed.

Budgets double, and each has a full schedule of its own. At each, rates are tried with a seed of their own, on
validation data, until the best has a worse one on either side. Results that are already stored are not measured again.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from pathlib import Path
from typing import Any

import torch

from es.core.errors import NonFiniteError
from es.distributed.mpi.transport import join
from es.run.settings import SCHEDULES
from experiments import harness
from experiments.study.contenders import CONTENDERS, MODELS, Entrant, levels
from experiments.study.quality import SEEDS, accuracy

RESULTS = Path(__file__).with_name("growth.json")
MODEL = MODELS["mlp"][1]
TUNING_SEED, RATE_STEP = 1000, 2.5
Size = dict[str, int]  # settings, and for local SGD its `replicas`, whose `batch_size` is that of each
Rungs = list[dict[str, Any]]

SIZES: dict[str, list[Size]] = {
    "OpenES": [
        *({"population": 4**power, "batch_size": 32} for power in range(4, 8)),
        *({"population": 4**power, "batch_size": 128} for power in range(4, 7)),
    ],
    "ActivityES": [
        *({"probes": 16, "batch_size": 2 * 4**power} for power in range(2, 7)),
        *({"probes": 256, "batch_size": 2 * 4**power} for power in range(2, 4)),
    ],
    "DDP": [{"batch_size": 4**power} for power in range(2, 8)],
    "PowerSGD": [{"batch_size": 4**power} for power in range(3, 7)],
    "local SGD": [{"replicas": count, "batch_size": 256} for count in (2, 8, 32)],
}
_FIRST_BUDGET = {"OpenES": 256, "ActivityES": 16, "DDP": 64, "PowerSGD": 64, "local SGD": 32}


def label(size: Size) -> str:
    return ", ".join(f"{name} {value}" for name, value in size.items())


def levels_of(name: str) -> tuple[float, ...]:
    """The second would take OpenES days here."""
    return levels(MODEL)[: 1 if name == "OpenES" else 2]


def _local_sgd(data: str, size: Size, steps: int, factor: float, seed: int) -> Entrant:
    """Each replica is a trainer of the baseline's, with its own rows and its own Adam. They take turns."""
    replicas = [Entrant(data, MODEL, "DDP", seed, batch_size=size["batch_size"]) for _ in range(size["replicas"])]
    for step in range(steps):
        for place, replica in enumerate(replicas):
            replica.steps = step * len(replicas) + place  # the number of its batch
            replica.step(factor * SCHEDULES[replica.settings["lr_schedule"]](step / steps))
        if (step + 1) % CONTENDERS["local SGD"]["local_steps"] == 0:
            for copies in zip(*(replica.model.parameters() for replica in replicas), strict=True):
                mean = torch.stack(copies).detach().mean(0)
                for copy in copies:
                    copy.detach().copy_(mean)
    return replicas[0]


def trained(data: str, name: str, size: Size, steps: int, factor: float, seed: int) -> Entrant:
    if name == "local SGD":
        return _local_sgd(data, size, steps, factor, seed)
    entrant = Entrant(data, MODEL, name, seed, **size, **({"compile": True} if name == "OpenES" else {}))
    with contextlib.suppress(NonFiniteError):  # It is then judged as it stands.
        for step in range(steps):
            entrant.step(factor * SCHEDULES[entrant.settings["lr_schedule"]](step / steps))
    return entrant


def rung(data: str, name: str, size: Size, steps: int, power: int) -> dict[str, Any]:
    """The rate is the default one times `RATE_STEP ** power`, and its search begins at this `power`."""
    scores: dict[int, float] = {}
    while untried := [near for near in (power, power - 1, power + 1) if near not in scores]:
        for near in untried:
            scores[near] = accuracy(trained(data, name, size, steps, RATE_STEP**near, TUNING_SEED), "validation")
        power = max(scores, key=scores.__getitem__)
    tests = [accuracy(trained(data, name, size, steps, RATE_STEP**power, seed), "test") for seed in SEEDS]
    return {"steps": steps, "power": power, "accuracy": tests}


def _passes(level: float, found: dict[str, Any]) -> bool:
    return statistics.median(found["accuracy"]) >= level


def ladder(data: str, name: str, size: Size, before: Rungs) -> Rungs:
    """Budgets on both sides of each level. Their search begins where the ladder `before` has passed it."""
    fewest = CONTENDERS[name].get("local_steps", 1)
    rungs: dict[int, dict[str, Any]] = {}
    for level in levels_of(name):
        start = next((found for found in before if _passes(level, found)), None)
        steps, power = (max(start["steps"] // 2, fewest), start["power"]) if start else (_FIRST_BUDGET[name], 0)
        outcomes = set()
        while len(outcomes) < 2 and steps >= fewest:
            if steps not in rungs:
                rungs[steps] = rung(data, name, size, steps, power)
            power, passed = rungs[steps]["power"], _passes(level, rungs[steps])
            outcomes.add(passed)
            steps = steps // 2 if passed else steps * 2
    return [rungs[steps] for steps in sorted(rungs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(SIZES)}")
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's IDX files")
    options, group = parser.parse_args(), join()
    torch.set_num_threads(1)
    for name in options.names or SIZES:
        if name == "PowerSGD" and group.size == 1:  # One worker compresses nothing. Two give the updates of any number.
            harness.last_json_line(2, "-m", __spec__.name, name, "--data", options.data, timeout=7200)
            continue
        before: Rungs = []
        for size in SIZES[name]:
            before = _stored().get(name, {}).get(label(size)) or ladder(options.data, name, size, before)
            if group.rank == 0:
                results = _stored()
                results.setdefault(name, {})[label(size)] = before
                harness.save(RESULTS, results)
                print(name, label(size), [(found["steps"], statistics.median(found["accuracy"])) for found in before])
    if group.size > 1:
        if group.rank == 0:
            print("{}")
        torch.distributed.destroy_process_group()


def _stored() -> dict[str, dict[str, Rungs]]:
    return harness.load(RESULTS) if RESULTS.exists() else {}


if __name__ == "__main__":
    main()
