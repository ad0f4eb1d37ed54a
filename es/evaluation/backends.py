"""Ways to compute the losses of a chunk of members."""

from __future__ import annotations

from es.evaluation.calls import Backend
from es.evaluation.compile.backend import GraphBackend
from es.evaluation.function import FunctionBackend
from es.evaluation.reference import ReferenceBackend
from es.evaluation.vmap.backend import VmapBackend

# Of those that suit a loss, the first that batches is tried, and the first that does not is the fallback.
BACKENDS: list[type[Backend]] = [GraphBackend, VmapBackend, FunctionBackend, ReferenceBackend]
