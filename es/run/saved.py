"""SHIM es/run/weights.py"""

# ruff: noqa
import sys

import es.run.weights
from es.run.weights import *

sys.modules[__name__] = sys.modules["es.run.weights"]
