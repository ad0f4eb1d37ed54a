"""SHIM es/rl/rollouts.py"""

# ruff: noqa
import sys

import es.rl.rollouts
from es.rl.rollouts import *

sys.modules[__name__] = sys.modules["es.rl.rollouts"]
