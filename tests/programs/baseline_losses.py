"""Unusual losses under every scheme, against a plain loop. Rank 0 prints a line of JSON for each pair.

In the end the loss raises on rank 1 alone.
"""

import copy
import json
import resource
import sys

import torch
import torch.nn.functional as F
from torch import nn

from backprop_baseline import Trainer
from es import InputError, TrainingError, unperturbed
from es.data.models import for_arrays, for_text
from es.distributed.mpi.transport import join

SCHEMES = {
    "ddp": {},
    "accumulated": {"microbatches": 2, "recompute": True},
    "powersgd": {"powersgd": 1},
    "local": {"local_steps": 1},
    **{name: {"parallel": name} for name in ("zero1", "zero2", "zero3", "pipeline", "tensor", "hybrid", "expert")},
}
group = join()
group.timeout = 60


def make_model(scheme):
    torch.manual_seed(0)
    if scheme == "hybrid":
        return for_arrays("cnn", (1, 8, 8), 10)
    return for_text(f"{'moe' if scheme == 'expert' else 'transformer'}:depth=2,width=8,heads=2,context=4")[0]


def make_batch(scheme, step):
    generator = torch.Generator().manual_seed(step)
    if scheme == "hybrid":
        x = torch.randn(8, 1, 8, 8, generator=generator)
        y = torch.randint(10, (8,), generator=generator)
    else:
        x = torch.randint(256, (8, 4), generator=generator)
        y = torch.randint(256, (8, 4), generator=generator)
    return {"x": x, "y": y, "rows": list(range(8))}


def entropy(logits, y):
    return F.cross_entropy(logits.flatten(0, -2), y.flatten())


def plain(model, batch):
    return entropy(model(batch["x"]), batch["y"])


def method(model, batch):
    return entropy(model.forward(batch["x"]), batch["y"])


def submodules(model, batch):
    """The first block of a transformer gets no gradient."""
    if batch["x"].is_floating_point():
        x = batch["x"]
        for layer in model:
            x = layer(x)
        return entropy(x, batch["y"])
    return entropy(model.head(model.blocks[1](model.enter(batch["x"]))), batch["y"])


def inner_layer(model, batch):
    x = model.enter(batch["x"])
    return plain(model, batch) + model.blocks[0].query_key_value(x).square().mean()


def penalty(model, batch):
    size = sum(parameter.square().sum() for parameter in model.parameters())
    return plain(model, batch) + 1e-3 * size


def padded(model, batch):
    y = batch["y"].clone()
    y[torch.tensor(batch["rows"]) < 3] = -100
    return entropy(model(batch["x"]), y)


def routed(model, batch):
    """Only the last worker's rows reach the head."""
    x = model.blocks(model.enter(batch["x"]))
    each = [model.head(x[i]).square().mean() if row > 5 else x[i].mean() for i, row in enumerate(batch["rows"])]
    return torch.stack(each)


def summed(model, batch):
    return model(batch["x"]).square().sum() * 1e-3


def denoising(model, batch):
    noise = torch.randint_like(batch["x"], 256)
    return entropy(model((batch["x"] + noise) % 256), noise)


def contrastive(model, batch):
    features = F.normalize(model(batch["x"]).flatten(1))
    return F.cross_entropy(features @ features.T, torch.arange(len(features)))


def padded_with_a_penalty(model, batch):
    return padded(model, batch) + model(batch["x"]).square().mean()


def sized(model, batch):
    return plain(model, batch) * torch.ones(8).dot(torch.tensor(batch["rows"]).float()) / 28


def weights(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


class Recurrent(nn.Module):
    """In torch's default layout. With a head of zeros, its first loss is the same for any input."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 4), nn.Linear(4, 4, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        self.seen += x.detach().flatten(0, -2).mean(0)
        return x


MIDDLES = {
    "time_first": Recurrent,
    "batch_norm": lambda: nn.BatchNorm1d(6),
    "running_mean": Averaging,
    "short_batch": nn.Tanh,
}


class Forked(nn.Module):
    """Each worker's rows take another branch."""

    def __init__(self, one, other):
        super().__init__()
        self.one, self.other = one, other

    def forward(self, x, chosen):
        return torch.cat([(self.other if head else self.one)(x[chosen == head]).mean(1) for head in chosen.unique()])


class Dropping(nn.ModuleList):
    """Both blocks are called, and one's result is left unused."""

    def forward(self, x, chosen):
        results = [block(x) for block in self]
        return torch.cat([results[head][chosen == head].mean(1) for head in chosen.unique()])


FORKS = {
    "like_blocks": lambda: Forked(nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4))),
    "unlike_depths": lambda: Forked(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), nn.Sequential(nn.Linear(4, 6))),
    "outside_blocks": lambda: Forked(nn.Linear(4, 2), nn.Linear(4, 6)),
    "within_a_block": lambda: nn.ModuleList([Forked(nn.Linear(4, 2), nn.Linear(4, 6))]),
    "unused_result": lambda: Dropping([nn.Linear(4, 2), nn.Linear(4, 6)]),
}


