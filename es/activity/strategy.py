"""Node perturbation, for any module: search the outputs of its layers instead of its weights."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch

from es.activity.layers import Estimate, ParameterView
from es.activity.probes import Probes
from es.activity.tape import Tape
from es.core import migrate
from es.core.errors import AUTO, InputError, NonFiniteError, check_choice, check_integer, check_number
from es.core.noise.philox import Key, Stream
from es.core.population import Population
from es.core.protocols import Objective, StepContext, loss_in
from es.core.scopes import seeded
from es.core.space.parameters import Rows, root_mean_square, working_dtype
from es.evaluation.precision import widened
from es.strategies import auto
from es.strategies.optimizers import Adam, OptimizerFactory
from es.strategies.stepping import SteppingStrategy

ESTIMATORS = ("local", "full")
DEFAULT_ESTIMATOR = "local"
_EPSILON = 1e-16  # Adam's. The gradient has the unit of the loss, and a small one must not shorten the steps.

_AUTO_SIGMA = 0.03  # of the scale of the layers' outputs
_MEMBERS_OF_A_STEP = 16  # A step takes about as long as so many members of OpenES.
_BOLDNESS = 0.6  # beside OpenES with 64 members
_PRETRAINED = auto.PRETRAINED._replace(doublings=0, step=1.0)  # With so true a gradient, no trial is needed.

_RANK = 64  # directions that are damped. Later ones are rarely far above the mean, so damping would leave them alone.
_ROWS = 128  # of input, in one refresh of the whitening
_MEMORY = 8  # refreshes that the estimate spans
_INTERVAL = 32  # generations between refreshes, once the first few are past

Moments = dict[str, dict[str, torch.Tensor]]  # of the inputs of each matrix


class ActivityES(SteppingStrategy[Population]):
    """Node perturbation: estimates the gradient from probes that move the outputs of layers, and not the weights.

    Its use is supervised training through step functions, rounding and black boxes, where autograd has no useful
    gradient. For a differentiable model, use backprop: the local estimator then computes backprop's own products by
    finite differences, in more time and memory.

    From the gradient G at a layer's output and the layer's whitened input X, the weights step along `G^T X`. Each
    example is a trial of its own, so the loss must give [examples] or [examples, tokens]. There is no population to
    ask for: `Trainer.step` drives it.

    Args:
        subject: a module, whose parameters with `requires_grad` are searched in place.
        probes: more give less noise. Under "local", 16 gives every input of a layer its own probe. Under "full" it is
            the number for the layer that is dearest to probe, and cheaper ones get up to four times as many.
        sigma: how far a probe moves a unit, or "auto". Before step functions it must be large enough to cross their
            steps.
        lr: the learning rate: 4e-3 by default, or the rate that an optimizer factory gave. Or "auto".
        per_tensor: whether each tensor's steps are in proportion to its size. By default only with "auto".
        damping: directions of a layer's input with over this many times the mean variance are scaled down.
            0 turns this whitening off.
        estimator: "local" probes each call by itself, at a cost that is linear in the depth. Its workers send about as
            many numbers as the layers have inputs. "full" runs every probe on to the loss, at a cost that is
            quadratic in the depth. By default it is "local", or that of a state that is loaded.
        optimizer: "adam", "sgd", "muon", or a function from a list of tensors to a `torch.optim` optimizer.
        weight_decay: decoupled, as in AdamW.
        maximize: whether higher values of the loss are better.
        seed: of the probes' signs.
    """

    engine = "probes"
    _STATE = ("moments",)

    def __init__(
        self,
        subject: Any,
        /,
        *,
        probes: int = 16,
        sigma: float | str = 0.01,
        lr: float | str | None = None,
        per_tensor: bool | None = None,
        damping: float = 10.0,
        estimator: str | None = None,
        optimizer: str | OptimizerFactory = "adam",
        weight_decay: float = 0.0,
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(subject, torch.nn.Module):
            raise InputError("ActivityES probes the layers of a module: for a vector, use OpenES or CMAES")
        super().__init__(subject, seed=seed, maximize=maximize)
        self._is_estimator_given = estimator is not None
        self._estimator = check_choice("estimator", DEFAULT_ESTIMATOR if estimator is None else estimator, ESTIMATORS)
        self._count = check_integer("probes", probes, 1, 2**16)
        self._damping = check_number("damping", damping, zero=True)
        self._moments: Moments = {}
        self._begin_stepping(sigma, optimizer, lr, 4e-3, weight_decay, per_tensor=per_tensor)
        self._optimizer.is_exact = False  # The gradient's bits differ between kinds of machine anyway.
        if isinstance(self._optimizer, Adam):
            self._optimizer.EPSILON = _EPSILON

    def probes(self) -> Probes:
        return Probes(self.seed, self.generation, self._sigma, self._count, self._estimator == "local")

    def measure(self, objective: Objective, batch: Any, losses_of: auto.LossesOf) -> auto.Chosen:
        """Sigma follows from the size of the layers' outputs, and the rate from the rule of `auto`."""
        if self.lr == AUTO and self.settings()["optimizer"] == "sgd":
            raise InputError("the rate of ActivityES can be auto only with adam or muon: drop sgd, or give a rate")
        outputs = self._output_scale(objective, batch)
        sigma = auto.rounded(_AUTO_SIGMA * outputs) if self.sigma == AUTO else self.sigma
        reason = f"the scale of the layers' outputs is {outputs:.2g}"
        if self.lr != AUTO:
            return auto.Chosen(sigma, self.lr, reason)
        trials = auto.Trials(self, self.scales, losses_of, self.outlook)
        rule, boldness = (_PRETRAINED, 1.0) if self.outlook.pretrained else (auto.FROM_SCRATCH, _BOLDNESS)
        chosen = auto.apply(rule, trials, sigma, _MEMBERS_OF_A_STEP, boldness)
        return chosen._replace(lr=auto.rounded(chosen.lr), reason=f"{reason}; {chosen.reason}")

    def _output_scale(self, objective: Objective, batch: Any) -> float:
        """The median over the layers of their outputs' root mean square. It takes one pass."""
        model = self.space.module
        with torch.no_grad(), seeded(Key(self.seed, Stream.HELD_OUT), self.space.device):
            prepared = objective.precompute(model, objective.prepare(batch), StepContext(self.seed, 0, is_probed=True))
            tape = Tape(self.space, lambda: loss_in(objective(model, prepared)))
        sizes = [root_mean_square([layer.output]) for layer in tape.layers if layer.parameters]
        return statistics.median([size for size in sizes if 0 < size < math.inf] or [1.0])

    def descend(self, estimates: Iterable[Estimate]) -> None:
        """Finish the generation. On an error nothing has changed."""
        moments = dict(self._moments)
        gradients = self._gradients(estimates, moments if self._damping else None)
        for index, row in self.space.padding_rows.items():
            if index in gradients:
                gradients[index][row].zero_()
        if not _all_within(gradients.values(), self._optimizer.largest_gradient):
            raise NonFiniteError(f"the gradient of generation {self.generation} overflowed: lower lr")

        def gradient_of(group: Sequence[int], rows: Rows) -> torch.Tensor:
            like = self.space.tensors[group[0]].detach()[rows]
            parts = [gradients[i][rows] if i in gradients else widened(torch.zeros_like(like)) for i in group]
            stacked = parts[0].unsqueeze(0) if len(parts) == 1 else torch.stack(parts)
            return stacked.neg_() if self.maximize else stacked

        self._optimizer.step(gradient_of)
        self._moments = moments
        self.generation += 1

    def _gradients(self, estimates: Iterable[Estimate], moments: Moments | None) -> dict[int, torch.Tensor]:
        """By parameter. They are whitened by the `moments`, which are brought up to date."""
        merged: dict[ParameterView, list[Estimate]] = {}
        for estimate in estimates:
            merged.setdefault(estimate.view, []).append(estimate)
        gradients: dict[int, torch.Tensor] = {}
        for view, uses in merged.items():
            gradient = sum((use.gradient for use in uses[1:]), uses[0].gradient)
            inputs = [use.inputs for use in uses if use.inputs is not None]
            if inputs and moments is not None:
                name = f"{view.parameter}:{view.shape}:{view.offset}"
                if name not in moments or is_due(self.generation):
                    seen = widened(torch.cat([rows() for rows in inputs]))
                    moments[name] = refreshed(moments.get(name), seen)
                gradient = whitened(gradient, moments[name], self._damping)
            tensor = self.space.tensors[view.parameter]
            if view[1:] != (tensor.shape, tensor.stride(), 0):
                whole = torch.zeros_like(tensor, dtype=gradient.dtype)
                whole.as_strided(*view[1:]).copy_(gradient)
                gradient = whole
            gradient = gradient.to(working_dtype(tensor.dtype))
            gradients[view.parameter] = (
                gradients[view.parameter] + gradient if view.parameter in gradients else gradient
            )
        return gradients

    def _sample(self) -> NoReturn:
        raise InputError("ActivityES has no population to ask for: call Trainer.step, or use OpenES")

    def _update(self, population: Population, costs: Any) -> NoReturn:
        self._sample()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"probes": self._count, "damping": self._damping, "estimator": self._estimator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        before = self._estimator
        if isinstance(state, dict) and "state" in state and "probes" in state.get("settings", {}):
            saved = migrate.strategy_state(state, self.settings())["settings"]["estimator"]
            if self._is_estimator_given and saved != before:
                raise InputError(f'the saved state has estimator="{saved}", not "{before}": give that, or none')
            self._estimator = check_choice("estimator", saved, ESTIMATORS)
        try:
            super().load_state_dict(state)
        except BaseException:
            self._estimator = before
            raise


