"""`es join`: lend this machine to a run that another hosts."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from es.core.errors import InputError
from es.core.readers import integer, number
from es.core.settings import is_reference
from es.distributed.swarm.invitation import Invitation
from es.run import command_line
from es.run.config import ES

if TYPE_CHECKING:
    from es.distributed.swarm.messages import Welcome


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("invitation", metavar="INVITATION", help="its file, or the line in it")
    parser.add_argument(
        "--data", metavar="PATH", action="append", help="your copy of a file, folder or FILE.py:NAME of the run"
    )
    parser.add_argument("--package", metavar="NAME", action="append", help="let the run use this package's environment")
    parser.add_argument("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--threads", metavar="N", help="by default the run's, if there are as many cores")
    parser.add_argument("--name", help="by which you are credited; by default a random one")
    parser.add_argument("--timeout", metavar="S", help="how long a host that is lost is dialled again")


def run(flags: argparse.Namespace) -> int:
    invitation = Invitation.read(flags.invitation)
    own = [Path(text).expanduser() for text in flags.data or []]
    if bare := [path for path in own if path.suffix == ".py"]:
        raise InputError(f"say what the run may use from {bare[0]}: write --data {bare[0]}:NAME, once for each name")
    files = (Path(str(path).rpartition(":")[0]) if is_reference(path.name) else path for path in own)
    if missing := [path for path in files if not path.exists()]:
        raise InputError(f"there is no file or folder {missing[0]}")
    threads = None if flags.threads is None else integer(1, 4096)("--threads", flags.threads)
    timeout = None if flags.timeout is None else number()("--timeout", flags.timeout)

    command_line.import_torch()
    from es.distributed.worker import own_cores, pick_device
    from es.run.evolution import make_strategy
    from es.run.hosting import on_arrival
    from es.run.loop import Run
    from es.run.volunteering import PATIENCE, serve

    pick_device(flags.device, 0)

    def build(welcome: Welcome) -> Any:
        if welcome.task is None:
            raise InputError("the host is a script, and not es train: join it with es.volunteer, in a script like it")
        config = on_arrival(welcome.task.settings, own, flags.package or [])
        config |= {"device": flags.device, "threads": threads or min(config.get("threads", 1), own_cores())}
        run = Run(command_line.Request(ES, config, progress="lines"), "local")
        task = run.task.task
        if run.task.data_checksum != welcome.task.data_checksum:
            raise InputError("these data are not the run's: get the host's own files, and name them with --data")
        strategy, _ = make_strategy(run.config, task.model, task.maximize)
        print(f"helping {invitation.address} with {run.name!r}: {run.task.about}", file=sys.stderr, flush=True)
        return strategy, task.loss, run.batch

    chunks = serve(invitation, build, flags.name, timeout or PATIENCE)
    print(f"the run has ended: this machine evaluated {chunks:,} chunks")
    return 0
