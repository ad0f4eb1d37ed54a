"""SHIM es/data/models/transformer.py"""

# ruff: noqa
import sys

import es.data.models.transformer
from es.data.models.transformer import *

sys.modules[__name__] = sys.modules["es.data.models.transformer"]
