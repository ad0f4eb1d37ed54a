"""SHIM es/evaluation/vmap/rules/products.py"""

# ruff: noqa
import sys

import es.evaluation.vmap.rules.products
from es.evaluation.vmap.rules.products import *

sys.modules[__name__] = sys.modules["es.evaluation.vmap.rules.products"]
