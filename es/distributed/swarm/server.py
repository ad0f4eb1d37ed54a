"""SHIM es/distributed/swarm/network.py"""

# ruff: noqa
import sys

import es.distributed.swarm.network
from es.distributed.swarm.network import *

sys.modules[__name__] = sys.modules["es.distributed.swarm.network"]
