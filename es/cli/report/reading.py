"""SHIM es/run/results.py"""

# ruff: noqa
import sys

import es.run.results
from es.run.results import *

sys.modules[__name__] = sys.modules["es.run.results"]
