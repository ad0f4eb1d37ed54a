"""lq-CMA-ES (Hansen 2019): a surrogate ranks a generation, once a few evaluations have confirmed it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch

from es.core.errors import InputError
from es.core.space.domains import Unbounded
from es.search.descent import descend
from es.search.direct import Direct
from es.search.plan import as_rows
from es.search.surrogate import Surrogate, rank_agreement
from es.strategies.cmaes import CMAES

_TRUSTED = 0.85  # Kendall's tau between the model and the latest evaluations
_LATEST = 15  # evaluations, at the least
_MOST_VARIABLES = 1000


class Modelled(Direct):
    """Where all variables are real and there are no constraints, each run begins with a local search."""

    strategy: CMAES

    def _begin_run(self) -> None:
        super()._begin_run()
        variables, domain = self.plan.variables, self.strategy.search_domain
        numeric, counts = (domain.dimension, []) if variables is None else (len(variables.numeric), variables.counts)
        indicators = sum(counts) - len(counts)
        if numeric + indicators > _MOST_VARIABLES:
            raise InputError(f'the method "lq" takes at most {_MOST_VARIABLES:,} variables and options: use "cma"')
        self._model = Surrogate(numeric, indicators, self.strategy.settings()["population"])
        is_real = variables is None or not (counts or variables.is_integer.any() or numeric == 0)
        self._follows_slopes = is_real and not self.plan.is_constrained
        self._descent = self._descend() if self._follows_slopes else iter(())

    def _descend(self) -> Iterator[float]:
        """From the start at first, and after a restart from a random member.

        CMA-ES is not told where it ends, which would draw the whole search into that basin.
        """
        strategy, domain, like = self.strategy, self.strategy.search_domain, self.plan.space.tensors[0]
        start = strategy.space.flat() if self.ledger.count <= 1 else strategy.ask().members(0, range(1))[0]
        self.ledger.measure(as_rows(start)[None])
        origin = as_rows(domain.off_the_folds(domain.to_coordinates(start.double())))
        units = as_rows(torch.as_tensor(strategy.coordinate_deviations()))

        def costs(x: np.ndarray) -> np.ndarray:
            points = domain.to_points(torch.tensor(x * units, device=like.device))
            return self.ledger.measure(as_rows(points.to(like.dtype)))[:, 0]

        yield from descend(costs, origin / units, torch.finfo(like.dtype).eps)

    def step(self) -> list[str]:
        if (cost := next(self._descent, None)) is not None:
            self._lowest = min(self._lowest, cost)
            return []
        reasons = super().step()
        if self._follows_slopes and len(self._model.inputs) > 2:
            row = self._row_of(self._model.lowest())
            if abs(row).max() < torch.finfo(self.plan.space.tensors[0].dtype).max:
                self.strategy.inject(self.plan.points_of(row))
        return reasons

    def _inputs_of(self, rows: np.ndarray) -> np.ndarray:
        variables = self.plan.variables
        if variables is None:
            free = self.strategy.search_domain.free
            return rows[:, free if isinstance(free, slice) else free.tolist()]
        chosen = zip(variables.choices, variables.counts, strict=True)
        indicators = [rows[:, column, None] == np.arange(1, count) for column, count in chosen]
        return np.concatenate([variables.to_unit(rows[:, variables.numeric]), *indicators], 1)

    def _row_of(self, inputs: np.ndarray) -> np.ndarray:
        """The nearest point within the bounds."""
        variables, domain = self.plan.variables, self.strategy.search_domain
        if variables is None and isinstance(domain, Unbounded):
            return inputs
        row = self.plan.space.flat().double()
        row[domain.free] = torch.tensor(inputs if variables is None else variables.from_unit(inputs)).to(row)
        return as_rows(domain.nearest(row))

    def measure(self, rows: np.ndarray) -> np.ndarray:
        model, costs_of, inputs = self._model, self.lagrangian.costs, self._inputs_of(rows)
        measured: dict[int, np.ndarray] = {}
        wanted = max(self.plan.workers, int(1 + max(0.02 * len(rows), 4 - len(model.inputs))))
        order = (
            costs_of(model.predict(inputs)).argsort(kind="stable").tolist()
            if len(model.inputs) > 2
            else range(len(rows))
        )
        has_failed = False
        model.renew_basis()
        while True:
            chosen = [place for place in order if place not in measured][: wanted - len(measured)]
            measures = self.ledger.measure(rows[chosen])
            measured.update(zip(chosen, measures, strict=True))
            usable = [at for at, cost in enumerate(measures[:, 0].tolist()) if cost < math.inf][::-1]
            has_failed = has_failed or len(usable) < len(chosen)
            model.add(inputs[[chosen[at] for at in usable]], measures[usable])
            has_model = len(model.inputs) > 2
            if has_model:
                model.fit(costs_of)
            if len(measured) == len(rows):
                return np.array([measured[place] for place in range(len(rows))])
            # The model knows nothing of where the function fails, so after a failure it is not trusted.
            if has_model and not has_failed:
                latest = max(_LATEST, int(min(1.2 * len(measured), 0.75 * len(rows))))
                predicted = model.predict(np.concatenate([inputs, model.inputs[-latest:]]))
                costs = costs_of(predicted)
                if rank_agreement(costs[len(rows) :], costs_of(model.measures[-latest:])) >= _TRUSTED:
                    return self._anchored(predicted[: len(rows)], measured)
                order = costs[: len(rows)].argsort(kind="stable").tolist()
            wanted += max(self.plan.workers, math.ceil(wanted / 2))

    def _anchored(self, predicted: np.ndarray, measured: dict[int, np.ndarray]) -> np.ndarray:
        """The reasons to stop read these costs, so the lowest is made one that was measured."""
        if not self.plan.is_constrained:
            predicted += min(one[0] for one in measured.values()) - predicted.min()
        return predicted
