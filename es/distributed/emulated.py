"""Delete this once es/cli/forecast.py imports from the new places."""

from es.distributed.collective import EmulatedTransport as EmulatedTransport  # ALIAS
from es.distributed.teams import EmulatedTeam as EmulatedTeam  # ALIAS
