"""Return against energy for a linear policy on Swimmer. The front is then played on episodes that it has not seen."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import es
from experiments import harness

BUDGET, SHOWN, EPISODES = 3000, 25, 10


def main() -> None:
    episodes = es.Episodes("Swimmer-v5", measures={"energy": lambda so_far, _, action, __: so_far + action @ action})
    policy = episodes.policy(normalise=False)
    evaluator, began = es.Evaluator(policy, episodes), time.perf_counter()

    def f(vectors: np.ndarray) -> np.ndarray:
        return np.column_stack([*evaluator(vectors).values()])

    options = {"objectives": 2, "maximize": [True, False], "batched": True, "comm": "local"}
    front = es.minimize(f, evaluator.vector().numpy(), max_evaluations=BUDGET, **options).front
    seconds, held_out = time.perf_counter() - began, []
    for place in np.unique(np.linspace(0, len(front) - 1, SHOWN).round().astype(int)):
        evaluator.load(front[place].x)
        held_out.append([float(values.mean()) for values in episodes.measure(policy, EPISODES).values()])
    if evaluator.rank == 0:
        searched = [values for _, values in front]
        harness.save(Path(__file__).with_suffix(".json"), {"seconds": seconds, "front": searched, "held out": held_out})
        axis = (figure := Figure((6, 3.6), layout="constrained")).subplots()
        axis.scatter(*np.array(searched).T[::-1], s=8, label="the front, on one episode each")
        axis.scatter(*np.array(held_out).T[::-1], marker="x", label=f"some of its policies, on {EPISODES} new episodes")
        axis.set(xlabel="energy: the sum of the squared actions", ylabel="return")
        axis.legend(frameon=False)
        figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
