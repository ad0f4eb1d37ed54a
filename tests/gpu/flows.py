"""The ways to run a generation that are tested on a GPU. A new one joins with a row in `FLOWS`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import es
from es.core.batches import to_device
from es.data.models import for_arrays, for_text
from experiments.simulators import pendulum_reset, pendulum_step
from tests.support import classification, probe

CPU = torch.device("cpu")


def layers(depth):
    hidden = [nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*hidden, nn.Linear(6, 3))


def errors(model, batch):
    return F.cross_entropy(model(batch[0].to(next(model.parameters()).dtype)).float(), batch[1], reduction="none")


# A problem gives a model of some depth, a loss and a batch.
def mlp(depth):
    return layers(depth), errors, classification()


def named(depth):
    return (
        layers(depth),
        lambda model, batch: {"loss": (loss := errors(model, batch)), "worst": loss.max()},
        classification(),
    )


def unrolled(depth):
    def advance(model, state, batch):
        return errors(model, (batch[0] + state, batch[1])), state / 2 + model(batch[0]).mean()

    return layers(depth), es.Unrolled(lambda: torch.zeros(()), advance, horizon=8, truncation=2), classification()


def wide(depth):
    """Large enough for the paths that only pay on a CPU."""
    model = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, 6), layers(depth))
    return model, errors, classification(rows=32)


def halves(depth):
    return layers(depth).bfloat16(), errors, classification()


def unbatchable(depth):
    def loss(model, batch):
        with torch.enable_grad():
            return errors(model, batch)

    return layers(depth), loss, classification()


def built_in(name, depth):
    batch = torch.randn(4, 1, 8, 8), torch.randint(3, (4,))
    return for_arrays(f"{name},depth={depth}", (1, 8, 8), 3), errors, batch


def text(depth):
    return for_text(f"transformer:width=8,depth={depth}")[0], probe, torch.randint(256, (2, 9))


def normed(depth):
    blocks = [nn.Sequential(nn.ConvTranspose1d(2, 2, 2), nn.BatchNorm1d(2)) for _ in range(depth)]
    return nn.Sequential(*blocks), probe, torch.randn(4, 2, 5)


def recurrent(depth):
    return nn.LSTM(3, 4, depth), probe, torch.randn(3, 2, 3)


def vector(depth):
    return torch.ones(5 * depth), lambda x, target: (x - target).square().sum(), torch.randn(5 * depth)


def language(depth, lora=False, **options):
    from tests.lm.test_compile_language import ROWS, completions, llama  # It skips if transformers is missing.

    model = llama(depth)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return model, completions(**options), ROWS[:4]


def control(depth, is_built_in=True):
    pytest.importorskip("gymnasium")
    episodes = es.Episodes("Pendulum-v1", max_steps=5)
    own = nn.Sequential(es.ObservationNorm(3), nn.Linear(3, 6), layers(depth), nn.Linear(3, 1))
    return episodes.policy(f"mlp:depth={depth}") if is_built_in else own, episodes, None


def simulator(depth):
    policy = nn.Sequential(nn.Linear(3, 6), layers(depth), nn.Linear(3, 1))
    return policy, es.Rollout(pendulum_reset, pendulum_step, horizon=34), None


@dataclass
class Flow:
    """Counts are pairs: the most waits, and the most uploads, in a generation."""

    problem: Callable
    strategy: Callable
    traffic: tuple[int, int] = (2, 2)
    growth: tuple[int, int] | None = (0, 0)  # with one more block in the model, and one more chunk
    options: dict = field(default_factory=dict)  # of the `Trainer`
    rounding: float = 1e-3  # of a loss
    notice: str | None = None  # a part of the only one that the user may get

    def start(self, device, depth=1, chunks=1):
        """A trainer, and its batch."""
        torch.manual_seed(0)
        subject, loss, batch = self.problem(depth)
        trainer = es.Trainer(self.strategy(subject.to(device)), loss, chunk_size=8 // chunks, **self.options)
        return trainer, to_device(batch, device)


def eight(kind, **options):
    return partial(kind, population=8, **options)


OPENES = eight(es.OpenES, weight_decay=0.1)
TUNING = eight(es.OpenES, maximize=True)
ARS = eight(es.ARS, maximize=True)
PROBES = partial(es.ActivityES, probes=8)
CNN, PATCHES = partial(built_in, "cnn:width=4"), partial(built_in, "transformer:width=8")
WRITING, LIKELIHOOD = partial(language, max_new_tokens=3), partial(language, objective="likelihood")
TRACED = {"options": {"compile": True}, "notice": "Triton is not installed"}
GAUSSIAN = {es.SNES: (5, 1), es.PGPE: (6, 2), es.SepCMAES: (6, 2), es.LMMAES: (6, 4), es.CMAES: (5, 2)}

FLOWS = {
    "adam": Flow(mlp, OPENES),
    "sgd": Flow(mlp, eight(es.OpenES, optimizer="sgd", rank=2)),
    "muon": Flow(mlp, eight(es.OpenES, optimizer="muon")),
    "dense": Flow(mlp, eight(es.OpenES, noise="dense")),
    "auto": Flow(mlp, eight(es.OpenES, lr="auto"), growth=None),  # Its trials are slow, and its later steps are Adam's.
    "centred": Flow(mlp, OPENES, options={"centre": True}),
    "named values": Flow(named, OPENES),
    "unrolled": Flow(unrolled, OPENES, (2, 4), (0, 2)),  # A chunk in which an unroll begins gets the start, and a mask.
    "diagnosed": Flow(mlp, OPENES, options={"diagnose": True}),
    "autocast": Flow(mlp, eight(es.OpenES, sigma=0.1), options={"precision": "bfloat16"}, rounding=0.05),
    "bf16": Flow(halves, OPENES, rounding=0.05),
    "bf16 dense": Flow(halves, eight(es.OpenES, noise="dense"), rounding=0.05),
    # Each tensor has two uploads for its random rounding.
    "bf16 without masters": Flow(halves, eight(es.OpenES, masters=False), (2, 14), (0, 8), rounding=0.05),
    "plain": Flow(unbatchable, OPENES, notice="slow path"),
    "vector": Flow(vector, OPENES),
    "wide": Flow(wide, OPENES),
    "cnn": Flow(CNN, OPENES),
    "patches": Flow(PATCHES, OPENES),
    "text": Flow(text, OPENES),
    "running statistics": Flow(normed, OPENES),
    "recurrent": Flow(recurrent, OPENES),
    "traced": Flow(mlp, OPENES, **TRACED),
    "traced text": Flow(text, OPENES, **TRACED),
    **{kind.__name__: Flow(mlp, eight(kind), traffic) for kind, traffic in GAUSSIAN.items()},
    "wide SNES": Flow(wide, eight(es.SNES), GAUSSIAN[es.SNES]),
    "CompactGA": Flow(mlp, eight(es.CompactGA), (3, 1)),
    "races": Flow(mlp, eight(es.CompactGA, confidence=0.9), (3, 1), (1, 0)),  # The host judges each chunk's lap.
    # Environments run on the host. It takes a built-in policy's members once a chunk, or else each step's actions.
    "episodes": Flow(control, ARS, (17, 4), (6, 1)),
    "episodes of a module": Flow(partial(control, is_built_in=False), ARS, (23, 8), (12, 5)),
    # The host looks for ended episodes once in 32 time steps.
    "simulator": Flow(simulator, TUNING, (5, 4), (3, 2), **TRACED),
    # Each probed call has an upload for its signs.
    "ActivityES": Flow(mlp, PROBES, (5, 1), (0, 1)),
    "ActivityES on a cnn": Flow(CNN, PROBES, (5, 1), (0, 1)),
    "ActivityES on patches": Flow(PATCHES, PROBES, (5, 9), (0, 8)),
    "full probes": Flow(mlp, partial(PROBES, estimator="full"), (5, 4), (0, 2)),
    # The host reads each step's tokens, and lays out the next. From 16 tokens on, a step is a graph.
    "writing": Flow(WRITING, TUNING, (5, 14), (4, 14)),
    "replayed writing": Flow(partial(language, max_new_tokens=16, temperature=1.0), TUNING, (18, 70), (17, 70)),
    "likelihood": Flow(LIKELIHOOD, TUNING, (4, 6), (2, 2)),
    "LoRA": Flow(partial(LIKELIHOOD, lora=True), TUNING, (4, 6), (2, 2)),
}
