"""The engines, by the name that a strategy gives in its attribute `engine`."""

from __future__ import annotations

from typing import Any

from es.activity.engine import ActivityEngine
from es.evaluation.engine import PopulationEngine
from es.evaluation.racing import RaceEngine

# Each is an `Engine`, made from (strategy, caller).
ENGINES: dict[str, Any] = {
    "population": PopulationEngine,
    "race": RaceEngine,
    "probes": ActivityEngine,
}
