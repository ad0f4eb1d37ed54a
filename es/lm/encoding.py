"""SHIM es/lm/prompts.py"""

# ruff: noqa
import sys

import es.lm.prompts
from es.lm.prompts import *

sys.modules[__name__] = sys.modules["es.lm.prompts"]