def _all_within(tensors: Iterable[torch.Tensor], limit: float) -> bool:
    """False for NaN too. A GPU is waited for only once."""
    ends = [end.double() for tensor in tensors for end in tensor.aminmax()]
    return not ends or bool(torch.stack([end.to(ends[0].device) for end in ends]).abs().max() <= limit)


def is_due(generation: int) -> bool:
    """Whether the whitening is refreshed."""
    return generation % _INTERVAL == 0 or generation.bit_count() == 1


def refreshed(state: dict[str, torch.Tensor] | None, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    """Fold `rows` [n, width] into a running second moment, by incremental PCA, in memory that is linear in the width.

    `sketch` [rank, width] has orthogonal rows, and `sketch^T sketch` is the moment's leading part. `mean` is its mean
    eigenvalue.
    """
    rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _ROWS), device=rows.device).long()].nan_to_num(0, 0, 0)
    state = state or {"sketch": rows[:0], "mean": rows.new_zeros(()), "count": rows.new_zeros(())}
    count = (state["count"] + 1).clamp(max=_MEMORY)
    stacked = torch.cat([state["sketch"] * (1 - 1 / count).sqrt(), rows / (count * len(rows)).sqrt()])
    _, vectors = torch.linalg.eigh((stacked @ stacked.T).double().nan_to_num(0, 0, 0))
    sketch = vectors[:, -min(_RANK, rows.shape[1]) :].T.to(rows.dtype) @ stacked
    return {"sketch": sketch, "mean": state["mean"].lerp(rows.square().mean(), 1 / count), "count": count}


def whitened(gradient: torch.Tensor, state: dict[str, torch.Tensor], damping: float) -> torch.Tensor:
    """`gradient` [outputs, ...] times `d (moment + d I)^-1`, where d is `damping` mean eigenvalues."""
    sketch, matrix = state["sketch"], gradient.reshape(len(gradient), -1)
    eigenvalues = sketch.square().sum(1) + damping * state["mean"] + torch.finfo(sketch.dtype).tiny
    return matrix.addmm_((matrix @ sketch.T).div_(eigenvalues), sketch, alpha=-1).view(gradient.shape)
