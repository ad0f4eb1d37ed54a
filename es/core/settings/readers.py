"""SHIM es/core/readers.py"""

# ruff: noqa
import sys

import es.core.readers
from es.core.readers import *

sys.modules[__name__] = sys.modules["es.core.readers"]
