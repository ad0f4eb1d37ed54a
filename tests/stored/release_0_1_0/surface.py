"""Describes the library that is imported, through public names alone. interface.toml is this, of release 0.1.0."""

import contextlib
import importlib
import inspect
import json
import pkgutil

import numpy as np
import scipy.optimize
import tokenizers
import torch
import transformers

import backprop_baseline.cli
import es.cli
import es.interop.scipy

MODULES = ["es", "backprop_baseline", "es.interop.scipy", "es.interop.evotorch"]
STRATEGIES = ["OpenES", "CMAES", "SepCMAES", "LMMAES", "SNES", "PGPE", "ARS", "CompactGA", "ActivityES"]
_OF_ALL_STRATEGIES = "stop mean generation lr sigma settings state_dict load_state_dict"


def exported():
    return {module: list(importlib.import_module(module).__all__) for module in MODULES}


def public_objects():
    paths = [f"{module}.{name}" for module, names in exported().items() for name in names]
    return {path: pkgutil.resolve_name(path) for path in [*paths, "es.cli.main", "backprop_baseline.cli.main"]}


def parameters(function):
    """How each is passed, and its default. A class that takes **options has the keywords of its base class too."""
    described = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        if parameter.kind is parameter.VAR_KEYWORD:
            described = _inherited_keywords(function) | described
            continue
        kind = parameter.kind.description
        if parameter.kind is not parameter.KEYWORD_ONLY:
            kind += f" in place {place}"
        described[parameter.name] = f"{kind}, {_default(parameter)}"
    return described


def _inherited_keywords(function):
    if not inspect.isclass(function) or function.__base__ is object:
        return {}
    return {name: words for name, words in parameters(function.__base__).items() if words.startswith("keyword-only")}


def _default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    if callable(parameter.default):
        return "by default a function"
    return f"by default {parameter.default!r}"


def _foreign_bases(kind):
    """The classes of other libraries that it is an instance of."""
    own = ("es", "backprop_baseline", "abc", "typing")
    return [base.__name__ for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] not in own]


def _keys(state, prefix=""):
    """Those of nested dicts, joined by dots."""
    keys = []
    for key, value in state.items():
        keys.append(f"{prefix}{key}")
        if isinstance(value, dict):
            keys += _keys(value, f"{prefix}{key}.")
    return keys


def loss(model, x):
    return (model(x) - x[:, :1]).square().mean(1)


def batch():
    return torch.arange(12.0).view(4, 3).sin()


def sphere(x):
    return ((x - 1) ** 2).sum()


def _stepped(kind):
    """A trainer and its first report."""
    trainer = es.Trainer(kind(torch.nn.Linear(3, 1)), loss)
    return trainer, trainer.step(batch())


def _documented_members():
    """By what they belong to: an instance, and the members that the manual gives it."""
    trainer, report = _stepped(es.OpenES)
    baseline = backprop_baseline.Trainer(torch.nn.Linear(3, 1), loss)
    vector = es.CMAES(np.zeros(3))
    population = vector.ask()
    vector.tell(population, [sphere(x) for x in population])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    members = {
        "es.Trainer": (
            trainer,
            "step evaluate prepare save load state_dict load_state_dict strategy rank workers chunk_size",
        ),
        "es.Trainer.step()": (report, "step loss evaluations nonfinite bytes_sent seconds"),
        "es.minimize()": (es.minimize(sphere, np.zeros(3), max_evaluations=20), "x fun nfev nit restarts message"),
        "es.CMAES.best": (vector.best, "x value"),
        "es.CMAES.ask()": (population, "__len__ __getitem__ __iter__ state_dict"),
        "es.OpenES.ask()": (trainer.strategy.ask(), "__len__ __getitem__ __iter__ state_dict"),
        "es.Task": (es.Task(model=torch.nn.Linear(3, 1), loss=loss), "model loss batch evaluate maximize"),
        "es.Episodes": (
            es.Episodes("CartPole-v1"),
            "__call__ policy evaluate frames close observation_space action_space",
        ),
        "es.Completions": (es.Completions(tokenizer), "__call__ generate"),
        "backprop_baseline.Trainer": (baseline, "step save load whole_model measurements lr rank workers"),
        "backprop_baseline.Trainer.step()": (baseline.step(batch()), "step loss bytes_sent seconds"),
        "backprop_baseline.LearnedOptimizer": (
            backprop_baseline.LearnedOptimizer(torch.nn.Linear(3, 1).parameters(), steps=2),
            "step",
        ),
    }
    for name in STRATEGIES:
        asking = "" if name == "ActivityES" else "ask tell"
        members[f"es.{name}"] = (getattr(es, name)(torch.nn.Linear(3, 1)), f"{_OF_ALL_STRATEGIES} {asking}")
    return members


def _returned_keys():
    trainer, report = _stepped(es.OpenES)
    baseline = backprop_baseline.Trainer(torch.nn.Linear(3, 1), loss)
    result = scipy.optimize.minimize(sphere, np.zeros(3), method=es.interop.scipy.method, options={"maxfev": 20})
    returned = {
        "es.Trainer.step().seconds": report.seconds,
        "es.Trainer.state_dict()": trainer.state_dict(),
        "es.Trainer.state_dict() with ActivityES": _stepped(es.ActivityES)[0].state_dict(),
        "es.ObservationNorm.state_dict()": es.ObservationNorm(3).state_dict(),
        "es.interop.scipy.method()": result,
        "backprop_baseline.Trainer.step().seconds": baseline.step(batch()).seconds,
        "backprop_baseline.Trainer.measurements()": baseline.measurements(),
    }
    for name in STRATEGIES:
        returned[f"es.{name}.state_dict()"] = _stepped(getattr(es, name))[0].strategy.state_dict()
    return {name: _keys(value) for name, value in returned.items()}


def _run_folder(main, out):
    flags = ["--model", "linear", "--steps", "1", "--validate-every", "1", "--device", "cpu", "--progress", "none"]
    with contextlib.redirect_stdout(None):
        assert main(["train", "digits", *flags, "--out", str(out)]) == 0
    return {
        "files": sorted(path.name for path in out.iterdir()),
        "summary.json": _keys(json.loads((out / "summary.json").read_text())),
        "metrics.jsonl": _keys(json.loads((out / "metrics.jsonl").read_text())),
    }


def describe(scratch):
    """`scratch` is an empty folder."""
    objects = public_objects()
    errors = {"es.InputError", "es.TrainingError"}
    signatures = {path: parameters(item) for path, item in objects.items() if path not in errors}
    members = {}
    for owner, (instance, names) in _documented_members().items():
        members[owner] = [name for name in names.split() if hasattr(instance, name)]
        for name in members[owner]:
            if inspect.ismethod(getattr(instance, name)):
                signatures[f"{owner}.{name}"] = parameters(getattr(instance, name))
    bases = {path: _foreign_bases(item) for path, item in objects.items() if inspect.isclass(item)}
    settings = {name: getattr(es, name)(torch.nn.Linear(3, 1)).settings() for name in STRATEGIES}
    return {
        "names": exported(),
        "bases": {path: names for path, names in bases.items() if names},
        "members": members,
        "parameters": signatures,
        "settings": {name: {key: repr(value) for key, value in own.items()} for name, own in settings.items()},
        "keys": _returned_keys(),
        "folders": {
            "es": _run_folder(es.cli.main, scratch / "es"),
            "backprop-baseline": _run_folder(backprop_baseline.cli.main, scratch / "baseline"),
        },
    }
