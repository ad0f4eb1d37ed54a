"""`es train --listen`: the host's learner, and the run's config on its way to a volunteer."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from es.core import journal
from es.core.errors import InputError
from es.core.settings import Table, from_table, is_reference, with_paths, without
from es.distributed.swarm.messages import HostedTask
from es.distributed.swarm.transport import SwarmTransport
from es.run import command_line
from es.run.config import ES
from es.run.evolution import EsLearner
from es.run.kinds import GYM, PROMPTS, kind_of
from es.run.loop import Run
from es.run.manifest import AUDIT, BEST, HOSTING, INVITATION, JOURNAL

_OF_THE_MACHINE = ("listen", "advertise", "workers", "device", "tensorboard", "timeout", "share_update", "audit")
_STAND_IN = re.compile(r"/file-\d+/[^/]*")  # for a path


def host(request: command_line.Request) -> int:
    """Train with a door for volunteers. Returns the exit status."""
    config = request.config
    swarm = SwarmTransport(config["listen"], config.get("advertise"), request.out and request.out / INVITATION)
    status = None
    try:
        run = Run(request, swarm)
        status = command_line.train(run, HostingLearner(run, swarm))
    finally:
        swarm.close(has_ended=status == 0)
    return status


class HostingLearner(EsLearner):
    files = HOSTING

    def __init__(self, run: Run, swarm: SwarmTransport) -> None:
        super().__init__(run)
        self._swarm = swarm

    def credits(self) -> dict[str, Any]:
        return self._swarm.peers.saved_credits()

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        super().restore(state, folder)
        self._swarm.peers.restore_credits(super().credits())

    def begin(self, folder: Path, is_fresh: bool) -> None:
        run, server = self.run, self._swarm.server
        entries, _ = journal.following(folder / JOURNAL, 0)
        server.open(folder / INVITATION, is_fresh)
        hosted = HostedTask(to_travel(run.config), run.task.data_checksum)
        with_frozen = run.task.pretrained is None
        self._log = self._swarm.begin(folder / AUDIT, run.batch, [folder / BEST], hosted, with_frozen, entries)
        print(f"volunteers can dial {server.address}: es join {folder / INVITATION}", file=sys.stderr, flush=True)

    def sound_steps(self, is_last: bool) -> int | None:
        return self._log.sound_steps(is_last)

    def revisit(self, step: int) -> None:
        self._log.revisit(step)

    def end(self) -> None:
        self._swarm.close(has_ended=True)


def to_travel(config: Table) -> Table:
    """The config with no path of the host's in it."""
    paths: dict[str, str] = {}

    def stand_in(path: str) -> str:
        return paths.setdefault(path, f"/file-{len(paths)}/{Path(path).name}")

    return with_paths(without(config, *_OF_THE_MACHINE), ES.settings, stand_in)


def on_arrival(table: Table, own: Sequence[Path], packages: Sequence[str]) -> Table:
    """With the volunteer's `own` files and FILE.py:NAME in place of the host's. Only those and `packages` are used."""
    config = without(_read(table), *_OF_THE_MACHINE)
    needed: dict[str, None] = {}

    def note(path: str) -> str:
        if not _STAND_IN.fullmatch(path):
            raise InputError("the host names a file of this machine's, which no Seedwise does: do not trust it")
        needed[path] = None
        return path

    with_paths(config, ES.settings, note)
    kind, model = kind_of(config), config.get("model", "")
    if kind is PROMPTS and model not in needed and os.path.lexists(model):
        raise InputError(f"the run's model {model!r} is also the name of a file here: join from another folder")
    package, colon, _ = config["task"].removeprefix("gym:").partition(":")
    if kind is GYM and colon and not is_reference(config["task"]) and package not in packages:
        raise InputError(f"the run's environment is in the package {package!r}: to let it run here, add --package")
    return _read(with_paths(config, ES.settings, _matched(list(needed), own).__getitem__))


def _read(table: Table) -> Table:
    """This makes every path absolute, so one that the host has left relative is then seen as well."""
    return from_table(table, ES.settings, Path("/"))


def _matched(needed: list[str], own: Sequence[Path]) -> dict[str, str]:
    """By name, in order. What is then left is matched by its suffix, or else as a folder.

    Code is matched only with a FILE.py:NAME, so the host never chooses what is called.
    """
    left, copies = list(own), {}
    tests: list[Callable[[Path, Path], bool]] = [
        lambda theirs, ours: theirs.name == ours.name,
        lambda theirs, ours: theirs.suffix.lower() == ours.suffix.lower() and not ours.is_dir(),
        lambda theirs, ours: is_reference(theirs.name) and is_reference(ours.name),
        lambda theirs, ours: not is_reference(theirs.name) and ours.is_dir(),
    ]
    for fits in tests:
        for path in needed:
            if path not in copies and (copy := next((ours for ours in left if fits(Path(path), ours)), None)):
                copies[path] = str(copy.resolve())
                left.remove(copy)
    if missing := [repr(Path(path).name) for path in needed if path not in copies]:
        raise InputError(f"the run reads {' and '.join(missing)}: name your own copy with --data, once for each")
    if left:
        raise InputError(f"the run reads nothing like {left[0]}: drop that --data")
    return copies
