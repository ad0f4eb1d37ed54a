"""SHIM es/distributed/mpi/launch.py"""

# ruff: noqa
import sys

import es.distributed.mpi.launch
from es.distributed.mpi.launch import *

sys.modules[__name__] = sys.modules["es.distributed.mpi.launch"]
