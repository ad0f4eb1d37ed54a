"""SHIM es/lm/prefix_cache.py"""

# ruff: noqa
import sys

import es.lm.prefix_cache
from es.lm.prefix_cache import *

sys.modules[__name__] = sys.modules["es.lm.prefix_cache"]
