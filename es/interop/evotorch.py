"""EvoTorch: our strategies as its searchers, and its problems as our objectives."""

from __future__ import annotations

from typing import Any

import torch
from evotorch import Problem, SolutionBatch
from evotorch.algorithms.searchalgorithm import SearchAlgorithm, SinglePopulationAlgorithmMixin

from es.core.errors import InputError
from es.search.minimizer import minimize
from es.search.plan import Result
from es.strategies.base import Strategy
from es.strategies.methods import check_options

__all__ = ["Searcher", "solve"]


def _translate(problem: Problem, x0: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    """The start, and the problem's sense and bounds as a strategy's arguments."""
    if problem.is_multi_objective or not (isinstance(problem.dtype, torch.dtype) and problem.dtype.is_floating_point):
        raise InputError("the problem must have one objective, and solutions that are vectors of floats")
    start = (
        problem.generate_values(1)[0] if x0 is None else torch.as_tensor(x0, dtype=problem.dtype, device=problem.device)
    )
    if start.shape != (problem.solution_length,):
        raise InputError(
            f"x0 has the shape {list(start.shape)}, and the problem's solutions [{problem.solution_length}]"
        )
    bounds = {"lower": problem.lower_bounds, "upper": problem.upper_bounds}
    options = {name: torch.as_tensor(bound).tolist() for name, bound in bounds.items() if bound is not None}
    return start, options | {"maximize": problem.senses[0] == "max"}


def _evaluated(problem: Problem, points: torch.Tensor) -> SolutionBatch:
    batch = problem.generate_batch(len(points), empty=True)
    batch.set_values(points)
    problem.evaluate(batch)
    return batch


class Searcher(SearchAlgorithm, SinglePopulationAlgorithmMixin):  # type: ignore[misc]
    """`Searcher(problem, es.CMAES, sigma=0.5)` is an EvoTorch searcher, for its loggers and hooks.

    Args:
        problem: it must have one objective. It evaluates the members, with its own actors if it has any.
        strategy: the class of a strategy. It gets the problem's sense and bounds.
        x0: the start [solution_length]. By default it is one of the problem's initial solutions.
        **options: further arguments of the strategy.
    """

    def __init__(self, problem: Problem, strategy: type[Strategy[Any]], *, x0: Any = None, **options: Any) -> None:
        start, given = _translate(problem, x0)
        check_options(strategy, given | options, lambda name: name, strategy.__name__)
        self.strategy = strategy(start, **given | options)
        self._population: SolutionBatch | None = None
        SearchAlgorithm.__init__(self, problem, center=lambda: self.strategy.mean)
        SinglePopulationAlgorithmMixin.__init__(self)

    @property
    def population(self) -> SolutionBatch | None:
        return self._population

    @property
    def is_terminated(self) -> bool:
        return bool(self.strategy.stop())

    def _step(self) -> None:
        members = self.strategy.ask()
        self._population = _evaluated(self.problem, members.members(0, range(len(members))))
        self.strategy.tell(members, self._population.access_evals(0))


def solve(problem: Problem, *, x0: Any = None, **options: Any) -> Result:
    """`es.minimize` on the problem, with its sense and bounds. Under mpirun the ranks share out the evaluations.

    Args:
        problem: it must have one objective.
        x0: the start [solution_length]. By default it is one of the problem's initial solutions.
        **options: keywords of `es.minimize`.
    """
    start, given = _translate(problem, x0)
    return minimize(lambda points: _evaluated(problem, points).access_evals(0), start, batched=True, **given | options)
