"""SHIM es/evaluation/evaluator.py"""

# ruff: noqa
import sys

import es.evaluation.evaluator
from es.evaluation.evaluator import *

sys.modules[__name__] = sys.modules["es.evaluation.evaluator"]
