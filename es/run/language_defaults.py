"""The defaults of `es train` for a language model."""

from __future__ import annotations

from es.core.errors import AUTO
from es.core.settings.common import RunSettings
from es.lm.settings import PromptSettings
from es.run.settings import EsSettings

_SIGMA = 1e-3
_OPENES = EsSettings(population=32, sigma=_SIGMA, shaping="zscore", optimizer="sgd", lr_schedule="constant")
_AUTO = EsSettings(sigma=AUTO, lr=AUTO)
_MOST_PROBED_BLOCKS = 2  # The time that the full estimator takes grows with the square of the depth.


def language_defaults(given: EsSettings) -> list[RunSettings]:
    """`given` has the defaults of its kind of task."""
    prompts = given.seen_as(PromptSettings)
    method = given.method if "method" in given.given else _method(prompts)
    layers: list[RunSettings] = [EsSettings(method=method)]
    if method == "openes":
        layers += [_OPENES, _plain_rate(given)]
    if method == "activity" and _is_shallow(prompts):
        layers.append(EsSettings(estimator="full"))
    is_measured = prompts.shares_passes or prompts.trains_a_part
    if is_measured and method in ("openes", "activity"):
        layers.append(_AUTO)
    return layers


def _method(prompts: PromptSettings) -> str:
    has_example_losses = prompts.objective == "likelihood" or prompts.shares_passes
    return "activity" if has_example_losses and _is_shallow(prompts) and prompts.dtype != "bfloat16" else "openes"


def _is_shallow(prompts: PromptSettings) -> bool:
    return prompts.last == "mlp" or (isinstance(prompts.last, int) and prompts.last <= _MOST_PROBED_BLOCKS)


def _plain_rate(given: EsSettings) -> EsSettings:
    if given.optimizer in ("adam", "muon"):
        return EsSettings(lr=1e-4)
    # With SGD a z-score's step is lr / sigma, so the rate must follow a sigma that the user gives.
    sigma = _SIGMA if given.sigma in (None, AUTO) else given.sigma
    return EsSettings(lr=sigma**2 / 2)
