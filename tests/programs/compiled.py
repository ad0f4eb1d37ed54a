"""Compiled training on all ranks, and on each rank alone. The traced graph runs, so that no rank waits for Inductor."""

import json

import torch
import torch._inductor.config

import es
from es.core.batches import fingerprint

torch._inductor.config.cpp.cxx = ("no-such-compiler",)


def train(comm):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    trainer = es.Trainer(es.OpenES(model, population=10), lambda m, x: m(x) ** 2, comm=comm, chunk_size=4, compile=True)
    for rows in (4, 4, 5, 4):
        trainer.step(torch.randn(rows, 6))
    return [fingerprint(model.state_dict()), trainer.state_dict()["graphs"]]


print(json.dumps({"together": train(None), "alone": train("local")}) + "\n", end="", flush=True)
