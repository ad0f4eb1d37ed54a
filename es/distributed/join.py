"""SHIM es/distributed/mpi/transport.py"""

# ruff: noqa
import sys

import es.distributed.mpi.transport
from es.distributed.mpi.transport import *

sys.modules[__name__] = sys.modules["es.distributed.mpi.transport"]
