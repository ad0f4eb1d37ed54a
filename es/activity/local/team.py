"""SHIM es/activity/scores.py"""

# ruff: noqa
import sys

import es.activity.scores
from es.activity.scores import *

sys.modules[__name__] = sys.modules["es.activity.scores"]
