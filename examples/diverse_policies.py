"""pyribs' CMA-MAE finds a thrifty policy for each place that a puck can end in. It needs the package `ribs`.

Run it alone or under mpirun. Every rank holds the same archive, so only scores travel.
"""

import torch
from ribs.archives import GridArchive
from ribs.emitters import EvolutionStrategyEmitter
from ribs.schedulers import Scheduler
from torch import nn

import es


def reset(count):
    state = torch.zeros(count, 4)  # its place, and its speed
    return state, state


def step(state, action):
    push = action.clamp(-1, 1)
    speed = 0.95 * state[:, 2:] + 0.1 * push
    state = torch.cat([state[:, :2] + 0.1 * speed, speed], 1)
    return state, state, -push.square().sum(1), torch.zeros(len(state), dtype=torch.bool)


def scheduler_for(start, emitters=4, each=32):
    """Each part gets a seed, so that all ranks ask for the same candidates."""
    grid = {"solution_dim": len(start), "dims": [20, 20], "ranges": [(-6, 6), (-6, 6)], "seed": 0}
    archive = GridArchive(**grid, learning_rate=0.01, threshold_min=-100.0)
    options = {"x0": start, "sigma0": 0.1, "ranker": "imp", "selection_rule": "mu", "restart_rule": "basic"}
    team = [EvolutionStrategyEmitter(archive, **options, batch_size=each, seed=seed) for seed in range(emitters)]
    return Scheduler(archive, team, result_archive=GridArchive(**grid))


WHERE_IT_ENDS = {"x": lambda _, state, action: state[:, 0], "y": lambda _, state, action: state[:, 1]}

if __name__ == "__main__":
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    evaluator = es.Evaluator(policy, es.Rollout(reset, step, horizon=50, measures=WHERE_IT_ENDS))
    scheduler = scheduler_for(evaluator.vector().numpy())
    for _ in range(30):
        scores = evaluator(scheduler.ask())
        scheduler.tell(scores["return"], list(zip(scores["x"], scores["y"], strict=True)))
    if evaluator.rank == 0:
        print(f"policies for {scheduler.result_archive.stats.coverage:.0%} of the places")
