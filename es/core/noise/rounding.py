"""SHIM es/core/hardware.py"""

# ruff: noqa
import sys

import es.core.hardware
from es.core.hardware import *

sys.modules[__name__] = sys.modules["es.core.hardware"]
