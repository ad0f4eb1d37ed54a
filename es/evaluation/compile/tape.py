"""SHIM es/evaluation/compile/recorder.py"""

# ruff: noqa
import sys

import es.evaluation.compile.recorder
from es.evaluation.compile.recorder import *

sys.modules[__name__] = sys.modules["es.evaluation.compile.recorder"]
