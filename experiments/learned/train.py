"""Meta-train the learned optimizer with ES, on the final loss of small training runs. Start it with mpirun."""

from __future__ import annotations

import argparse
import random
from pathlib import Path

import safetensors.torch
import torch

import es
from backprop_baseline.learned import SHIPPED, LearnedOptimizer, Network
from experiments import harness
from experiments.learned.tasks import draw, final_loss


def objective(network: Network, _: None) -> float:
    """Both members of a pair get the same task and seed. The trainer seeds `random` anew for each generation."""
    problem = draw(random.randrange(2**31) + es.member_numbers()[0] // 2)
    optimizer = LearnedOptimizer(problem.model.parameters(), problem.steps, weights=network)
    return final_loss(problem, lambda _, loss: optimizer.step(loss=loss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=80)
    parser.add_argument("--out", type=Path, default=SHIPPED)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network, lr, seconds = Network(), 0.02, 0.0
    strategy = es.OpenES(network, population=32, sigma=0.04, noise="dense", shaping="signs")
    trainer = es.Trainer(strategy, objective)
    for generation in range(options.generations):
        strategy.lr = lr * (1 - generation / options.generations)
        report = trainer.step()
        seconds += sum(report.seconds.values())
        if trainer.rank == 0 and report.step % 10 == 0:
            print(f"{report.step}: mean final loss {report.loss:.3f}, {report.nonfinite} diverged, {seconds:.0f} s")
    if trainer.rank == 0:
        options.out.write_bytes(safetensors.torch.save(network.state_dict()))
    if trainer.rank == 0 and options.out == SHIPPED:
        facts = {"generations": options.generations, "workers": trainer.workers, "seconds": seconds}
        harness.save(Path(__file__).with_name("training.json"), facts)


if __name__ == "__main__":
    main()
