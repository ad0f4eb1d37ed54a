"""SHIM es/lm/task/task.py"""

# ruff: noqa
import sys

import es.lm.task.task
from es.lm.task.task import *

sys.modules[__name__] = sys.modules["es.lm.task.task"]
