"""SHIM es/core/members.py"""

# ruff: noqa
import sys

import es.core.members
from es.core.members import *

sys.modules[__name__] = sys.modules["es.core.members"]
