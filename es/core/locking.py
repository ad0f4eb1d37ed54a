"""SHIM es/core/files.py"""

# ruff: noqa
import sys

import es.core.files
from es.core.files import *

sys.modules[__name__] = sys.modules["es.core.files"]
