"""SHIM es/strategies/cmaes.py"""

# ruff: noqa
import sys

import es.strategies.cmaes
from es.strategies.cmaes import *

sys.modules[__name__] = sys.modules["es.strategies.cmaes"]
