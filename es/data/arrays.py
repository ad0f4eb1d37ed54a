"""SHIM es/data/datasets.py"""

# ruff: noqa
import sys

import es.data.datasets
from es.data.datasets import *

sys.modules[__name__] = sys.modules["es.data.datasets"]
