"""The commands in an installation that has none of the extras."""

from tests.processes import python

OF_EXTRAS = """
    bitsandbytes cryptography evotorch gymnasium math_verify mpi4py msgspec openpyxl optuna peft pyarrow tensorboard
    transformers websockets
"""
INVITATION = f"seedwise://{'0' * 32}@127.0.0.1:1/{'0' * 64}"
PROGRAM = f"""
import sys
sys.modules.update(dict.fromkeys({OF_EXTRAS!r}.split()))
from es.cli import main

train = ["train", "digits", "--model=linear", "--steps=1"]
commands = [[*train, "--out=run"], ["eval", "run"], ["replay", "run", "--out=again"]]
commands += [[*train, "--listen=127.0.0.1:0"], ["join", {INVITATION!r}]]
print([main(command) for command in commands])
"""


def test_only_a_command_that_needs_an_extra_asks_for_it(tmp_path):
    result = python("-c", PROGRAM, cwd=tmp_path)
    assert result.stdout.endswith("[0, 0, 0, 2, 2]\n"), result.stderr
    assert result.stderr.count("install the extra seedwise[swarm]") == 2
