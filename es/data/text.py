"""SHIM es/data/builtin.py"""

# ruff: noqa
import sys

import es.data.builtin
from es.data.builtin import *

sys.modules[__name__] = sys.modules["es.data.builtin"]
