"""Seedwise: evolution strategies for PyTorch, to train on simulators, rewards and losses that have no gradient."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from es.core.errors import InputError, TrainingError
from es.distributed.mpi.environment import abort_on_uncaught_errors as _abort_on_uncaught_errors
from es.distributed.mpi.environment import is_launched as _is_launched

if TYPE_CHECKING:
    from es.activity.strategy import ActivityES
    from es.core.members import member_numbers
    from es.core.observations import ObservationNorm
    from es.core.protocols import Objective
    from es.core.space.unperturbed import unperturbed
    from es.core.space.variables import Choice, Float, Int
    from es.data.task import Task
    from es.distributed.swarm.transport import Swarm
    from es.lm.completions import Completions
    from es.rl.episodes import Episodes
    from es.run.fit import fit
    from es.run.saved import load_policy, load_pretrained
    from es.run.volunteering import volunteer
    from es.search.minimizer import minimize
    from es.strategies.ars import ARS
    from es.strategies.cmaes import CMAES
    from es.strategies.compact_ga import CompactGA
    from es.strategies.gaussian import GaussianStrategy
    from es.strategies.lmmaes import LMMAES
    from es.strategies.openes import OpenES
    from es.strategies.pgpe import PGPE
    from es.strategies.sepcmaes import SepCMAES
    from es.strategies.snes import SNES
    from es.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "ARS",
    "CMAES",
    "LMMAES",
    "PGPE",
    "SNES",
    "ActivityES",
    "Choice",
    "CompactGA",
    "Completions",
    "Episodes",
    "Float",
    "GaussianStrategy",
    "InputError",
    "Int",
    "Objective",
    "ObservationNorm",
    "OpenES",
    "SepCMAES",
    "Swarm",
    "Task",
    "Trainer",
    "TrainingError",
    "fit",
    "load_policy",
    "load_pretrained",
    "member_numbers",
    "minimize",
    "unperturbed",
    "volunteer",
]

# Imported on first use, so that `es --help` and the process that starts mpirun need not wait for torch.
_HOMES = {
    "ARS": "strategies.ars",
    "ActivityES": "activity.strategy",
    "CMAES": "strategies.cmaes",
    "Choice": "core.space.variables",
    "CompactGA": "strategies.compact_ga",
    "Completions": "lm.completions",
    "Episodes": "rl.episodes",
    "Float": "core.space.variables",
    "GaussianStrategy": "strategies.gaussian",
    "Int": "core.space.variables",
    "Objective": "core.protocols",
    "LMMAES": "strategies.lmmaes",
    "ObservationNorm": "core.observations",
    "OpenES": "strategies.openes",
    "PGPE": "strategies.pgpe",
    "SNES": "strategies.snes",
    "SepCMAES": "strategies.sepcmaes",
    "Swarm": "distributed.swarm.transport",
    "Task": "data.task",
    "Trainer": "trainer",
    "fit": "run.fit",
    "load_policy": "run.saved",
    "load_pretrained": "run.saved",
    "member_numbers": "core.members",
    "minimize": "search.minimizer",
    "unperturbed": "core.space.unperturbed",
    "volunteer": "run.volunteering",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'es' has no attribute {name!r}")
        return getattr(importlib.import_module(f"es.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


if _is_launched():  # A rank may fail before it has made its Trainer, while the others wait in theirs.
    _abort_on_uncaught_errors()
