"""SHIM es/core/protocols.py"""

# ruff: noqa
import sys

import es.core.protocols
from es.core.protocols import *

sys.modules[__name__] = sys.modules["es.core.protocols"]
