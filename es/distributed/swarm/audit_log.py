"""SHIM es/distributed/swarm/audit.py"""

# ruff: noqa
import sys

import es.distributed.swarm.audit
from es.distributed.swarm.audit import *

sys.modules[__name__] = sys.modules["es.distributed.swarm.audit"]
