"""SHIM es/distributed/transport.py"""

# ruff: noqa
import sys

import es.distributed.transport
from es.distributed.transport import *

sys.modules[__name__] = sys.modules["es.distributed.transport"]
