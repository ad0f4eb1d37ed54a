"""SHIM es/core/objectives.py"""

# ruff: noqa
import sys

import es.core.objectives
from es.core.objectives import *

sys.modules[__name__] = sys.modules["es.core.objectives"]
