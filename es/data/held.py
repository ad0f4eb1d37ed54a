"""SHIM es/data/user.py"""

# ruff: noqa
import sys

import es.data.user
from es.data.user import *

sys.modules[__name__] = sys.modules["es.data.user"]
