"""Tune a PID controller in a loop of your own. Use this form when you must run the evaluations yourself."""

import numpy as np

import es


def tracking_error(gains):
    """Push a heavy cart from position 0 to 1 against a steady wind. Returns its mean distance from 1."""
    proportional, integral, derivative = gains
    tick = 0.05  # seconds
    position = speed = error_sum = 0.0
    distances = []
    for _ in range(200):
        error = 1 - position
        error_sum += error * tick
        wanted = proportional * error + integral * error_sum - derivative * speed
        force = min(max(wanted, -2), 2)  # The motor has its limits.
        speed += (force - 0.5) * tick
        position += speed * tick
        distances.append(abs(error))
    return np.mean(distances)


start = [1.0, 0.0, 0.0]
strategy = es.CMAES(start, sigma=2.0, lower=0, upper=20)
while strategy.generation < 40 and not strategy.stop():
    population = strategy.ask()
    losses = [tracking_error(gains) for gains in population]
    strategy.tell(population, losses)

print(f"mean distance at the start: {tracking_error(start):.3f}")
print(f"with the gains {strategy.best.x.round(2)}: {strategy.best.value:.3f}")
