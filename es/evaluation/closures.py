"""SHIM es/evaluation/compile/guards.py"""

# ruff: noqa
import sys

import es.evaluation.compile.guards
from es.evaluation.compile.guards import *

sys.modules[__name__] = sys.modules["es.evaluation.compile.guards"]
