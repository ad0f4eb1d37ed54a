"""SHIM es/lm/models.py"""

# ruff: noqa
import sys

import es.lm.models
from es.lm.models import *

sys.modules[__name__] = sys.modules["es.lm.models"]
