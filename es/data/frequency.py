"""SHIM es/data/task.py"""

# ruff: noqa
import sys

import es.data.task
from es.data.task import *

sys.modules[__name__] = sys.modules["es.data.task"]
