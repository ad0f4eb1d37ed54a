"""A task whose loader has workers. If STOP names a signal, its loss sends that to the process group."""

import multiprocessing
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import es


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.tensor([row / 12, torch.rand(()), np.random.random(), random.random()])


def loss(model, batch):
    if "STOP" in os.environ and (workers := multiprocessing.active_children()) and Path("run/checkpoints").exists():
        print(*(worker.pid for worker in workers), flush=True)
        os.killpg(0, getattr(signal, os.environ.pop("STOP")))
    return (model(batch) - 1).square()


def task():
    if "STOP" in os.environ:
        os.setpgid(0, 0)
    workers, context = int(os.environ["LOADERS"]), os.environ.get("CONTEXT")
    loader = DataLoader(Augmented(), 4, shuffle=True, num_workers=workers, multiprocessing_context=context)
    return es.Task(model=torch.nn.Linear(4, 1), loss=loss, data=loader)
