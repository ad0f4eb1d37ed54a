"""The mistakes that a strategy of one's own can make are named, and change nothing."""

import numpy as np
import pytest

import es


class Careless(es.GaussianStrategy):
    weights = staticmethod(lambda costs: -costs)

    def _adapt(self, population, costs):
        self.sigma *= 0.9
        step, _ = population.moments(self.weights(costs))
        self._centre = self._centre + step


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [(lambda costs: -costs, es.TrainingError, "infinite"), (lambda costs: np.ones(5), es.InputError, "4 weights")],
)
def test_a_failed_update_changes_nothing(weights, error, words):
    strategy = Careless(np.zeros(3), population=4, sigma=1.0)
    strategy.weights = weights
    population = strategy.ask()
    with pytest.raises(error, match=words):
        strategy.tell(population, [1, 2, np.nan, 4])
    assert (strategy.sigma, strategy.mean.tolist(), strategy.generation) == (1.0, [0, 0, 0], 0)
    strategy.weights = np.negative
    strategy.tell(population, [1, 2, 3, 4])
    assert strategy.mean.any()


@pytest.mark.parametrize("names", ["velocity", ("_velocity",), ("history",), ("best",)])
def test_wrong_names_of_state_are_refused_at_once(names):
    with pytest.raises(es.InputError, match="_STATE"):
        type("Mine", (Careless,), {"_STATE": names})
