"""SHIM es/strategies/optimizers.py"""

# ruff: noqa
import sys

import es.strategies.optimizers
from es.strategies.optimizers import *

sys.modules[__name__] = sys.modules["es.strategies.optimizers"]
