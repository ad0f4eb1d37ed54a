"""A generation of an `es.Unrolled`, beside its time steps alone."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map

import es
from experiments.speed.measure import Case, Contender, Setting
from experiments.speed.networks import after_first_step
from experiments.unrolls.run import PROBLEMS


def window(setting: Setting, problem: str, members: int, compile: bool = False) -> Case:
    make, horizon, truncation, sigma = PROBLEMS[problem]
    model, start, advance = make()
    unrolled = es.Unrolled(start, advance, horizon=horizon, truncation=truncation)
    yield after_first_step(
        es.Trainer(es.OpenES(model, population=members, sigma=sigma), unrolled, compile=compile).step
    )
    step = torch.vmap(lambda values, state: advance(SimpleNamespace(values=values), state, None), randomness="same")
    values, first = tree_map(lambda part: part.detach().expand(members, *part.shape).clone(), (model.values, start()))

    def steps() -> None:
        state = first
        for _ in range(truncation):
            state = step(values, state)[1]

    yield Contender("the time steps under `vmap`", steps)
