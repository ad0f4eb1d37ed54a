"""A rank of an MPI job on a GPU, real or pretend. It prints one line of JSON."""

import json
import os
from contextlib import nullcontext

import torch

from tests.gpu.flows import FLOWS
from tests.gpu.pretend import CUDA, pretending
from tests.gpu.traffic import traffic_of

with nullcontext() if torch.cuda.is_available() else pretending():
    trainer, batch = FLOWS["adam"].start(CUDA, chunks=2)
    assert trainer.workers == 2
    *_, traffic = (traffic_of(trainer.step, batch) for _ in range(3))
    os.write(1, json.dumps({"mean": trainer.strategy.mean.tolist(), "waits": traffic.waits.total()}).encode() + b"\n")