def forked(scheme, name):
    """The workers part only in the second step."""

    def loss(model, batch):
        return (model[0] if name == "within_a_block" else model)(*batch).square()

    torch.manual_seed(0)
    batches = [(torch.randn(8, 4), chosen) for chosen in (torch.arange(8) % 2, *[torch.arange(8) // 4] * 2)]
    return against_a_plain_loop(scheme, loss, FORKS[name](), batches)


def of_sequences(scheme, name):
    """Batches are [8, 6, 4], but for a short one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), MIDDLES[name](), nn.Linear(4, 4))
    sizes = (8, 7, 6, 8) if name == "short_batch" else (8, 8)
    batches = [{"x": torch.randn(size, 6, 4), "y": torch.randint(4, (size, 6))} for size in sizes]
    return against_a_plain_loop(scheme, plain, model, batches)


def against_a_plain_loop(scheme, loss, model, batches):
    alone = copy.deepcopy(model)
    trainer = Trainer(model, loss, optimizer="sgd", momentum=0, lr=0.3, **SCHEMES[scheme])
    gaps = []
    for batch in batches:
        reported = trainer.step(batch).loss
        alone.zero_grad()
        expected = loss(alone, batch).mean()
        expected.backward()
        torch.optim.SGD(alone.parameters(), 0.3).step()
        gaps.append(abs(reported - expected.item()))
    whole = trainer.whole_model()
    return whole and max(*gaps, (weights(whole) - weights(alone)).abs().max().item())


def one_tensor(scheme):
    """Under zero1, one worker has nothing to step."""
    torch.manual_seed(0)
    batches = [{"x": torch.randn(8, 4), "y": torch.randint(4, (8,))} for _ in range(2)]
    return against_a_plain_loop(scheme, plain, nn.Linear(4, 4, bias=False), batches)


def layer_drop(scheme):
    """The workers pick different blocks, even for the same rows."""
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    trainer = Trainer(model, lambda model, x: model[group.rank * trainer.steps](x).square(), **SCHEMES[scheme])
    trainer.step(torch.ones(8, 4))
    return outcome(trainer.step, torch.ones(8, 4))


def unused_decay(scheme):
    model = make_model(scheme)
    start = weights(model.blocks[0])
    optimizer = "sgd" if scheme == "zero1" else "adamw"
    trainer = Trainer(model, submodules, optimizer=optimizer, weight_decay=0.5, **SCHEMES[scheme])
    trainer.step(make_batch(scheme, 0))
    whole = trainer.whole_model()
    return whole and (weights(whole.blocks[0]) - start).abs().max().item()


def bad_gradient(scheme):
    """Its fourth batch has a NaN gradient in the last row alone."""

    def loss(model, batch):
        logits = model(batch["x"])
        vanishing = torch.tensor([batch["bad"] and row == 7 for row in batch["rows"]])
        return (logits.flatten(1)[:, 0] * ~vanishing).square().sqrt()

    trainer = Trainer(make_model(scheme), loss, **SCHEMES[scheme])
    for step in range(3):
        trainer.step(make_batch(scheme, step) | {"bad": False})
    before = copy.deepcopy(trainer.whole_model())
    messages = group.gather_values(outcome(trainer.step, make_batch(scheme, 3) | {"bad": True}))
    after = copy.deepcopy(trainer.whole_model())
    trainer.step(make_batch(scheme, 3) | {"bad": False})
    later = trainer.whole_model()
    return later and {
        "messages": messages,
        "kept": torch.equal(weights(before), weights(after)),
        "goes on": bool(weights(later).isfinite().all()) and not torch.equal(weights(later), weights(after)),
    }


def full_disk():
    trainer = Trainer(make_model("zero3"), plain, parallel="zero3")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if group.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    message = outcome(trainer.save, sys.argv[1])
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return group.gather_values(message)


def self_play(scheme):
    model = make_model(scheme)
    unperturbed(model)
    return outcome(lambda: Trainer(model, plain, **SCHEMES[scheme]))


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (InputError, TrainingError, OSError) as error:
        return str(error)


def run(scheme, name):
    if name in ("bad_gradient", "unused_decay", "self_play", "one_tensor", "layer_drop"):
        return globals()[name](scheme)
    if name == "full_disk":
        return full_disk()
    if name in FORKS:
        return forked(scheme, name)
    if name in MIDDLES:
        return outcome(of_sequences, scheme, name)
    batches = [make_batch(scheme, step) for step in range(2)]  # PowerSGD compresses from the third.
    return outcome(against_a_plain_loop, scheme, globals()[name], make_model(scheme), batches)


def fails_on_rank_1(model, batch):
    if group.rank == 1:
        raise KeyError("only on rank 1")
    return plain(model, batch)


for case in json.loads(sys.argv[2]):
    result = run(*case.split())
    if group.rank == 0:
        print(json.dumps({case: result}), flush=True)
Trainer(make_model("ddp"), fails_on_rank_1).step(make_batch("ddp", 0))
