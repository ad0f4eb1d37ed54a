"""The experiments use the source's internals and are too slow to run here, so each is at least imported."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# These libraries are slow to import, or only `make experiments` installs them, so a mock stands in for each.
PROGRAM = """
import importlib, sys
from unittest import mock

for name in '''
    cocoex matplotlib matplotlib.pyplot matplotlib.ticker peft sklearn sklearn.datasets transformers
    evotorch evotorch.algorithms evotorch.algorithms.functional evotorch.neuroevolution evotorch.neuroevolution.net
    evox.algorithms.so.es_variants.virtual_lora_es evox.problems.neuroevolution.virtual_lora_problem evox.workflows
'''.split():
    sys.modules[name] = mock.MagicMock()
for name in sys.argv[1:]:
    print(importlib.import_module(name).__name__)
"""


def test_every_experiment_finds_the_names_that_it_imports():
    names = sorted(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("experiments/**/*.py"))
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "experiments.methods.brightness" in done.stdout.split()
