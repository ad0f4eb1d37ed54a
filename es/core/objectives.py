"""SHIM es/core/scopes.py"""

# ruff: noqa
import sys

import es.core.scopes
from es.core.scopes import *

sys.modules[__name__] = sys.modules["es.core.scopes"]
