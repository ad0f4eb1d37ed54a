"""SHIM es/search/minimizer.py"""

# ruff: noqa
import sys

import es.search.minimizer
from es.search.minimizer import *

sys.modules[__name__] = sys.modules["es.search.minimizer"]
