"""Wrote release_0_1_0/interface.toml. Like write.py, it must run on that release."""

import argparse
import contextlib
import dataclasses
import functools
import tempfile
from pathlib import Path
from unittest import mock

import tomli_w
from es.commands.settings import SETTINGS
from es.runs import command_line, config
from release_0_1_0 import surface
from write import STORED, check_release

import backprop_baseline.cli
import es.cli
from backprop_baseline.options import Options
from es.strategies.methods import METHODS

HEADING = """# The public interface of release 0.1.0, from ../write_interface.py. Later versions may only add to it.
# A flag or a config key lists its choices, or else one value that it takes. A flag with no values is a switch.

"""
PROGRAMS = {
    "es": (es.cli.main, SETTINGS),
    "backprop-baseline": (backprop_baseline.cli.main, backprop_baseline.cli.SETTINGS),
}
SAMPLES = {
    "--model": ["mlp"],
    "--device": ["auto", "cpu"],
    "--reward": ["exact", "countdown", "mine.py:reward"],
    "--freeze": ["*.bias"],
    "--launcher": ["mpirun -n {workers}"],
    "--config": ["empty.toml"],
    "--out": ["out.html"],
    "--data": ["data"],
    "--record": ["episode.gif"],
    "--optimizer-weights": ["mine.safetensors"],
}


def parsers(main):
    """By command."""
    with mock.patch.object(command_line, "parse", side_effect=SystemExit) as parse, contextlib.suppress(SystemExit):
        main([])
    return parse.call_args.args[1].choices


def values(action, setting):
    if action.nargs == 0:
        return []
    if action.choices:
        return list(action.choices)
    if setting and isinstance(setting.read, functools.partial):
        return list(setting.read.keywords["choices"])
    if setting and setting.read is config.switch:
        return ["on", "off"]
    number = 2 if action.metavar in ("N", "N,N", "B", "RANK") else 0.5
    return SAMPLES.get(action.option_strings[0], [number])


def flags(parser, settings):
    by_name = {setting.name: setting for setting in settings}
    options = [action for action in parser._actions if not isinstance(action, argparse._HelpAction)]
    return {
        action.option_strings[0]: values(action, by_name.get(action.dest))
        for action in options
        if action.option_strings
    }


def describe_commands():
    commands = {}
    keys = {}
    for program, (main, settings) in PROGRAMS.items():
        for name, parser in parsers(main).items():
            commands[f"{program} {name}"] = flags(parser, settings)
        train = commands[f"{program} train"]
        keys[program] = {setting.name: train[setting.flag] for setting in settings if setting.name != "task"}
    return {"flags": commands, "config": keys}


if __name__ == "__main__":
    check_release()
    with tempfile.TemporaryDirectory() as scratch:
        library = surface.describe(Path(scratch))
    interface = {
        "methods": METHODS,
        "baseline_options": {field.name: repr(field.default) for field in dataclasses.fields(Options)},
        **describe_commands(),
        "library": library,
    }
    (STORED / "interface.toml").write_text(HEADING + tomli_w.dumps(interface))
