"""SHIM es/evaluation/vmap/batched.py"""

# ruff: noqa
import sys

import es.evaluation.vmap.batched
from es.evaluation.vmap.batched import *

sys.modules[__name__] = sys.modules["es.evaluation.vmap.batched"]
