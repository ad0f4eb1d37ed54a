"""Which way of cutting the variance learns most in a given time?

All train the last MLP of SmolLM2 on the same kept features of a file of labelled prompts. Each gets three rates. The
best by validation loss is run again with another seed, and that run is reported. The test rows are never read.
"""

from __future__ import annotations

import argparse
import copy
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import es
from es.core.protocols import StepContext
from es.lm.settings import PromptSettings
from es.lm.task.task import make_task
from experiments import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN_ROWS, VALIDATION_ROWS, BATCH = 2000, 500, 64


class Top(nn.Module):
    """What follows the last attention, with the head's outputs for the labels."""

    def __init__(self, model: Any, tokens: Tensor) -> None:
        super().__init__()
        block = model.model.layers[-1]
        self.inner_norm, self.mlp, self.norm = block.post_attention_layernorm, block.mlp, model.model.norm
        self.register_buffer("head", model.lm_head.weight[tokens].clone())

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden + self.mlp(self.inner_norm(hidden))) @ self.head.T


def features(file: str) -> tuple[Top, Tensor, Tensor]:
    """The labels must differ in their first tokens."""
    task = make_task(PromptSettings(task=file, model=MODEL, objective="choice", last="mlp")).task
    ready = task.loss.precompute(task.model, task.batch(0, TRAIN_ROWS + VALIDATION_ROWS), StepContext(0, 0))
    assert ready._targets.shape[1] == 1
    return Top(task.model, ready.columns), sum(ready.features)[:, 0], ready._targets[:, 0]


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def in_a_subspace(top: nn.Module, **options: Any) -> es.OpenES:
    """Rank 8, with a random input side that stays as it is."""
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["gate_proj", "up_proj", "down_proj"]), top)
    for name, parameter in top.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    return es.OpenES(top, population=32, sigma=0.05, shaping="zscore", **options)


def with_muon(top: nn.Module, lr: float, seed: int) -> es.OpenES:
    def muon(parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Muon(parameters, lr=lr, weight_decay=0)

    return es.OpenES(top, population=32, sigma=0.01, shaping="zscore", optimizer=muon, seed=seed)


class Contender(NamedTuple):
    make: Callable[..., Any]  # (top, lr=, seed=)
    rate: float  # the middle one of three


def openes(rate: float, **options: Any) -> Contender:
    return Contender(lambda top, **own: es.OpenES(top, sigma=0.01, **options, **own), rate)


CONTENDERS = {
    "MeZO": openes(2e-3, population=2, noise="dense", shaping="raw", optimizer="sgd"),
    "FZOO": openes(2e-4, population=8, noise="dense", baseline="leave-one-out", shaping="zscore", optimizer="sgd"),
    "OpenES, rank 1": openes(8e-4, population=32, shaping="zscore", optimizer="sgd"),
    "OpenES, rank 1, Muon": Contender(with_muon, 1.6),
    "OpenES, fixed subspace": Contender(in_a_subspace, 0.4),
    "ActivityES": Contender(lambda top, **own: es.ActivityES(top, sigma=0.07, estimator="full", **own), 4e-3),
}


def run(make: Callable[..., Any], lr: float, seed: int, data: tuple[Top, Tensor, Tensor], seconds: float) -> Any:
    torch.manual_seed(seed)
    top, hidden, labels = copy.deepcopy(data[0]), *data[1:]
    strategy = make(top, lr=lr, seed=seed)
    trainer = es.Trainer(strategy, loss)
    start = time.perf_counter()
    while (spent := (time.perf_counter() - start) / seconds) < 1:
        strategy.lr = lr * min(1, 2 * (1 - spent))
        rows = torch.randint(TRAIN_ROWS, (BATCH,))
        trainer.step((hidden[rows], labels[rows]))
    with torch.no_grad():
        logits, answers = top(hidden[TRAIN_ROWS:]), labels[TRAIN_ROWS:]
    accuracy = (logits.argmax(1) == answers).float().mean().item()
    return {
        "lr": lr,
        "steps": strategy.generation,
        "loss": F.cross_entropy(logits, answers).item(),
        "accuracy": accuracy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="TREC's training questions")
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    data = features(options.file)
    results = {}
    for name, (make, rate) in CONTENDERS.items():
        trials = [run(make, rate * factor, 0, data, options.seconds) for factor in (0.25, 1, 4)]
        best = min(trials, key=lambda trial: trial["loss"])
        results[name] = run(make, best["lr"], 1, data, options.seconds) | {"trials": trials}
        print(name, json.dumps(results[name]), flush=True)
    harness.save(Path(__file__).with_name("variance.json"), results)


if __name__ == "__main__":
    main()
