"""Seedwise: train PyTorch models without gradients, on workers that exchange only seeds and scalar returns."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from es.cluster.mpi.environment import is_launched as _is_launched
from es.cluster.mpi.failure import abort_on_uncaught_errors as _abort_on_uncaught_errors
from es.errors import InputError, TrainingError

if TYPE_CHECKING:
    from es.activity.strategy import ActivityES
    from es.cluster.swarm.transport import Swarm
    from es.exporting import load_policy
    from es.fitting import fit
    from es.members import member_numbers
    from es.minimizer import minimize
    from es.objectives.gym.episodes import Episodes
    from es.objectives.language.completions import Completions
    from es.observations import ObservationNorm
    from es.protocols import Objective
    from es.space.unperturbed import unperturbed
    from es.space.variables import Choice, Float, Int
    from es.store.pretrained import load_pretrained
    from es.strategies.ars import ARS
    from es.strategies.cmaes import CMAES
    from es.strategies.compact_ga import CompactGA
    from es.strategies.gaussian import GaussianStrategy
    from es.strategies.lmmaes import LMMAES
    from es.strategies.openes import OpenES
    from es.strategies.pgpe import PGPE
    from es.strategies.sepcmaes import SepCMAES
    from es.strategies.snes import SNES
    from es.tasks.task import Task
    from es.trainer import Trainer
    from es.volunteering import volunteer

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
    "Choice": "space.variables",
    "CompactGA": "strategies.compact_ga",
    "Completions": "objectives.language.completions",
    "Episodes": "objectives.gym.episodes",
    "Float": "space.variables",
    "GaussianStrategy": "strategies.gaussian",
    "Int": "space.variables",
    "Objective": "protocols",
    "LMMAES": "strategies.lmmaes",
    "ObservationNorm": "observations",
    "OpenES": "strategies.openes",
    "PGPE": "strategies.pgpe",
    "SNES": "strategies.snes",
    "SepCMAES": "strategies.sepcmaes",
    "Swarm": "cluster.swarm.transport",
    "Task": "tasks.task",
    "Trainer": "trainer",
    "fit": "fitting",
    "load_policy": "exporting",
    "load_pretrained": "store.pretrained",
    "member_numbers": "members",
    "minimize": "minimizer",
    "unperturbed": "space.unperturbed",
    "volunteer": "volunteering",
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
