"""Choosing the rule for a strategy, and the length of the run that its rate is for."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from es.activity.strategy import ActivityES
from es.core.errors import AUTO, InputError
from es.core.protocols import Objective
from es.strategies.auto import cautious, probes, reach
from es.strategies.auto.response import Chosen, Search
from es.strategies.auto.trials import Evaluating, Trials
from es.strategies.stepping import SteppingStrategy

_TIMED_MEMBERS = 256
_PASSES_OF_A_STEP = 16  # A step of ActivityES takes about as long as so many members.


class Outlook(NamedTuple):
    """What is known of the run that is to come."""

    steps: float = 1000
    seconds: float = math.inf  # of all its workers together
    schedule: Callable[[float], float] = lambda spent: 1.0
    fine_tunes: bool = False  # a language model


def choose(
    strategy: SteppingStrategy[Any], objective: Objective, batch: Any, evaluating: Evaluating, outlook: Outlook
) -> Chosen:
    """The weights, the module's buffers and the strategy end as they began."""
    settings = strategy.settings()
    trials = Trials(strategy, evaluating, is_slow=outlook.fine_tunes)
    sigma = None if strategy.sigma == AUTO else strategy.sigma
    if isinstance(strategy, ActivityES):
        if strategy.lr == AUTO and settings["optimizer"] == "sgd":
            raise InputError("the rate of ActivityES can be auto only with adam or muon: drop sgd, or give a rate")
        chosen = probes.choose(strategy.space, objective, batch, strategy.seed, trials.scale, sigma)
        if outlook.fine_tunes or strategy.lr != AUTO:
            return chosen
        return reach.for_gradients(trials, chosen.sigma, _walk(outlook, trials, _PASSES_OF_A_STEP))

    search = Search(settings["population"], settings["shaping"], settings["optimizer"])
    if outlook.fine_tunes:
        return cautious.choose(trials, sigma, search)
    return reach.choose(trials, sigma, search, _walk(outlook, trials, search.population))


def _walk(outlook: Outlook, trials: Trials, population: int) -> reach.Walk:
    steps = outlook.steps
    if outlook.seconds < math.inf:
        steps = min(steps, max(1, outlook.seconds / _generation_seconds(trials, population)))
    mean_square = math.fsum(outlook.schedule((part + 0.5) / 100) ** 2 for part in range(100)) / 100
    return reach.Walk(steps, math.sqrt(steps * mean_square))


def _generation_seconds(trials: Trials, population: int) -> float:
    members = min(population + population % 2, _TIMED_MEMBERS)
    trials.costs(trials.scale / 100, members)  # The first call chooses how members are evaluated.
    start = time.perf_counter()
    trials.costs(trials.scale / 100, members)
    return (time.perf_counter() - start) * population / members
