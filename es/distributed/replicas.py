"""SHIM es/distributed/worker.py"""

# ruff: noqa
import sys

import es.distributed.worker
from es.distributed.worker import *

sys.modules[__name__] = sys.modules["es.distributed.worker"]
