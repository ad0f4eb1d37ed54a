"""SHIM es/search/loop.py"""

# ruff: noqa
import sys

import es.search.loop
from es.search.loop import *

sys.modules[__name__] = sys.modules["es.search.loop"]
