"""SHIM es/distributed/collective.py"""

# ruff: noqa
import sys

import es.distributed.collective
from es.distributed.collective import *

sys.modules[__name__] = sys.modules["es.distributed.collective"]
