"""SHIM es/core/space/parameters.py"""

# ruff: noqa
import sys

import es.core.space.parameters
from es.core.space.parameters import *

sys.modules[__name__] = sys.modules["es.core.space.parameters"]
