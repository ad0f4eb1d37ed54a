"""Which precision a run gets on a GPU, if it asks for none."""

from pathlib import Path

import numpy as np
import pytest
import torch

from es.data.task import LoadedTask, Task
from es.run.command_line import Request
from es.run.config import ES
from es.run.loop import Run
from tests.support import mlp

MINE = """
import es, torch
task = es.Task(model=torch.nn.Linear(1, 1), loss=lambda model, batch: model.weight.sum())
"""


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"task": "fit:Sequential"}, "float32"),
        ({"task": "mine.py:task"}, "float32"),
        ({"task": "values.npz"}, "float32"),
        ({"task": "gym:Pendulum-v1"}, "float32"),
        ({"task": "classes.npz"}, "bfloat16"),
        ({"task": "words.txt"}, "bfloat16"),
    ],
)
def test_only_logits_of_our_own_models_are_rounded(given, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez("values.npz", x=x, y=100 + 3 * x[:, 0])
    np.savez("classes.npz", x=x, y=x[:, 0] > 0)
    Path("words.txt").write_text("some words " * 2000)
    Path("mine.py").write_text(MINE)
    built = LoadedTask(Task(model=mlp(), loss=lambda model, _: 0.0), "") if given["task"].startswith("fit:") else None
    loaded = Run(Request(ES, ES.resolve(given | {"device": "cpu"})), made=built)
    assert loaded.config["precision"] == "float32"
    loaded.task.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert loaded._usual_precision() == expected
