"""The settings of `es train`, and their defaults for each built-in task."""

from __future__ import annotations

from es.errors import InputError
from es.methods import MODULE_METHODS
from es.run.command_line import GENERAL, checked_kind, tuning_key, with_task_defaults
from es.settings.config import COMMON, TASK, Config, Setting, choice, integer, number, switch, text
from es.tasks.names import GYM, is_reference

# Each is a keyword of the strategies that it applies to.
STRATEGY = [
    Setting("population", "N", integer(2), "members a generation"),
    Setting("sigma", "S", number(), "the size of a perturbation"),
    Setting("noise", "KIND", choice(("lowrank", "dense")), "lowrank or dense"),
    Setting("rank", "N", integer(1), "the rank of low-rank noise"),
    Setting("shaping", "NAME", choice(("ranks", "zscore", "raw", "signs")), "ranks, zscore, raw or signs"),
    Setting("baseline", "NAME", choice(("pairs", "leave-one-out")), "pairs or leave-one-out"),
    Setting("decay_to", "WHERE", choice(("zero", "start")), "where weight decay pulls: zero or start"),
    Setting("optimizer", "NAME", choice(("adam", "sgd")), "adam or sgd"),
    Setting("probes", "N", integer(1), "for activity: probes for the dearest layer"),
    Setting("damping", "R", number(zero=True), "for activity: of the whitening of inputs; 0 turns that off"),
    Setting("top", "N", integer(1), "for ars: the directions that are used"),
    Setting("bits", "N", integer(1), "for cga: bits a weight"),
    Setting("confidence", "P", number(), "for cga: race each pair until one leads with this confidence"),
]
EPISODES = [
    Setting("episodes", "N", integer(1), "for gym: episodes for each member"),
    Setting("max_steps", "N", integer(1), "for gym: cut training episodes at N steps"),
    Setting("survival_bonus", "R", number(zero=True), "for gym: taken off each step's reward while training"),
    Setting("episode_seeds", "WHO", choice(("shared", "pairs")), "for gym: shared by all members, or by pairs"),
    Setting("observation_norm", "ON", switch, "for gym: on or off"),
    Setting("eval_episodes", "N", integer(1, 10**6), "for gym: episodes in a validation or test", fixed=False),
]


def _reward(name: str, value: object) -> str:
    return (
        str(value) if is_reference(text(name, value)) else choice(("exact", "countdown", "FILE.py:NAME"))(name, value)
    )


PROMPTS = [
    Setting("reward", "R", _reward, "for prompts: exact, countdown or FILE.py:NAME"),
    Setting("objective", "NAME", choice(("reward", "likelihood")), "for prompts: reward or likelihood"),
    Setting("max_new_tokens", "N", integer(1), "for prompts: where generation stops"),
    Setting("temperature", "T", number(zero=True), "for prompts: 0 is greedy"),
    Setting("chat", "ON", switch, "for prompts: the chat template, on or off"),
    Setting("dtype", "TYPE", choice(("float32", "bfloat16")), "for prompts: the weights' type, float32 or bfloat16"),
]
SETTINGS = [
    TASK,
    Setting("method", "NAME", choice(MODULE_METHODS), ", ".join(MODULE_METHODS)),
    *STRATEGY,
    Setting("chunk_size", "N", integer(1), "members evaluated at once", fixed=False),
    Setting("centre", "ON", switch, "on: centre and scale each example's losses over the population"),
    Setting("audit", "SHARE", number(zero=True), "of the chunks, to be checked by a second worker", fixed=False),
    *EPISODES,
    *PROMPTS,
    *COMMON,
]

_GENERAL: Config = {"method": "openes", **GENERAL}

# For OpenES with Adam, by (data, model). Chosen on validation data by experiments/accuracy/tune.py.
TUNED: dict[tuple[str, str], Config] = {
    ("digits", "cnn"): {"lr": 0.019, "sigma": 0.0033, "population": 64, "batch_size": 32},
    ("digits", "linear"): {"lr": 0.05, "sigma": 0.0033, "population": 256, "batch_size": 128},
    ("digits", "mlp"): {"lr": 0.02, "sigma": 0.005, "population": 256, "batch_size": 32, "weight_decay": 0.3},
    ("digits", "transformer"): {"lr": 0.019, "sigma": 0.01, "population": 64, "batch_size": 16},
    ("fashion-mnist", "cnn"): {"lr": 0.0075, "sigma": 0.01, "population": 16, "batch_size": 8},
    ("fashion-mnist", "linear"): {"lr": 0.0075, "sigma": 0.027, "population": 512, "batch_size": 512},
    ("fashion-mnist", "mlp"): {"lr": 0.0075, "sigma": 0.027, "population": 256, "batch_size": 32, "weight_decay": 0.1},
    ("fashion-mnist", "transformer"): {"lr": 0.02, "sigma": 0.03, "population": 32, "batch_size": 8},
    ("txt", "transformer"): {"lr": 0.019, "sigma": 0.0033, "population": 64, "batch_size": 2},
}

