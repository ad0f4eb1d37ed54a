"""A user's script, with a fault of choice. Each rank prints one line of JSON."""

import argparse
import hashlib
import json
import os
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("fault", nargs="?")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--folder")
parser.add_argument("--min-chunks", type=int)
parser.add_argument("--activity", nargs="?", const="local")
options = parser.parse_args()
fault = options.fault
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", 0)))
if fault == "scalar cpu" and rank == 1:
    os.environ["ATEN_CPU_CAPABILITY"] = "default"

import torch  # noqa: E402 - it reads the variable above
import torch.nn.functional as F  # noqa: E402

import es  # noqa: E402

comm = "local" if fault == "local" else None
if fault in ("pairs", "raises before the trainer"):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD.Split(rank // 2)
if fault == "raises before the trainer" and rank == 1:
    raise KeyError("the user's own fault")


def loss(model, batch):
    x, y, step = batch
    if step == 3 and (fault == "all raise" or (fault == "one raises" and rank == 1)):
        raise KeyError("the user's own fault")
    if step == 3 and fault == "one raises" and rank == 0:
        time.sleep(600)
    value = F.cross_entropy(model(x), y, reduction="none" if options.activity else "mean")
    return value.item() if step == 3 and fault == "late item" else value


torch.manual_seed(rank if fault == "unseeded model" else 0)
nn = torch.nn
width = 65 if fault == "other shapes" and rank == 1 else 64
model = nn.Sequential(nn.Linear(40, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(), nn.Linear(width, 3))
seed = {"pairs": rank // 2, "local": rank}.get(fault, 0)
strategy = es.OpenES(model, population=10, weight_decay=0.01, shaping="zscore", seed=seed)
if options.activity:
    from es.activity import scores as team

    team._TILE["cpu"], team._LEAST_WORK = 16, 0  # so that even these small hops are shared
    strategy = es.ActivityES(model, probes=8, estimator=options.activity, optimizer="muon")
trainer = es.Trainer(
    strategy, loss, comm=comm, chunk_size=2 if options.activity else None, min_chunks=options.min_chunks
)
if options.folder and os.path.exists(options.folder):  # noqa: PTH110
    trainer.load(options.folder)

for step in range(strategy.generation, options.steps):
    if step == 3 and rank == 0 and fault == "killed":
        os.kill(os.getpid(), 9)
    if step == 3 and rank == 1:
        if fault == "one exits":
            sys.exit(0)
        if fault == "other lr":
            strategy.lr = 1.0
        if fault == "drift":
            model[0].bias.data[0] += 1e-3
    odd = fault == "unseeded batches" and rank == 1
    x = torch.randint(-9, 9, (16 + 500 * odd, 40), generator=torch.Generator().manual_seed(step)) / 4
    report = trainer.step((x, x[:, :3].argmax(1), step))

if options.folder and trainer.rank == 0:
    trainer.save(options.folder)
result = {
    "weights": hashlib.sha256(strategy.mean.numpy().tobytes()).hexdigest(),
    "loss": report.loss,
    "bytes": report.bytes_sent,
    "rank": rank,
    "workers": trainer.workers,
    "cpu": torch.backends.cpu.get_cpu_capability(),
}
os.write(1, json.dumps(result).encode() + b"\n")
