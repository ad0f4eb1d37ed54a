"""SHIM es/evaluation/vmap/backend.py"""

# ruff: noqa
import sys

import es.evaluation.vmap.backend
from es.evaluation.vmap.backend import *

sys.modules[__name__] = sys.modules["es.evaluation.vmap.backend"]
