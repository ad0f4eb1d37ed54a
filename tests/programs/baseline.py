"""Trains each case under mpirun and alone. Rank 0 prints a line of JSON for each.

Arguments: a folder, the cases as JSON, and optionally the device.
"""

import json
import sys
import tempfile
import traceback

import torch
import torch.nn.functional as F

from backprop_baseline import Trainer
from backprop_baseline.communication import ComputedTraffic
from es import InputError
from es.data.builtin import next_byte_loss
from es.data.models import for_arrays, for_text
from es.distributed.mpi.transport import join

STEPS = 4
DEVICE = sys.argv[3] if len(sys.argv) > 3 else "cpu"
group = join()
group.timeout = 60
torch.backends.cudnn.allow_tf32 = False


def make(spec, **options):
    torch.manual_seed(0)
    if spec.startswith(("transformer", "moe")):
        return Trainer(for_text(f"{spec},width=16,context=6")[0].to(DEVICE), next_byte_loss, **options)
    model = for_arrays(spec, (1, 8, 8), 10).to(DEVICE)
    return Trainer(model, lambda model, b: F.cross_entropy(model(b[0]), b[1]), **options)


def batch(spec, step, rows=16):
    generator = torch.Generator().manual_seed(step)
    if spec.startswith(("transformer", "moe")):
        return torch.randint(256, (rows, 7), generator=generator).to(DEVICE)
    x = torch.randn(rows, 1, 8, 8, generator=generator).to(DEVICE)
    return x, x.flatten(1)[:, :10].argmax(1)


def train(trainer, spec, steps, rows=16):
    return [trainer.step(batch(spec, step, rows)) for step in range(trainer.steps, steps)]


def weights(trainer):
    model = trainer.whole_model()
    return None if model is None else torch.cat([p.detach().flatten() for p in model.parameters()])


def against_one_process(spec, options):
    """Half-way, the run also passes through a checkpoint: into this scheme, and into one process."""
    shared = {"optimizer": "sgd", "lr": 0.3, "clip": options.pop("clip", None), "weight_decay": 0.1}
    if "optimizer" in options:
        shared |= {"optimizer": options.pop("optimizer"), "lr": 0.005}
    folder = group.from_first(lambda: tempfile.mkdtemp(dir=sys.argv[1]).encode()).decode()
    first, second = (make(spec, **shared, **options) for _ in range(2))
    train(first, spec, STEPS // 2)
    first.save(folder)
    reports = train(first, spec, STEPS)
    second.load(folder)
    train(second, spec, STEPS)
    found, facts = [weights(first), weights(second)], first.measurements()
    with ComputedTraffic() as computed:
        first.step(batch(spec, STEPS))
    if group.rank:
        return None
    alone, resumed = make(spec, comm="local", **shared), make(spec, comm="local", **shared)
    start, loss = weights(alone), train(alone, spec, STEPS)[-1].loss
    resumed.load(folder)
    train(resumed, spec, STEPS)
    gaps = [float((other - weights(alone)).abs().max()) for other in (*found, weights(resumed))]
    moved, sent = float((weights(alone) - start).abs().max()), [reports[-1].bytes_sent, computed.bytes]
    return {"gaps": gaps, "moved": moved, "loss_gap": abs(loss - reports[-1].loss), "sent": sent, **facts}


def resumes(spec, options):
    """How far AdamW ends from the unbroken run, after a checkpoint half-way."""
    folder = group.from_first(lambda: tempfile.mkdtemp(dir=sys.argv[1]).encode()).decode()
    first, second = (make(spec, lr=0.01, **options) for _ in range(2))
    train(first, spec, STEPS // 2)
    first.save(folder)
    train(first, spec, STEPS)
    second.load(folder)
    train(second, spec, STEPS)
    unbroken, resumed = weights(first), weights(second)
    return None if group.rank else {"gap": float((unbroken - resumed).abs().max())}


def converges(spec, options):
    trainer = make(spec, **{"lr": 0.01} | options)
    reports = train(trainer, spec, 120, rows=64)
    trainer.whole_model()
    return {"losses": [reports[0].loss, reports[-1].loss], "sent": sum(r.bytes_sent for r in reports[-8:]) / 8}


def refusal(spec, options):
    rows = options.pop("rows", 16)
    try:
        make(spec, **options).prepare(batch(spec, 0, rows))
    except InputError as error:
        return group.gather(str(error).encode() + b"\n").decode().splitlines()
    return None


for name, (check, spec, options) in json.loads(sys.argv[2]).items():
    try:
        result = globals()[check](spec, options)
    except Exception:  # The other cases still run, if all workers have failed alike.
        result = {"error": traceback.format_exc()}
        print(f"{name}, on worker {group.rank}: {result['error']}", file=sys.stderr, flush=True)
    if group.rank == 0:
        print(json.dumps({name: result}), flush=True)
torch.distributed.destroy_process_group()
