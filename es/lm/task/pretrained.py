"""SHIM es/lm/task/base.py"""

# ruff: noqa
import sys

import es.lm.task.base
from es.lm.task.base import *

sys.modules[__name__] = sys.modules["es.lm.task.base"]
