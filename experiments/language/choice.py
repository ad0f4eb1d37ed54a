"""How soon does SmolLM2 learn TREC's question types: with the defaults, with MeZO, and with backprop?

Every time is that of the whole command, from its start to its exit. Rates are chosen on validation rows.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch

import es
from es.settings.prompts import PromptSettings
from es.tasks.language.task import make_task
from experiments import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = (1, 2, 3)  # The defaults were chosen with seed 0.
RARE_VALIDATION = "--validate-every=100000"  # For the peers that cannot keep features, it would cost training time.
MEZO = {"population": 2, "noise": "dense", "shaping": "raw", "optimizer": "sgd", "sigma": 1e-3}
MEZO_BATCH, MEZO_RATES, MEZO_TRIAL_STEPS = 16, (1e-6, 4e-6, 1.6e-5), 25


def mezo_rate(file: str) -> dict[str, Any]:
    task = make_task(PromptSettings(task=file, model=MODEL, objective="choice")).task
    start = {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
    losses = {}
    for rate in MEZO_RATES:
        task.model.load_state_dict(start)
        trainer = es.Trainer(es.OpenES(task.model, lr=rate, maximize=True, **MEZO), task.loss)
        for step in range(MEZO_TRIAL_STEPS):
            trainer.step(task.batch(step, MEZO_BATCH))
        with torch.no_grad():
            losses[rate] = task.evaluate(task.model, "validation")["loss"]
    return {"lr": min(losses, key=losses.get), "validation losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="TREC's training questions, as rows with a prompt and an answer")
    parser.add_argument("test")
    parser.add_argument("--peer-seeds", type=int, default=1, choices=(1, 2, 3))
    options = parser.parse_args()
    results: dict[str, Any] = {}

    def run(name: str, seeds: tuple[int, ...], *flags: str, package: str = "es") -> None:
        for seed in seeds:
            shared = [f"--test={options.test}", f"--model={MODEL}", "--objective=choice", f"--seed={seed}"]
            summary, _ = harness.train(options.train, *shared, *flags, package=package)
            kept = {key: summary[key] for key in ("wall_seconds", "steps", "test", "validation")}
            kept |= {"seed": seed, "flags": flags, "before": summary["before"]["test"]}
            results.setdefault(name, []).append(kept)
            print(name, json.dumps(kept), flush=True)
            harness.save(Path(__file__).with_name("choice.json"), results)

    peers = SEEDS[: options.peer_seeds]
    run("defaults", SEEDS)
    run("defaults, 6 steps", SEEDS, "--steps=6")
    results["MeZO's rate"] = mezo_rate(options.train)
    mezo = MEZO | {"lr": results["MeZO's rate"]["lr"], "batch-size": MEZO_BATCH, "compile": "off", "seconds": 560}
    run("MeZO", peers, "--last=all", RARE_VALIDATION, *(f"--{name}={value}" for name, value in mezo.items()))
    run("backprop, same parameters", peers, "--lr=4e-3", "--lr-schedule=hold-linear", package="backprop_baseline")
    whole = ["--last=all", "--batch-size=16", "--seconds=200", RARE_VALIDATION]
    run("backprop, whole model", peers, *whole, package="backprop_baseline")


if __name__ == "__main__":
    main()
