"""The defaults of a run that need neither the data nor the strategy."""

from __future__ import annotations

from es.core.errors import AUTO, InputError
from es.core.settings.common import RunSettings
from es.lm.settings import PromptSettings
from es.run.kinds import kind_of, task_defaults, tuning_key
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


_WITH_BATCHES = EsSettings(batch_size=32)
_BY_METHOD = {"activity": EsSettings(precision="float32", lr_schedule="hold-linear")}
_MEASURED = {"openes": EsSettings(sigma=AUTO, lr=AUTO), "activity": EsSettings(sigma=AUTO, lr=AUTO, batch_size=128)}

# For OpenES with Adam, by (data, model). Chosen on validation data by experiments/accuracy/tune.py.
TUNED = {
    ("digits", "cnn"): EsSettings(lr=0.019, sigma=0.0033, population=64, batch_size=32),
    ("digits", "linear"): EsSettings(lr=0.05, sigma=0.0033, population=256, batch_size=128),
    ("digits", "mlp"): EsSettings(lr=0.02, sigma=0.005, population=256, batch_size=32, weight_decay=0.3),
    ("digits", "transformer"): EsSettings(lr=0.019, sigma=0.01, population=64, batch_size=16),
    ("fashion-mnist", "cnn"): EsSettings(lr=0.0075, sigma=0.01, population=16, batch_size=8),
    ("fashion-mnist", "linear"): EsSettings(lr=0.0075, sigma=0.027, population=512, batch_size=512),
    ("fashion-mnist", "mlp"): EsSettings(lr=0.0075, sigma=0.027, population=256, batch_size=32, weight_decay=0.1),
    ("fashion-mnist", "transformer"): EsSettings(lr=0.02, sigma=0.03, population=32, batch_size=8),
    ("txt", "transformer"): EsSettings(lr=0.019, sigma=0.0033, population=64, batch_size=2),
}

# For ActivityES with Adam, by model. A higher rate unsettles long CNN runs. A sweep's folders are named by these.
_ACTIVITY = {
    "linear": EsSettings(batch_size=128),
    "mlp": EsSettings(batch_size=128),
    "cnn": EsSettings(batch_size=64, probes=2, lr=2e-3, damping=2.0),
    "transformer": EsSettings(batch_size=4, probes=2, lr=0.012, damping=2.0),
}
_LOCAL = _ACTIVITY | {"transformer": EsSettings(batch_size=16, lr=3e-3)}
# For its local estimator with Muon, by (data, model). Chosen on validation data by experiments/activity/tune.py.
_LOCAL_WITH_MUON = {
    ("fashion-mnist", "mlp"): EsSettings(optimizer="muon", lr=0.03, batch_size=2048, damping=0.0, probes=4),
    ("fashion-mnist", "cnn"): EsSettings(optimizer="muon", lr=5e-3, batch_size=64, damping=2.0, probes=1),
    ("txt", "transformer"): EsSettings(optimizer="muon", lr=0.04, batch_size=8, damping=0.0),
}


def with_defaults(given: EsSettings) -> EsSettings:
    """Each layer beats those before it: general, the task's kind, the method, tuned, and what the user gave."""
    layers: list[RunSettings] = []
    if kind_of(given.task).has_batches:
        layers.append(_WITH_BATCHES)
    layers += task_defaults(given)
    if kind_of(given.task).fine_tunes:
        layers += language_defaults(_with_part(given, layers))
    method = given.over(*layers).method
    if method in ("openes", "activity"):
        if kind_of(given.task).is_measured:
            layers.append(_MEASURED[method])
    elif AUTO in (given.sigma, given.lr):
        raise InputError(f"auto is for --method openes and activity, and not {method}: give a number")
    if method in _BY_METHOD:
        layers.append(_BY_METHOD[method])
    if method == "activity":
        layers.insert(0, EsSettings(estimator="local"))
    if tuned := _tuned(given, given.over(*layers)):
        layers.append(tuned)
    if given.sigma == AUTO:
        layers.append(EsSettings(lr=AUTO))
    return given.over(*layers)


def _with_part(given: EsSettings, layers: list[RunSettings]) -> EsSettings:
    """With the part of the model that is trained by default."""
    return given | PromptSettings(last=given.over(*layers).seen_as(PromptSettings).last)


def _tuned(given: EsSettings, so_far: EsSettings) -> EsSettings | None:
    if (key := tuning_key(given)) is None:
        return None
    if so_far.method == "openes":
        return TUNED.get(key)
    if so_far.method != "activity":
        return None
    if so_far.estimator == "full":
        return _ACTIVITY.get(key[1])
    if key in _LOCAL_WITH_MUON and so_far.optimizer in (None, "muon"):
        return _LOCAL_WITH_MUON[key]
    return _LOCAL.get(key[1])
