"""A task whose loaders have workers. STOP names a moment at which every process gets SIGTERM, or is "kill"."""

import multiprocessing
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import es


def strike(moment):
    """Once, when the run has begun. The signal comes from outside, as a scheduler's does."""
    if os.environ.get("STOP") == moment and Path("run/checkpoints").exists():
        try:
            Path("struck").touch(exist_ok=False)
        except FileExistsError:
            return
        workers = [worker.pid for worker in multiprocessing.active_children()]
        if moment == "kill":
            print(*workers, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        job = [os.getpid(), *(workers or [int(os.environ["RUN"])])]
        subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *map(str, job)], check=True, timeout=60)


class Augmented(Dataset):
    moment = "batch"

    def __len__(self):
        return 12

    def __getitem__(self, row):
        strike(self.moment)
        return torch.tensor([row / 12, torch.rand(()), np.random.random(), random.random()])


class HeldOut(Augmented):
    moment = "validation"


class Streamed(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, range(12))


def loss(model, batch):
    if multiprocessing.active_children():
        strike("step")
        strike("kill")
    return (model(batch) - 1).square()


def task(data=Augmented):
    options = {"num_workers": int(os.environ["LOADERS"]), "multiprocessing_context": os.environ.get("CONTEXT")}
    loader = DataLoader(data(), 4, shuffle=data is Augmented, **options)
    validation = DataLoader(HeldOut(), 4, **options) if "STOP" in os.environ else None
    return es.Task(model=torch.nn.Linear(4, 1), loss=loss, data=loader, validation=validation)


def streamed():
    return task(Streamed)
