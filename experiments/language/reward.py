"""What does SmolLM2 learn of TREC from nothing but a 0 or 1 for the text that it writes, beside TRL's GRPO?

Format cannot count in the score: before and after, the model is made to choose among the six labels.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from es.lm.settings import PromptSettings
from es.lm.task.rows import read_data
from es.lm.task.task import TaskCompletions
from experiments import harness
from experiments.language.memory import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = ("abbreviation", "description", "entity", "location", "number", "person")
TEMPLATE = f"Each question asks for one of these types: {', '.join(LABELS)}.\\nQuestion: {{prompt}}"
SEEDS = (1, 2, 3)  # The settings were chosen with seed 0, on validation rows.
SAMPLES, PROMPTS, NEW_TOKENS = 16, 16, 2
GRPO_PROMPTS, GRPO_RATE = 4, 1e-4


def right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Both trainers get this function. Only the first line counts."""
    return [float(text.partition("\n")[0].strip() == label) for text, label in zip(completions, answer, strict=True)]


def scores(folder: str, test: list[Any]) -> dict[str, float]:
    model, tokenizer = load(folder, "float32")
    model.requires_grad_(False).model.norm.requires_grad_(True)  # All blocks are then read the quick way.
    spaced = [row | {"answer": " " + row["answer"]} for row in test]
    choice = TaskCompletions(tokenizer, objective="choice", choices=[" " + label for label in LABELS], chat=False)
    with torch.no_grad():
        return choice.metrics(model, spaced, "test")


def seedwise(options: argparse.Namespace, seed: int, out: str) -> dict[str, Any]:
    flags = {
        "test": options.test,
        "model": MODEL,
        "prompt-template": TEMPLATE,
        "chat": "off",
        "reward": f"{__file__}:right",
        "samples": SAMPLES,
        "batch-size": PROMPTS,
        "max-new-tokens": NEW_TOKENS,
        "seconds": options.seconds,
        "validate-every": 10**6,
        "seed": seed,
        "progress": "none",
        "out": out,
    }
    command = [sys.executable, "-m", "es", "train", options.train, *(f"--{k}={v}" for k, v in flags.items())]
    subprocess.run(command, check=True, timeout=3600, stdout=subprocess.DEVNULL)
    summary = json.loads(Path(out, "summary.json").read_text())
    rewards = [summary["before"]["test"], summary["test"]]
    return {"seconds": options.seconds, "steps": summary["steps"], "test reward": rewards}


def grpo(train: list[Any], lr: float, seconds: float, out: str) -> dict[str, Any]:
    """On all weights, with the rate falling over the second half of the time, as ours does."""
    import datasets
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
            left = 1 - (time.perf_counter() - self.start) / seconds
            control.should_training_stop = left <= 0
            for group in optimizer.param_groups:
                group["lr"] = lr * min(1, max(0, 2 * left))

    config = trl.GRPOConfig(
        out,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES * GRPO_PROMPTS,
        max_completion_length=NEW_TOKENS,
        learning_rate=lr,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        seed=SEEDS[0],
    )
    model, tokenizer = load(MODEL, "float32")
    data = datasets.Dataset.from_list(train)
    trainer = trl.GRPOTrainer(model, right, config, data, processing_class=tokenizer, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model(out)
    rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    return {"seconds": seconds, "steps": trainer.state.global_step, "rewards": rewards, "trl": trl.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="TREC's training questions, as rows with a prompt and an answer")
    parser.add_argument("test")
    parser.add_argument("--seconds", type=float, default=240, help="of training, for each run")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="keep the other results")
    options, path = parser.parse_args(), Path(__file__).with_name("reward.json")
    splits = read_data(PromptSettings(task=options.train, test=options.test, prompt_template=TEMPLATE)).splits
    runs = {f"seed-{seed}": lambda out, seed=seed: seedwise(options, seed, out) for seed in SEEDS}
    runs[f"GRPO-{GRPO_RATE:g}"] = lambda out: grpo(splits["train"], GRPO_RATE, options.seconds, out)

    results = harness.load(path) if options.only and path.exists() else {"before": scores(MODEL, splits["test"])}
    for name in options.only or runs:
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            results[name] = runs[name](out) | {"wall_seconds": time.perf_counter() - start}
            results[name] |= scores(out, splits["test"])
        print(name, json.dumps(results[name]), flush=True)
        harness.save(path, results)


if __name__ == "__main__":
    main()
