"""SHIM es/evaluation/vmap/rules/layers.py"""

# ruff: noqa
import sys

import es.evaluation.vmap.rules.layers
from es.evaluation.vmap.rules.layers import *

sys.modules[__name__] = sys.modules["es.evaluation.vmap.rules.layers"]
