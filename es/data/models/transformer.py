"""SHIM es/data/models/__init__.py"""

# ruff: noqa
import sys

import es.data.models
from es.data.models import *

sys.modules[__name__] = sys.modules["es.data.models"]