# For ActivityES, by model, from the trials of experiments/activity/tune.py. A higher rate unsettles long CNN runs.
TUNED_ACTIVITY: dict[str, Config] = {
    "linear": {"batch_size": 128},
    "mlp": {"batch_size": 128},
    "cnn": {"batch_size": 64, "probes": 2, "lr": 2e-3, "damping": 2.0},
    "transformer": {"batch_size": 4, "probes": 2, "lr": 0.012, "damping": 2.0},
}

# For any environment, by method.
_GYM_METHODS: dict[str, Config] = {
    "ars": {"population": 64, "top": 8, "sigma": 0.3, "lr": 0.3},
    "openes": {"population": 32, "sigma": 0.1, "lr": 0.05},
    "pgpe": {"population": 32, "sigma": 0.1},
    **{method: {"population": 32, "sigma": 0.3} for method in ("cma", "sepcma", "lmma", "snes")},
}
_LINEAR: Config = {"model": "linear", "lr_schedule": "constant"}
# By environment: the settings for any method, and those for ARS. The last four are those of ARS V2-t in Mania,
# Guy and Recht 2018, whose directions are half of our population.
_ENVIRONMENTS: dict[str, tuple[Config, Config]] = {
    "Pendulum": (
        {"steps": 160, "episodes": 4, "max_steps": 100},
        {"lr": 0.5, "sigma": 0.5, "population": 32, "top": 4},
    ),
    "InvertedDoublePendulum": ({"model": "linear"}, {"lr": 0.05, "sigma": 0.1}),
    "Swimmer": (_LINEAR | {"steps": 500}, {"lr": 0.02, "sigma": 0.01, "population": 2, "top": 1}),
    "HalfCheetah": (
        _LINEAR | {"steps": 100},
        {"lr": 0.02, "sigma": 0.03, "population": 64, "top": 4, "episode_seeds": "pairs"},
    ),
    "Hopper": (
        _LINEAR | {"steps": 500, "survival_bonus": 1.0},
        {"lr": 0.01, "sigma": 0.025, "population": 16, "top": 4},
    ),
    "Walker2d": (
        _LINEAR | {"steps": 500, "survival_bonus": 1.0},
        {"lr": 0.03, "sigma": 0.025, "population": 80, "top": 30},
    ),
}


def _for_gym(given: Config) -> Config:
    if "batch_size" in given:
        raise InputError("--batch-size does not apply to an environment: use --episodes")
    config = _GENERAL | {"method": "ars", "model": "mlp", "steps": 200, "validate_every": 10, "device": "cpu"}
    method = given.get("method", config["method"])
    shared, for_ars = _ENVIRONMENTS.get(given["task"].removeprefix(GYM).rpartition("-v")[0], ({}, {}))
    config |= _GYM_METHODS.get(method, {}) | shared | (for_ars if method == "ars" else {})
    if "population" in given and "top" in config:
        config["top"] = max(1, config["top"] * given["population"] // config["population"])
    if "seconds" in given:
        del config["steps"]
    return config | given


def _for_prompts(given: Config) -> Config:
    if "model" not in given:
        raise InputError("prompts need a language model: add --model NAME_OR_FOLDER")
    config: Config = _GENERAL | {"batch_size": 8, "validate_every": 20, "checkpoint_seconds": 600.0}
    if given.get("method", "openes") == "openes":
        config |= {"population": 32, "sigma": 1e-3, "shaping": "zscore", "optimizer": "sgd", "lr_schedule": "constant"}
        # With SGD a z-score's step is lr / sigma, so the rate must follow a sigma that the user gives.
        sgd = given.get("optimizer", "sgd") == "sgd"
        config["lr"] = (config | given)["sigma"] ** 2 / 2 if sgd else 1e-4
    return config | ({} if "seconds" in given else {"steps": 200}) | given


def with_defaults(given: Config) -> Config:
    """Fill in what needs neither the data nor the strategy, and refuse settings that the task would ignore."""
    kind = checked_kind(given)
    if given.get("method") == "activity":
        given = {"precision": "float32", "lr_schedule": "hold-linear"} | given
    for own, settings, words in (("gym", EPISODES, "gym:"), ("jsonl", PROMPTS, "FILE.jsonl")):
        if kind != own and (misplaced := [setting.flag for setting in settings if setting.name in given]):
            raise InputError(f"{misplaced[0]} is for {words} tasks")
    if kind == "gym":
        return _for_gym(given)
    if kind == "jsonl":
        return _for_prompts(given)
    config = with_task_defaults({"method": "openes", "batch_size": 32} | given, kind)
    data, model = tuning_key(config)
    tuned = {"openes": TUNED.get((data, model)), "activity": TUNED_ACTIVITY.get(model)}.get(config["method"])
    return config | (tuned or {}) | given
