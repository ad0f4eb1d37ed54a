"""Is the baseline's PPO a strong opponent: does it match Stable-Baselines3 at equal steps, and how much sooner?

Both have the baseline's default settings, one thread and the same test episodes. Their seconds are those of training
alone. Each run is stored as it ends, and the same command goes on after a stop.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from backprop_baseline.settings import BASELINE
from es.core.settings import Table
from es.run.kinds import load_task
from es.run.settings import SCHEDULES
from experiments import harness

TASKS = {"CartPole-v1": 102_400, "Pendulum-v1": 102_400, "HalfCheetah-v5": 153_600}  # in whole rollouts
OURS, THEIRS = "Seedwise", "Stable-Baselines3"


def stable_baselines(config: Table) -> Any:
    """Its PPO, with the settings of a run's config."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def scheduled(name: str) -> Any:
        return lambda left: config[name] * SCHEDULES[config["lr_schedule"]](1 - left)

    env = make_vec_env(config["task"].removeprefix("gym:"), config["envs"], config["seed"])
    if config["rewards"] == "normalised":
        env = VecNormalize(env, norm_obs=config.get("observation_norm", True), gamma=config["gamma"])
    sizes = dict(re.findall(r"(\w+)=(\w+)", config["model"]))
    network = {
        "net_arch": [int(sizes["width"])] * int(sizes["depth"]),
        "activation_fn": nn.ReLU if sizes.get("activation") == "relu" else nn.Tanh,
        "log_std_init": config["log_std"],
        "ortho_init": config["orthogonal"],
    }
    return PPO(
        "MlpPolicy",
        env,
        learning_rate=scheduled("lr"),
        n_steps=config["rollout_steps"] // config["envs"],
        batch_size=config["minibatch"],
        n_epochs=config["epochs"],
        gamma=config["gamma"],
        gae_lambda=config["gae_lambda"],
        clip_range=scheduled("clip_range"),
        ent_coef=config["entropy_coef"],
        vf_coef=config["value_coef"],
        max_grad_norm=config["clip"],
        policy_kwargs=network,
        seed=config["seed"],
        device="cpu",
    )


class TheirPolicy(nn.Module):
    """Stable-Baselines3's deterministic policy, as `Episodes` plays one."""

    def __init__(self, trained: Any) -> None:
        super().__init__()
        self.policy, self._norm = trained.policy, trained.get_vec_normalize_env()

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        if self._norm is not None:
            observations = torch.from_numpy(self._norm.normalize_obs(observations.numpy()))
        return self.policy.action_net(self.policy.mlp_extractor.forward_actor(observations))


def run_theirs(name: str, seed: int) -> dict[str, float]:
    torch.set_num_threads(1)
    config = BASELINE.resolve({"task": f"gym:{name}", "seed": seed})
    model, start = stable_baselines(config), time.perf_counter()
    model.learn(TASKS[name])
    seconds = time.perf_counter() - start
    test = load_task(config, harness.CPU).task.evaluate(TheirPolicy(model), "test")
    return {"return": test["return"], "seconds": seconds, "env_steps": model.num_timesteps}


def run_ours(name: str, seed: int) -> dict[str, float]:
    flags = ["--seed", seed, "--env-steps", TASKS[name], "--threads", 1, "--validate-every", 10**6]
    summary, _ = harness.train(f"gym:{name}", *flags, package="backprop_baseline")
    return {"return": summary["test"]["return"], "seconds": summary["train_seconds"], "env_steps": summary["env_steps"]}


def table(runs: list[dict[str, Any]]) -> str:
    lines = [f"| Task | Steps | Return, {OURS} | Return, {THEIRS} | Seconds, {OURS} | Seconds, {THEIRS} | Speed-up |"]
    lines.append("|---" * 7 + "|")
    for name in dict.fromkeys(run["task"] for run in runs):
        groups = [[run for run in runs if (run["task"], run["by"]) == (name, by)] for by in (OURS, THEIRS)]
        returns = [", ".join(f"{run['return']:.0f}" for run in group) for group in groups]
        ours, theirs = (statistics.median(run["seconds"] for run in group) for group in groups)
        cells = [name, f"{TASKS[name]:,}", *returns, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--theirs", action="store_true", help="only print Stable-Baselines3's first run")
    options = parser.parse_args()
    if options.theirs:
        print(json.dumps(run_theirs(options.tasks[0], options.seeds[0])))
        return
    runs = harness.load(options.out) if options.out.exists() else []
    for seed in options.seeds:
        for name in options.tasks:
            for by in (OURS, THEIRS):
                if any((run["task"], run["seed"], run["by"]) == (name, seed, by) for run in runs):
                    continue
                theirs = ["-m", __spec__.name, "--theirs", "--tasks", name, "--seeds", str(seed)]
                found = run_ours(name, seed) if by == OURS else harness.last_json_line(1, *theirs)
                runs.append({"task": name, "seed": seed, "by": by, **found})
                harness.save(options.out, runs)
                print(json.dumps(runs[-1]), flush=True)
    print(table(runs))


if __name__ == "__main__":
    main()
