"""`es train`: train a model without gradients, and write a run folder."""

from __future__ import annotations

import argparse

from es.core.errors import InputError
from es.distributed.mpi.environment import launcher_size
from es.run import command_line
from es.run.config import ES
from es.run.settings import OFF, SwarmSettings

_EXAMPLES = """examples:
  es train gym:CartPole-v1 --target 475
  es train houses.csv --label price --workers 4 --seconds 60
  es train questions.jsonl --model NAME_OR_FOLDER --reward judge.py:score"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    command_line.add_train_flags(parser, ES, _EXAMPLES)


def run(flags: argparse.Namespace) -> int:
    request = command_line.train_request(flags, ES)
    swarm = SwarmSettings.of(request.config)
    if swarm.advertise is not None and swarm.listen is None:
        raise InputError("--advertise is the address of a run that has --listen: add that")
    is_host = swarm.listen not in (None, OFF)
    if is_host and (request.needs_launch or (launcher_size() or 1) > 1):
        raise InputError("a run with --listen has one worker of its own: give --workers 1, and es join for the rest")
    if request.needs_launch:
        return command_line.launch_train(request, flags.arguments, survive=True)

    command_line.import_torch()
    from es.run.evolution import EsLearner
    from es.run.hosting import host
    from es.run.loop import Run

    if is_host:
        return host(request)
    run = Run(request)
    return command_line.train(run, EsLearner(run))
