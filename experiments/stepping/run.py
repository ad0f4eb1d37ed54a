"""How much of an environment's bare stepping rate does a whole generation keep, and what do the peers keep?"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import es
from es.distributed.mpi.transport import join
from experiments import harness

# HalfCheetah never terminates, so every contender takes exactly MEMBERS x STEPS steps.
ENVIRONMENT, MEMBERS, STEPS = "HalfCheetah-v5", 64, 250
SIGMA, ROUNDS = 0.03, 15


def seedwise(comm: str | None = "local", env: Any = ENVIRONMENT) -> Callable[[], object]:
    episodes = es.Episodes(env, max_steps=STEPS, episode_seeds="pairs")
    strategy = es.ARS(episodes.policy(), population=MEMBERS, top=4, sigma=SIGMA, lr=0, maximize=True)
    return es.Trainer(strategy, episodes, comm=comm).step


def recorded_actions() -> np.ndarray:
    """A step's cost depends on its contacts, so the bare loops replay the actions that a generation took."""
    played: list[list[np.ndarray]] = []

    class Recorder(gymnasium.Wrapper):
        def reset(self, **options: Any) -> Any:
            self.actions = []
            played.append(self.actions)
            return super().reset(**options)

        def step(self, action: np.ndarray) -> Any:
            self.actions.append(action)
            return super().step(action)

    generation = seedwise(env=lambda: Recorder(gymnasium.make(ENVIRONMENT)))
    for _ in range(3):  # until the observation statistics have settled
        generation()
    return np.array(played[-MEMBERS:])


def bare(actions: np.ndarray) -> Callable[[], None]:
    """One environment, no policy."""
    env = gymnasium.make(ENVIRONMENT, disable_env_checker=True)

    def play() -> None:
        for member, episode in enumerate(actions):
            env.reset(seed=member)
            for action in episode:
                env.step(action)

    return play


def bare_envpool(actions: np.ndarray) -> Callable[[], None]:
    import envpool

    pool = envpool.make_gymnasium(ENVIRONMENT, num_envs=MEMBERS, num_threads=1)

    def play() -> None:
        pool.reset()
        for step in range(STEPS):
            pool.step(actions[:, step].astype(np.float64))

    return play


def evotorch(kind: str) -> Callable[[], object]:
    from evotorch import neuroevolution
    from evotorch.algorithms import PGPE

    problem = getattr(neuroevolution, kind)(
        env=ENVIRONMENT,
        env_config={"max_episode_steps": STEPS},
        network="Linear(obs_length, act_length, bias=False)",
        observation_normalization=True,
    )
    rates = {"center_learning_rate": 1e-6, "stdev_learning_rate": 1e-6}
    return PGPE(problem, popsize=MEMBERS, stdev_init=SIGMA, center_init=torch.zeros(6 * 17), **rates).step


def two_workers() -> dict[str, list[float]]:
    """Rank 0 alone and both ranks, in turns. The control is the bare loop, whole on one core and halved on two."""
    group, actions = join(), recorded_actions()
    half = bare(actions[: MEMBERS // 2])
    turns = {
        "one": seedwise(),
        "two": seedwise(None),
        "control, one": bare(actions),
        "control, two": lambda: (half(), group.gather(b".")),
    }
    return harness.one_against_two(turns, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", action="store_true", help="be one rank of the two-worker job")
    torch.set_num_threads(1)
    if parser.parse_args().rank:
        seconds = two_workers()
        if join().rank == 0:
            print(json.dumps(seconds))
        return
    actions = recorded_actions()
    contenders = {"bare": bare(actions), "Seedwise": seedwise(), "bare EnvPool": bare_envpool(actions)}
    results: dict[str, Any] = {"one worker": harness.side_by_side(contenders, ROUNDS)}
    peers = {f"EvoTorch {kind}": evotorch(kind) for kind in ("GymNE", "VecGymNE")}
    results["peers"] = harness.side_by_side({"Seedwise": contenders["Seedwise"], **peers}, 3)
    results["two workers"] = harness.last_json_line(2, "-m", __spec__.name, "--rank")
    for seconds in results.values():
        for name, median in harness.medians(seconds).items():
            ratio = np.median(np.divide(next(iter(seconds.values())), seconds[name]))  # round by round
            print(f"{name}: {MEMBERS * STEPS / median:,.0f} steps a second, {ratio:.2f} of the first")
    harness.save(Path(__file__).with_name("results.json"), results | {"steps": MEMBERS * STEPS})


if __name__ == "__main__":
    main()
