"""SHIM es/evaluation/precision.py"""

# ruff: noqa
import sys

import es.evaluation.precision
from es.evaluation.precision import *

sys.modules[__name__] = sys.modules["es.evaluation.precision"]
