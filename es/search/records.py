"""SHIM es/search/folder.py"""

# ruff: noqa
import sys

import es.search.folder
from es.search.folder import *

sys.modules[__name__] = sys.modules["es.search.folder"]
