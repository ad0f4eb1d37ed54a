"""Other libraries' algorithms on `es.Evaluator`, beside the same on their usual evaluation."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters

import es
from experiments.speed.measure import Case, Contender, Setting
from experiments.speed.networks import after_first_step, workload
from experiments.workloads import loss


def genetic_algorithm(setting: Setting, model: str, members: int, rows: int, whole: bool) -> Case:
    """EvoTorch's, with crossover and Gaussian mutation. A turn is a `whole` generation, or evaluates its population."""
    from evotorch.algorithms import GeneticAlgorithm
    from evotorch.neuroevolution import NEProblem
    from evotorch.operators import GaussianMutation, OnePointCrossOver

    from es.interop.evotorch import EvaluatorProblem

    def searcher(problem: Any) -> Any:
        operators = [OnePointCrossOver(problem, tournament_size=4), GaussianMutation(problem, stdev=0.01)]
        return GeneticAlgorithm(problem, operators=operators, popsize=members)

    logging.getLogger("evotorch").setLevel(logging.WARNING)
    module, batch = workload(setting, model, rows)
    options = {"initial_bounds": (-0.1, 0.1), "device": setting.device}
    ours = searcher(EvaluatorProblem(es.Evaluator(module, loss), batch=batch, **options))
    ours.step()
    yield Contender("Seedwise", ours.step if whole else partial(ours.problem.evaluate, ours.population))
    usual = NEProblem("min", workload(setting, model, rows)[0], torch.no_grad()(lambda m: loss(m, batch)), **options)
    same = usual.generate_batch(members)
    same.set_values(ours.population.values)
    usual.evaluate(same)
    torch.testing.assert_close(same.evals.clone(), ours.population.evals.clone())
    theirs = searcher(usual)
    theirs.step()
    yield Contender("EvoTorch's `NEProblem`", theirs.step if whole else partial(usual.evaluate, theirs.population))


def cma_mae(setting: Setting, emitters: int, each: int, horizon: int, compile: bool = False) -> Case:
    """pyribs', on the puck of the example. A turn is a whole generation."""
    from examples.diverse_policies import WHERE_IT_ENDS, reset, scheduler_for, step

    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    evaluator = es.Evaluator(policy, es.Rollout(reset, step, horizon=horizon, measures=WHERE_IT_ENDS), compile=compile)
    start = evaluator.vector().numpy()

    def batched(solutions: np.ndarray) -> np.ndarray:
        return np.column_stack([*evaluator(solutions).values()])

    @torch.inference_mode()
    def played(solution: np.ndarray) -> list[float]:
        vector_to_parameters(torch.tensor(solution, dtype=torch.float32), other.parameters())
        (state, observation), total = reset(1), 0.0
        for _ in range(horizon):
            state, observation, reward, _ = step(state, other(observation))
            total += reward.item()
        return [total, *state[0, :2].tolist()]

    def one_by_one(solutions: np.ndarray) -> np.ndarray:
        return np.array([played(solution) for solution in solutions])

    def generation(scheduler: Any, score: Callable[[np.ndarray], np.ndarray]) -> None:
        scores = score(scheduler.ask())
        scheduler.tell(scores[:, 0], scores[:, 1:])

    yield after_first_step(partial(generation, scheduler_for(start, emitters, each), batched))
    other = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    solutions = scheduler_for(start, emitters, each).ask()
    np.testing.assert_allclose(batched(solutions), one_by_one(solutions), rtol=1e-3, atol=1e-4)
    yield Contender("a loop over the solutions", partial(generation, scheduler_for(start, emitters, each), one_by_one))
