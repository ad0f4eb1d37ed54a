"""Seedwise: evolution strategies for PyTorch, to train on simulators, rewards and losses that have no gradient."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from es.core.errors import InputError as InputError
from es.core.errors import TrainingError as TrainingError
from es.distributed.mpi.environment import abort_on_uncaught_errors as _abort_on_uncaught_errors
from es.distributed.mpi.environment import is_launched as _is_launched

if TYPE_CHECKING:
    from es.activity.strategy import ActivityES as ActivityES
    from es.core.members import member_numbers as member_numbers
    from es.core.members import unperturbed as unperturbed
    from es.core.observations import ObservationNorm as ObservationNorm
    from es.core.protocols import Objective as Objective
    from es.core.space.variables import Choice as Choice
    from es.core.space.variables import Float as Float
    from es.core.space.variables import Int as Int
    from es.data.task import Task as Task
    from es.distributed.swarm.transport import Swarm as Swarm
    from es.evaluation.unrolled import Unrolled as Unrolled
    from es.lm.completions import Completions as Completions
    from es.rl.rollouts import Episodes as Episodes
    from es.rl.simulators import Rollout as Rollout
    from es.run.fit import fit as fit
    from es.run.volunteering import volunteer as volunteer
    from es.run.weights import load_policy as load_policy
    from es.run.weights import load_pretrained as load_pretrained
    from es.search.evaluator import Evaluator as Evaluator
    from es.search.minimizer import minimize as minimize
    from es.strategies.ars import ARS as ARS
    from es.strategies.cmaes import CMAES as CMAES
    from es.strategies.compact_ga import CompactGA as CompactGA
    from es.strategies.gaussian import GaussianStrategy as GaussianStrategy
    from es.strategies.lmmaes import LMMAES as LMMAES
    from es.strategies.mocmaes import MOCMAES as MOCMAES
    from es.strategies.openes import OpenES as OpenES
    from es.strategies.pgpe import PGPE as PGPE
    from es.strategies.sepcmaes import SepCMAES as SepCMAES
    from es.strategies.snes import SNES as SNES
    from es.trainer import Trainer as Trainer

__version__ = "0.2.0"

# These are imported on first use, so that `es --help` and the process that starts mpirun need not wait for torch.
_MODULES = {
    "activity.strategy": ["ActivityES"],
    "core.members": ["member_numbers", "unperturbed"],
    "core.observations": ["ObservationNorm"],
    "core.protocols": ["Objective"],
    "core.space.variables": ["Choice", "Float", "Int"],
    "data.task": ["Task"],
    "distributed.swarm.transport": ["Swarm"],
    "evaluation.unrolled": ["Unrolled"],
    "lm.completions": ["Completions"],
    "rl.rollouts": ["Episodes"],
    "rl.simulators": ["Rollout"],
    "run.fit": ["fit"],
    "run.weights": ["load_policy", "load_pretrained"],
    "run.volunteering": ["volunteer"],
    "search.evaluator": ["Evaluator"],
    "search.minimizer": ["minimize"],
    "strategies.ars": ["ARS"],
    "strategies.cmaes": ["CMAES"],
    "strategies.compact_ga": ["CompactGA"],
    "strategies.gaussian": ["GaussianStrategy"],
    "strategies.lmmaes": ["LMMAES"],
    "strategies.mocmaes": ["MOCMAES"],
    "strategies.openes": ["OpenES"],
    "strategies.pgpe": ["PGPE"],
    "strategies.sepcmaes": ["SepCMAES"],
    "strategies.snes": ["SNES"],
    "trainer": ["Trainer"],
}
_HOMES = {name: f"es.{module}" for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:  # A type checker takes the names above as the public ones.
    __all__ = sorted([*_HOMES, "InputError", "TrainingError"])

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'es' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__


if _is_launched():  # A rank may fail before it has made its Trainer, while the others wait in theirs.
    _abort_on_uncaught_errors()
