"""Fit a damped oscillation to measurements, some of them outliers, with `es.minimize`.

The median error ignores the outliers. It has kinks and many local minima, which CMA-ES with restarts gets past.
"""

import numpy as np

import es


def oscillation(parameters, times):
    amplitude, decay, frequency = parameters
    return amplitude * np.exp(-decay * times) * np.cos(frequency * times)


truth = np.array([2.0, 0.3, 5.0])
times = np.linspace(0, 6, 120)
random = np.random.default_rng(0)
measured = oscillation(truth, times) + random.normal(0, 0.02, len(times))
measured[::10] += 5  # Every tenth measurement is an outlier.


def median_error(parameters):
    return np.median(np.abs(oscillation(parameters, times) - measured))


start = [1.0, 1.0, 1.0]
result = es.minimize(median_error, start, sigma=[1, 0.5, 3], lower=0, upper=[5, 2, 10], max_evaluations=3000)

print(f"true parameters:   {truth}")
print(f"fitted parameters: {result.x.round(2)}, after {result.nfev} evaluations")
