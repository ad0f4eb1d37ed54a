"""SHIM es/distributed/swarm/round.py"""

# ruff: noqa
import sys

import es.distributed.swarm.round
from es.distributed.swarm.round import *

sys.modules[__name__] = sys.modules["es.distributed.swarm.round"]
