"""Shared updates, as a user's script. Each rank prints one line of JSON: what each case gave, shared and alone."""

import contextlib
import copy
import gc
import hashlib
import json
import os
import pickle
import resource
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

import es
from es.core import checkpoint, journal
from es.distributed import teams
from es.strategies import optimizers

hazard = sys.argv[1] if len(sys.argv) > 1 else ""
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")))
CASES = {
    "adam": (torch.float32, {"weight_decay": 0.1}),
    "dense sgd": (torch.float64, {"noise": "dense", "optimizer": "sgd", "weight_decay": 0.1, "decay_to": "start"}),
    "masters": (torch.bfloat16, {"rank": 2, "baseline": "leave-one-out"}),
    "rounded": (torch.bfloat16, {"masters": False}),
    "torch": (torch.float32, {"optimizer": lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True, foreach=True)}),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(43, 37, padding_idx=41)
        self.layers = nn.Sequential(nn.Linear(37, 37), nn.Tanh(), nn.Linear(37, 37))
        self.back = nn.Parameter(self.layers[0].weight.detach().T)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, tokens):
        return self.layers(self.embed(tokens)) @ self.back * self.gain


def gloo(store, place, count, timeout):
    """It stands in for NCCL."""
    options = torch.distributed.ProcessGroupGloo._Options()
    options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return torch.distributed.ProcessGroupGloo(store, place, count, options)


def digest(trainer):
    return hashlib.sha256(checkpoint.encode(trainer.strategy.state_dict())).hexdigest()[:12]


def train(dtype, options, **sharing):
    torch.manual_seed(0)
    strategy = es.OpenES(Model().to(dtype), population=12, **options)
    trainer = es.Trainer(strategy, lambda model, x: model(x).float().square(), chunk_size=2, **sharing)
    tokens = torch.arange(43)
    for _ in range(3):
        report = trainer.step(tokens)
    saved = trainer.state_dict()
    population = strategy.ask()
    strategy.tell(population, trainer.evaluate(population, tokens))  # This update is each worker's own.
    trainer.step(tokens)
    digests = [digest(trainer)]
    trainer.load_state_dict(saved)
    for _ in range(3):
        trainer.step(tokens)
    assert len(pickle.dumps(copy.deepcopy(strategy.state_dict()))) < 200_000
    return {"digests": [*digests, digest(trainer)], "bytes": report.bytes_sent, "workers": trainer.workers}


