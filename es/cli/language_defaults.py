"""The defaults of `es train` for a language model."""

from __future__ import annotations

from es.settings.common import RunSettings
from es.settings.evolution import EsSettings

_SIGMA = 1e-3
_OPENES = EsSettings(population=32, sigma=_SIGMA, shaping="zscore", optimizer="sgd", lr_schedule="constant")


def language_defaults(given: EsSettings) -> list[RunSettings]:
    if given.method != "openes":
        return []
    if given.optimizer == "adam":
        return [_OPENES, EsSettings(lr=1e-4)]
    # With SGD a z-score's step is lr / sigma, so the rate must follow a sigma that the user gives.
    sigma = given.sigma or _SIGMA
    return [_OPENES, EsSettings(lr=sigma**2 / 2)]
