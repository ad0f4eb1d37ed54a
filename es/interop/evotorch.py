"""EvoTorch: our strategies as its searchers, its problems as our objectives, and our evaluator as its problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from evotorch import Problem, SolutionBatch
from evotorch.algorithms.searchalgorithm import SearchAlgorithm, SinglePopulationAlgorithmMixin

from es.core.errors import InputError, check_choice
from es.search.evaluator import Evaluator
from es.search.minimizer import minimize
from es.search.plan import Result
from es.strategies.base import Strategy
from es.strategies.methods import check_options

__all__ = ["EvaluatorProblem", "Searcher", "solve"]


class EvaluatorProblem(Problem):  # type: ignore[misc]
    """An EvoTorch `Problem` whose solutions are an evaluator's candidates. Under mpirun, make it on every rank.

    Args:
        evaluator: an `es.Evaluator`.
        sense: "min" or "max" for the loss. For named values, a dict from the objectives' names to their senses.
            By default the loss is minimised, unless it is an episode's return.
        features: the names of values that go into each solution's evaluation data, as MAP-Elites needs.
        batch: what the loss gets, or a function that gives it, anew for each evaluation of a population.
        seed: of the problem's generator, which keeps all ranks' searchers alike.
        **options: further arguments of `Problem`. Without any bounds, solutions start within 0.1 of the module's
            weights.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        sense: str | Mapping[str, str] | None = None,
        *,
        features: Sequence[str] = (),
        batch: Any | Callable[[], Any] = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(evaluator, Evaluator):
            raise InputError(f"the first argument must be an es.Evaluator, not {type(evaluator).__name__}")
        if options.get("num_actors"):
            raise InputError("the evaluator has its own workers: drop num_actors, and start the script with mpirun")
        sense = sense or ("max" if evaluator.is_reward else "min")
        self._evaluator, self._batch = evaluator, batch
        self._objectives = None if isinstance(sense, str) else list(sense)
        self._features = [features] if isinstance(features, str) else list(features)
        start = evaluator.vector()
        start = start.to(options.get("device") or start.device, torch.promote_types(start.dtype, torch.float32))
        defaults = {"dtype": start.dtype, "device": start.device, "eval_data_length": len(self._features)}
        if not {"bounds", "initial_bounds"} & options.keys():
            defaults["initial_bounds"] = (start - 0.1).tolist(), (start + 0.1).tolist()
        senses = sense if isinstance(sense, str) else list(sense.values())
        super().__init__(senses, solution_length=evaluator.size, seed=seed, **defaults | options)

    def _evaluate_batch(self, solutions: SolutionBatch) -> None:
        scores = self._evaluator(solutions.values, self._batch() if callable(self._batch) else self._batch)
        named = scores if isinstance(scores, dict) else {"loss": scores}
        names = [*(self._objectives or list(named)[:1]), *self._features]
        columns = [named[check_choice("name of a value", name, named)] for name in names]
        evals = torch.stack(columns, 1).to(solutions.device, self.eval_dtype)
        worst = evals.new_tensor([-1 if sense == "max" else 1 for sense in self.senses]) * torch.finfo(evals.dtype).max
        objectives = evals[:, : len(worst)]  # EvoTorch would take NaN for a solution that is not evaluated yet.
        objectives.copy_(objectives.where(objectives.isfinite().all(1, keepdim=True), worst))
        solutions.set_evals(evals)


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
