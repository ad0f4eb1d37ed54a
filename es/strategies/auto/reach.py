"""The general rule: a run should move the weights about as far as it takes to change the loss greatly.

That distance is the *reach*. A change is great if it is like what a short descent gains, so neither the loss's zero nor
its unit counts. Steps along a noisy estimate are mostly a random walk, so they add up as the root of their number. The
constants were chosen on the design problems of experiments/auto.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from es.strategies.auto.response import Chosen, Response, Search, rounded
from es.strategies.auto.trials import Trials

_MEMBERS = 32  # in one measurement
_HARM = 0.6  # what noise of the reach's size adds to the loss, as a share of what the descent takes off
_DOUBLINGS = 24  # the farthest that the reach is looked for from the weights' scale
_LEVEL = 1.6  # A loss is bounded if four times the noise has less than so many times the effect.
_PAST_THE_BOUND = 20.0  # Its reach is then so many times the noise at which it levels off.
_WALK = 0.75  # the length of a run's walk, in reaches, with 64 members
_WALK_OF_GRADIENTS = 0.45
_SIGMA = 0.08  # of the reach


class Walk(NamedTuple):
    steps: float
    length: float  # of a random walk of so many steps, at a rate of 1 under the run's schedule


def for_gradients(trials: Trials, sigma: float, walk: Walk) -> Chosen:
    """The rate of `ActivityES`."""
    reach, reason = _measured(trials, walk)
    return Chosen(sigma, rounded(_WALK_OF_GRADIENTS * reach / walk.length), reason)


def choose(trials: Trials, sigma: float | None, search: Search, walk: Walk) -> Chosen:
    """For `OpenES`. A `sigma` that is given stays."""
    reach, reason = _measured(trials, walk)
    found = trials.response(sigma or rounded(_SIGMA * reach), _MEMBERS)
    while sigma is None and found.is_tied and found.sigma < reach / 2:
        found = trials.response(rounded(2 * found.sigma), _MEMBERS)
    step = _WALK * (search.population / 64) ** 0.25 * reach / walk.length
    return Chosen(found.sigma, found.rate(step, search), reason)


def _measured(trials: Trials, walk: Walk) -> tuple[float, str]:
    """The reach, and the reason for the user."""
    nearly_linear, _ = _reach(trials, harm=0.0)
    reach, words = _reach(trials, _HARM * trials.fall(nearly_linear / 2))
    return reach, f"the weights' scale is {trials.scale:.2g}, and {words}; the rate is for {walk.steps:,.0f} steps"


def _reach(trials: Trials, harm: float) -> tuple[float, str]:
    """The sigma that does so much `harm`, or whose harm stands out beside its slope if that is larger. And why."""
    scale, measure = trials.scale, partial(trials.response, members=_MEMBERS)
    low = high = measure(scale)
    while low.harm > max(harm, low.usual_slope / 2) and low.sigma > scale / 2**_DOUBLINGS:
        low, high = measure(low.sigma / 2), low
    while high.harm <= max(harm, high.usual_slope / 2):
        if high.sigma >= 4 * scale and _is_level(earlier := measure(high.sigma / 4), high):
            return _PAST_THE_BOUND * earlier.sigma, f"noise of over {earlier.sigma:.2g} changes the loss no further"
        if high.sigma >= scale * 2**_DOUBLINGS:
            return _PAST_THE_BOUND * scale, "no noise does much harm to the loss of the first batch"
        low, high = high, measure(high.sigma * 2)

    reach = low.sigma
    if 0 < low.harm < harm < high.harm < math.inf:
        reach *= 2 ** (math.log(harm / low.harm) / math.log(high.harm / low.harm))
    return reach, f"noise of {reach:.2g} does great harm to the loss"


def _is_level(low: Response, high: Response) -> bool:
    return not low.is_tied and math.hypot(high.slope, high.bend) < _LEVEL * math.hypot(low.slope, low.bend)
