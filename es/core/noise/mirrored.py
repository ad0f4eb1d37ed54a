"""SHIM es/core/mirrored.py"""

# ruff: noqa
import sys

import es.core.mirrored
from es.core.mirrored import *

sys.modules[__name__] = sys.modules["es.core.mirrored"]
