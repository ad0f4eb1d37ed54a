"""SHIM es/evaluation/compile/compiler.py"""

# ruff: noqa
import sys

import es.evaluation.compile.compiler
from es.evaluation.compile.compiler import *

sys.modules[__name__] = sys.modules["es.evaluation.compile.compiler"]