def by_default():
    """Whether each trainer has a team, and whether it ends with the bits of one worker."""
    from mpi4py import MPI

    def trained(width, options=(), comm=None, advance=es.Trainer.step, times=4, **sharing):
        torch.manual_seed(0)
        strategy = es.OpenES(nn.Linear(1024, width), population=4, **dict(options))
        trainer = es.Trainer(strategy, lambda model, x: model(x).square(), comm=comm, chunk_size=2, **sharing)
        for _ in range(times):
            advance(trainer, torch.ones(1, 1024))
        return trainer

    def check(name, width=512, options=(), **how):
        trainer = trained(width, options, **how)
        results[name] = [trainer.engine.team is not None, digest(trainer) == digest(trained(width, options, "local"))]

    def one_tells_and_saves(trainer, batch):
        if rank == 0 and trainer.strategy.generation == 1:
            population = trainer.strategy.ask()
            trainer.strategy.tell(population, trainer.evaluate(population, batch))
        else:
            trainer.step(batch)
        if rank == 1:
            trainer.state_dict()

    def redo(trainer, batch):
        if not entries:
            trained(
                512,
                comm="local",
                advance=lambda alone, x: (alone.step(x), entries.append(journal.to_line(alone.entry()))),
            )
        time.sleep(0.01 * rank)
        trainer.redo(journal.from_line(entries[trainer.strategy.generation]))

    def going_back(trainer, batch):
        """By one generation and by two, so to either half of the memory. The last rank comes late to each step."""
        states = []
        for back in (0, 0, 1, 0, 2, 0):
            states.append(trainer.state_dict())
            if back:
                trainer.load_state_dict(states[-1 - back])
            time.sleep(0.01 * (rank == 2))
            trainer.step(batch)

    def with_another(trainer, batch):
        """The strategy goes on from the memory of a trainer that is gone, and copies of it stay as they were."""
        es.Trainer(trainer.strategy, lambda model, x: model(x).square(), chunk_size=2).step(batch)
        gc.collect()
        trainer.step(batch)
        before = digest(trainer)
        copies = [copy.deepcopy(trainer.strategy), pickle.loads(pickle.dumps(trainer.strategy))]
        for _ in range(2):
            trainer.step(batch)
        assert {digest(SimpleNamespace(strategy=one)) for one in copies} == {before}

    def interrupted(trainer, batch):
        """One rank misses an update. Its state is still whole after the others have made theirs."""
        trainer.step(batch)
        saved, before = trainer.state_dict(), digest(trainer)
        tell = mock.Mock(side_effect=KeyboardInterrupt) if rank == 1 else trainer.strategy.tell
        with mock.patch.object(trainer.strategy, "tell", tell), contextlib.suppress(KeyboardInterrupt):
            trainer.step(batch)
        MPI.COMM_WORLD.Barrier()
        assert (digest(trainer) == before) == (rank == 1)
        trainer.load_state_dict(saved)
        for _ in range(3):
            trainer.step(batch)

    results, entries, teams._LATE_SECONDS = {}, [], 0
    check("large")
    check("one tells", advance=one_tells_and_saves)
    check("redone", advance=redo)
    for advance in (going_back, with_another, interrupted):
        check(advance.__name__, advance=advance, times=1)
    check("a part of the world", comm=MPI.COMM_WORLD.Split(rank // 2))
    check("small", 500)
    check("small, asked for", 8, share_update=True)
    check("refused", share_update=False)
    check("muon", options={"optimizer": "muon"})
    with mock.patch.object(socket, "gethostname", return_value=f"host-{rank // 2}"):
        check("one is alone on its host")
    with mock.patch.object(teams, "_FOLDER", Path("/dev/shm/missing") if rank else teams._FOLDER):
        check("no shared memory")
    with mock.patch.object(teams, "_memory_limit", return_value=2**50 if rank else 2**20):
        check("little memory")
    with mock.patch.object(os, "posix_fallocate", side_effect=os.posix_fallocate if rank else OSError(28, "")):
        check("no room after all")
    gc.collect()
    results["maps left"] = Path("/proc/self/maps").read_text().count("/dev/shm/seedwise")
    os.write(1, json.dumps({"rank": rank, "results": results}).encode() + b"\n")


def count_rows_and_maybe_die(self, gradient, *others, **named):
    """The worker that is killed has by then written a part of its rows."""
    global computed
    result = steps(self, gradient, *others, **named)
    computed += gradient.numel()
    if hazard[-1:] == str(rank) and self._powers[0] < 0.85 and is_sharing:
        time.sleep(600 if "stalled" in hazard else 0)
        os.kill(os.getpid(), 9)
    return result


if hazard == "default":
    by_default()
    sys.exit()

steps, optimizers.Adam._steps = optimizers.Adam._steps, count_rows_and_maybe_die
if "hosts" in hazard:
    socket.gethostname = lambda: f"host-{rank // 2}"
if "devices" in hazard:
    teams.MemoryTeam = lambda transport, *_: teams.DeviceTeam(transport, torch.device("cpu"))
    teams._nccl = gloo
if hazard == "no room":
    es.OpenES.bytes_to_share = lambda _: 2**30
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))

results, timeout = {}, 3 if "stalled" in hazard else None
for name in ["adam"] if "killed" in hazard else CASES:
    computed, is_sharing = 0, False
    alone = train(*CASES[name], comm="local")
    whole, computed, is_sharing = computed, 0, True
    results[name] = train(*CASES[name], share_update=True, timeout=timeout) | {
        "alone": alone["digests"],
        "part": computed / (whole or 1),
    }
os.write(1, json.dumps({"rank": rank, "results": results}).encode() + b"\n")
