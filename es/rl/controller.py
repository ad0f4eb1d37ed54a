"""SHIM es/rl/safety.py"""

# ruff: noqa
import sys

import es.rl.safety
from es.rl.safety import *

sys.modules[__name__] = sys.modules["es.rl.safety"]
