"""How soon does SmolLM2 learn TREC's question types: with the defaults, with MeZO, and with backprop?

Every time is that of the whole command, from its start to its exit. Rates are chosen on validation rows.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import es
from es.lm.settings import PromptSettings
from es.lm.task.rows import read_data
from es.lm.task.task import make_task
from experiments import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = (1, 2, 3)  # The defaults were chosen with seed 0.
JOB = (f"--model={MODEL}", "--objective=choice")
WHOLE_MODEL = ("--last=all", "--validate-every=100000")
SHORT_STEPS = 3
MEZO = {"population": 2, "noise": "dense", "shaping": "raw", "optimizer": "sgd", "sigma": 1e-3}
MEZO_BATCH, MEZO_RATES, MEZO_TRIAL_STEPS = 16, (1e-6, 4e-6, 1.6e-5, 6.4e-5), 25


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


def whole_command(options: argparse.Namespace, seed: int, *flags: str, package: str = "es") -> dict[str, Any]:
    """The time includes scoring the held-out rows, before, during and after training."""
    summary, _ = harness.train(options.train, f"--test={options.test}", *JOB, f"--seed={seed}", *flags, package=package)
    kept = {key: summary[key] for key in ("wall_seconds", "steps", "test", "validation")}
    return kept | {"seed": seed, "flags": flags, "before": summary["before"]["test"]}


def until_saved(options: argparse.Namespace, seed: int, *flags: str, package: str = "es") -> dict[str, Any]:
    """The command trains on the same rows but holds out only two, and the model that it saves is scored afterwards."""
    settings = {"task": options.train, "test": options.test, "objective": "choice"}
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "train.jsonl"), f"{folder}/run"
        file.write_text(
            "".join(json.dumps(row) + "\n" for row in read_data(PromptSettings(**settings)).splits["train"])
        )
        summary, _ = harness.train(str(file), "--held-out=1", *JOB, f"--seed={seed}", *flags, package=package, out=out)
        task = make_task(PromptSettings(model=out, last="mlp", **settings)).task
        with torch.no_grad():
            test = task.evaluate(task.model, "test")
    return {key: summary[key] for key in ("wall_seconds", "steps")} | {"test": test, "seed": seed, "flags": flags}


def mezo(options: argparse.Namespace, seeds: Sequence[int]) -> dict[str, Any]:
    rate = mezo_rate(options.train)
    settings = MEZO | {"lr": rate["lr"], "batch-size": MEZO_BATCH, "compile": "off", "seconds": 575}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return {"rate": rate, "runs": [until_saved(options, seed, *WHOLE_MODEL, *flags) for seed in seeds]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="TREC's training questions, as rows with a prompt and an answer")
    parser.add_argument("test")
    parser.add_argument("--peer-seeds", type=int, default=1, choices=(1, 2, 3))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="keep the other results")
    options, path = parser.parse_args(), Path(__file__).with_name("choice.json")
    peers = SEEDS[: options.peer_seeds]

    def backprop(measure: Callable[..., Any], *flags: str) -> list[Any]:
        return [measure(options, seed, *flags, package="backprop_baseline") for seed in peers]

    measures = {
        "defaults": lambda: [whole_command(options, seed) for seed in SEEDS],
        "MeZO": lambda: mezo(options, peers),
        "short": lambda: [until_saved(options, seed, f"--steps={SHORT_STEPS}") for seed in SEEDS],
        "backprop-mlp": lambda: backprop(whole_command, "--lr=4e-3", "--lr-schedule=hold-linear"),
        "backprop-all": lambda: backprop(until_saved, *WHOLE_MODEL, "--batch-size=16", "--seconds=400"),
    }
    results = harness.load(path) if options.only else {}
    for name in options.only or measures:
        results[name] = measures[name]()
        print(name, json.dumps(results[name]), flush=True)
        harness.save(path, results)


if __name__ == "__main__":
    main()
