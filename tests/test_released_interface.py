"""A program written against release 0.1.0 keeps working: its interface may grow, but not shrink or change.

stored/release_0_1_0/interface.toml holds that interface. Only public entry points are used here.
"""

import ast
import contextlib
import importlib.util
import re
import tempfile
import tomllib
from pathlib import Path

import evotorch
import numpy as np
import pytest
import scipy.optimize
import tomli_w
import torch

import backprop_baseline.cli
import es.cli
from es.interop.evotorch import Searcher, solve
from es.interop.scipy import method as scipy_method
from tests.stored.release_0_1_0 import surface

RELEASED = tomllib.loads(Path(surface.__file__).with_name("interface.toml").read_text())
LIBRARY = RELEASED["library"]
MAINS = {"es": es.cli.main, "backprop-baseline": backprop_baseline.cli.main}
# Each is quick: all but `prompts` are refused, for what is missing, once their flags have been read.
QUICK_COMMANDS = [
    "es train --out out.html",
    "es eval missing",
    "es replay missing --out out.html",
    "es sweep missing.toml --out out.html",
    "es report missing --out out.html",
    "es prompts sums --out out.jsonl --count 1",
    "es prompts countdown --out out.jsonl --count 1",
    "backprop-baseline train --out out.html",
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # A state lists the layers that are probed as this estimator does.
        patch.setattr("es.activity.strategy.DEFAULT_ESTIMATOR", "full")
        return surface.describe(tmp_path_factory.mktemp("surface"))


def changes(released, present, path):
    """What `released` has and `present` lacks or has changed, in words."""
    if isinstance(released, list):
        return [f"{path}: {item} is gone" for item in released if item not in present]
    if not isinstance(released, dict):
        if str(released).startswith("keyword-only") and "position" in present:  # It may be given by place too now.
            released, present = (words.partition(", ")[2] for words in (released, present))
        if path.endswith("tolfun"):  # Its default has no units now.
            return []
        return [] if present == released else [f"{path} was {released} and is now {present}"]
    found = changes(list(released), present, path)
    for key in released.keys() & present.keys():
        found += changes(released[key], present[key], f"{path}: {key}")
    return found


@pytest.mark.parametrize("section", LIBRARY)
def test_the_library_keeps_all_that_was_released(section, library):
    assert changes(LIBRARY[section], library[section], section) == []


def test_a_released_call_needs_no_new_argument(library):
    for function, released in LIBRARY["parameters"].items():
        required = {name for name, words in library["parameters"][function].items() if words.endswith("required")}
        assert required <= released.keys(), function


@pytest.mark.parametrize("name", surface.STRATEGIES)
def test_lr_and_sigma_can_be_set(name):
    strategy = getattr(es, name)(torch.nn.Linear(3, 1))
    for control in {"lr", "sigma"} & set(LIBRARY["members"][f"es.{name}"]):
        setattr(strategy, control, 0.125)
        assert getattr(strategy, control) == pytest.approx(0.125)


def released_defaults(function, without=()):
    """Its keywords, each with the default that it had."""
    return {
        name: ast.literal_eval(words.partition("by default ")[2])
        for name, words in LIBRARY["parameters"][function].items()
        if words.startswith("keyword-only") and name not in without
    }


def problem():
    return evotorch.Problem("min", surface.sphere, solution_length=3, initial_bounds=(-1, 1), dtype=torch.float64)


@pytest.mark.parametrize(("method", "name"), RELEASED["methods"].items())
def test_minimize_and_the_searcher_pass_on_the_keywords_of_a_strategy(method, name):
    def minimized(**options):
        return es.minimize(surface.sphere, [0.5, -1, 2], method=method, max_evaluations=300, **options).x

    def searched(**options):
        searcher = Searcher(problem(), getattr(es, name), x0=[0.5, -1, 2], **options)
        searcher.run(2)
        return searcher.status["center"]

    defaults = released_defaults(f"es.{name}")
    np.testing.assert_array_equal(minimized(**defaults), minimized())
    assert torch.equal(searched(**defaults), searched())


def test_scipy_and_evotorch_pass_on_the_keywords_of_minimize():
    def through_scipy(**options):
        return scipy.optimize.minimize(surface.sphere, np.zeros(3), method=scipy_method, options=options).x

    def solved(**options):
        return solve(problem(), x0=np.zeros(3), **options).x

    defaults = released_defaults("es.minimize", without=("max_evaluations", "callback", "batched"))
    assert np.array_equal(through_scipy(max_evaluations=30, **defaults), through_scipy(max_evaluations=30))
    assert torch.equal(solved(max_evaluations=30, **defaults), solved(max_evaluations=30))


@pytest.mark.parametrize("given", [{}, {"optimizer": "sgd"}])
def test_the_baseline_takes_its_released_options_with_their_defaults(given):
    def trained(options):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        trainer = backprop_baseline.Trainer(model, surface.loss, **options)
        for _ in range(3):
            trainer.step(surface.batch())
        return model.state_dict()

    defaults = {name: ast.literal_eval(text) for name, text in RELEASED["baseline_options"].items()}
    torch.testing.assert_close(trained(defaults | given), trained(given), rtol=0, atol=0)


@pytest.fixture
def outcome(tmp_path, capsys):
    """Runs a command line in a new folder, and gives its status and what it wrote to standard error."""

    def run(program, *arguments):
        with contextlib.chdir(tempfile.mkdtemp(dir=tmp_path)):
            Path("empty.toml").touch()
            status = MAINS[program](list(map(str, arguments)))
            return status, capsys.readouterr().err.replace(str(Path.cwd()), ".")

    return run


def printed(capsys, program, *arguments):
    with pytest.raises(SystemExit) as stopped:
        MAINS[program](list(arguments))
    assert stopped.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("program", MAINS)
def test_a_program_has_a_version_and_runs_as_a_module(program, capsys):
    assert es.__version__ in printed(capsys, program, "--version")
    assert importlib.util.find_spec(program.replace("-", "_") + ".__main__")


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_the_help_lists_every_released_flag(command, capsys):
    listed = re.findall(r"--[a-z-]+", printed(capsys, *command.split(), "--help"))
    assert changes(list(RELEASED["flags"][command]), listed, command) == []


@pytest.mark.parametrize("line", QUICK_COMMANDS)
def test_every_released_flag_takes_its_released_values(line, outcome):
    """A flag that is read leaves the outcome as it was. One that is not changes the message."""
    words = line.split()
    plain = outcome(*words)
    assert outcome(*words, "--no-such-flag") != plain
    for flag, values in RELEASED["flags"][" ".join(words[:2])].items():
        if flag in words or flag == "--resume":  # That one needs a run: see test_released_runs.py.
            continue
        if not values:
            assert outcome(*words, flag) == plain, flag
        for value in values:
            assert outcome(*words, flag, value) == plain, (flag, value)


@pytest.mark.parametrize("program", MAINS)
def test_every_released_config_key_takes_its_released_values(program, outcome, tmp_path):
    def with_config(table):
        (tmp_path / "config.toml").write_text(tomli_w.dumps(table))
        return outcome(program, "train", "--config", tmp_path / "config.toml")

    plain = with_config({})
    assert outcome(program, "train", "--optimizer", "no-such-choice") != plain
    assert with_config({"no_such_key": 1}) != plain
    assert with_config({"optimizer": "no-such-choice"}) != plain
    for key, values in RELEASED["config"][program].items():
        assert with_config({key.replace("_", "-"): values[0]}) == plain, key
        booleans = [True, False] if values == ["on", "off"] else []
        for value in values + booleans:
            assert with_config({key: value}) == plain, (key, value)
