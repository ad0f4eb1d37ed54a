"""The time to balance influence, beside evosax's noise-reuse ES, whose generations are one compiled `scan`.

Each side gets its best population and rate on seed 0. The goal is reached once the parameter has stayed near its
optimum for 20 generations. Then each is timed in a new process, for just so many generations.
"""

from __future__ import annotations

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

HORIZON, TRUNCATION, SIGMA, MOST = 1000, 10, 0.1, 300
NEAR, STAY = 0.02, 20
GRID = list(itertools.product((4, 16, 64), (0.01, 0.03, 0.1, 0.3)))
CELLS, POSITIVE = 23, 10  # as in problems.py, which imports torch
Run = Callable[[int], np.ndarray]  # from a seed to the parameter after each generation


def seedwise(population: int, lr: float, generations: int) -> Run:
    import es
    from experiments.unrolls.problems import influence

    def run(seed: int) -> np.ndarray:
        model, *functions = influence()
        strategy = es.OpenES(model, population=population, sigma=SIGMA, lr=lr, seed=seed)
        trainer = es.Trainer(strategy, es.Unrolled(*functions, horizon=HORIZON, truncation=TRUNCATION))
        return np.array([trainer.step() and model.values.item() for _ in range(generations)])

    return run


def evosax(population: int, lr: float, generations: int) -> Run:
    import jax
    import jax.numpy as jnp
    import optax
    from evosax.algorithms import NoiseReuseES

    start, signs = jnp.array([0.5]), jnp.where(jnp.arange(CELLS) < POSITIVE, 1.0, -1.0)
    mixing = (jnp.eye(CELLS) + jnp.eye(CELLS, k=1)) / 2
    strategy = NoiseReuseES(population, start, optax.adam(lr), optax.constant_schedule(SIGMA))
    options = strategy.default_params.replace(T=HORIZON, K=TRUNCATION)

    def generation(carried, key):
        state, cells = carried
        cells = jnp.where(state.inner_step_counter == 0, 1.0, cells)
        members, state = strategy.ask(key, state, options)

        def advance(cells, _):
            cells = cells @ mixing.T + signs * members
            return cells, (cells[:, 0] - 1) ** 2 / 2

        cells, losses = jax.lax.scan(advance, cells, length=TRUNCATION)
        state = strategy.tell(key, members, losses.mean(0), state, options)[0]
        return (state, cells), state.mean[0]

    @jax.jit
    def run(seed: int) -> jax.Array:
        key = jax.random.key(seed)
        carried = strategy.init(key, start, options), jnp.ones((population, CELLS))
        return jax.lax.scan(generation, carried, jax.random.split(key, MOST)[:generations])[1]

    return lambda seed: np.asarray(run(seed))


SIDES = {"Seedwise": seedwise, "evosax": evosax}


def optimum() -> float:
    """The loss is a parabola in the parameter."""
    values, cells, total = np.array([-1.0, 0.0, 1.0]), np.ones((3, CELLS + 1)), np.zeros(3)
    for _ in range(HORIZON):
        cells[:, -1] = 0
        cells[:, :-1] = (cells[:, :-1] + cells[:, 1:]) / 2 + np.where(np.arange(CELLS) < POSITIVE, 1, -1) * values[
            :, None
        ]
        total += (cells[:, 0] - 1) ** 2
    square, linear, _ = np.polyfit(values, total, 2)
    return -linear / (2 * square)


def generations_needed(path: np.ndarray) -> int:
    stays = np.convolve(abs(path - optimum()) < NEAR, np.ones(STAY), "valid") == STAY
    return int(stays.argmax()) + STAY if stays.any() else MOST + 1


def timed(side: str, population: int, lr: float, generations: int, seed: int) -> None:
    """Prints when the first run ended, and the seconds of a second one."""
    run = SIDES[side](population, lr, generations)
    assert generations_needed(run(seed)) == generations
    ended, began = time.time(), time.perf_counter()
    run(seed)
    print(json.dumps([ended, time.perf_counter() - began]))


def main() -> None:
    from experiments import harness

    results = {}
    for side, make in SIDES.items():
        best = min(GRID, key=lambda settings, make=make: generations_needed(make(*settings, MOST)(0)))
        run = make(*best, MOST)
        results[side] = {"population": best[0], "lr": best[1], "runs": []}
        results[side]["generations"] = [generations_needed(run(seed)) for seed in range(1, 6)]
    for seed, (side, result) in itertools.product(range(1, 6), results.items()):
        arguments, began = (
            (side, result["population"], result["lr"], result["generations"][seed - 1], seed),
            time.time(),
        )
        ended, warm = harness.last_json_line(1, "-c", f"from {__spec__.name} import timed; timed{arguments}")
        result["runs"].append({"with start-up": ended - began, "warm": warm})
    harness.save(Path(__file__).with_suffix(".json"), results)
    for side, result in results.items():
        print(
            side,
            result,
            {key: statistics.median(run[key] for run in result["runs"]) for key in result["runs"][0]},
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
