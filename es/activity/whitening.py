"""SHIM es/activity/strategy.py"""

# ruff: noqa
import sys

import es.activity.strategy
from es.activity.strategy import *

sys.modules[__name__] = sys.modules["es.activity.strategy"]
