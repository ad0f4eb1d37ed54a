"""Ways to compute the losses of a chunk of members."""

from __future__ import annotations

from es.evaluation.backends.function import FunctionBackend
from es.evaluation.backends.graph.backend import GraphBackend
from es.evaluation.backends.reference import ReferenceBackend
from es.evaluation.backends.vmap.backend import VmapBackend
from es.protocols import Backend

# Of those that suit a loss, the first that batches is tried, and the first that does not is the fallback.
BACKENDS: list[type[Backend]] = [GraphBackend, VmapBackend, FunctionBackend, ReferenceBackend]
