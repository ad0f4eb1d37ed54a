"""SHIM es/core/space/domains.py"""

# ruff: noqa
import sys

import es.core.space.domains
from es.core.space.domains import *

sys.modules[__name__] = sys.modules["es.core.space.domains"]
