"""SHIM es/distributed/mpi/environment.py"""

# ruff: noqa
import sys

import es.distributed.mpi.environment
from es.distributed.mpi.environment import *

sys.modules[__name__] = sys.modules["es.distributed.mpi.environment"]
