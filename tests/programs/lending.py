"""Ranks score candidates, and run EvoTorch's searchers. Their global generators differ."""

import json
import logging

import torch
from evotorch.algorithms import CMAES, GeneticAlgorithm, MAPElites
from evotorch.operators import GaussianMutation, SimulatedBinaryCrossOver
from mpi4py import MPI

import es
from es.interop.evotorch import EvaluatorProblem

logging.getLogger("evotorch").setLevel(logging.WARNING)
torch.manual_seed(0)
model, x, vectors = torch.nn.Linear(3, 1), torch.randn(16, 3), torch.randn(9, 4)
torch.manual_seed(MPI.COMM_WORLD.rank)


def loss(model, x):
    return {"error": (model(x)[:, 0] - x.sum(1)).square(), "energy": model(x).abs()}


def operators(problem):
    return [SimulatedBinaryCrossOver(problem, tournament_size=2, eta=8), GaussianMutation(problem, stdev=0.2)]


def errors(searcher):
    searcher.step()
    before = searcher.population.evals[:, 0].min().item()
    searcher.run(8)
    return before, searcher.population.evals[:, 0].min().item()


evaluator = es.Evaluator(model, loss, chunk_size=2)
mine = {"scores": evaluator(vectors, x)["energy"].tolist()}
evaluator = es.Evaluator(model, loss)
two = EvaluatorProblem(evaluator, {"error": "min", "energy": "min"}, batch=lambda: x)
featured = EvaluatorProblem(evaluator, features=["energy"], batch=x)
grid = MAPElites.make_feature_grid([0.0], [2.0], 10, dtype="float32")
mine["searchers"] = {
    "two objectives": errors(GeneticAlgorithm(two, operators=operators(two), popsize=16)),
    "elites": errors(MAPElites(featured, operators=operators(featured), feature_grid=grid)),
    "cma": errors(CMAES(EvaluatorProblem(evaluator, batch=x), stdev_init=0.3)),
}
try:
    evaluator(torch.randn(4, 4), x)
except es.TrainingError as error:
    mine["refusal"] = str(error)
if ranks := MPI.COMM_WORLD.gather(mine):
    alone = es.Evaluator(model, loss, chunk_size=2, comm="local")(vectors, x)["energy"].tolist()
    print(json.dumps({"ranks": ranks, "alone": alone}))
