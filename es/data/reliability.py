"""SHIM es/data/supervised.py"""

# ruff: noqa
import sys

import es.data.supervised
from es.data.supervised import *

sys.modules[__name__] = sys.modules["es.data.supervised"]
