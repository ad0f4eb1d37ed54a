"""`es train`: train a model without gradients, and write a run folder."""

from __future__ import annotations

import argparse

from es.core.errors import InputError
from es.distributed.mpi.environment import launcher_size
from es.distributed.swarm.transport import SwarmTransport
from es.run import command_line
from es.run.kinds import with_task_settings
from es.run.places import INVITATION
from es.run.presets import with_defaults
from es.run.settings import OFF, EsSettings

HELP = command_line.TRAIN_HELP


def add_flags(parser: argparse.ArgumentParser) -> None:
    command_line.add_train_flags(parser, with_task_settings(EsSettings))


def run(flags: argparse.Namespace) -> int:
    request = command_line.train_request(flags, with_task_settings(EsSettings), with_defaults)
    settings = request.settings
    if settings.listen in (None, OFF):
        if settings.advertise is not None and settings.listen is None:
            raise InputError("--advertise is the address of a run that has --listen: add that")
        if request.needs_launch:
            return command_line.launch_train("es", request, flags.arguments, survive=True)
        return _train(request, None)

    if request.needs_launch or (launcher_size() or 1) > 1:
        raise InputError("a run with --listen has one worker of its own: give --workers 1, and es join for the rest")
    swarm = SwarmTransport(str(settings.listen), settings.advertise, request.out and request.out / INVITATION)
    status = None
    try:
        status = _train(request, swarm)
    finally:
        swarm.close(has_ended=status == 0)
    return status


def _train(request: command_line.Request[EsSettings], swarm: SwarmTransport | None) -> int:
    command_line.import_torch()
    from es.run.evolution import EsLearner
    from es.run.job import Job
    from es.run.setup import set_up

    job = Job(request, swarm)
    trainer = set_up(job)
    if swarm is None:
        return job.run(EsLearner(trainer, job.task, job.settings))
    from es.cli.hosting import HostingLearner

    return job.run(HostingLearner(trainer, job.task, job.settings, swarm))
