"""Does SmolLM2 get better at held-out sums, and how much of that is only the answer's format?"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import es
from es.tasks.language import pretrained, rows
from es.tasks.language.splits import splits_of
from experiments import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--chat=off", "--max-new-tokens=4", "--population=16", "--sigma=0.005", "--lr=2.5e-5", "--validate-every=20"]


def first_number_right(name: str, test: list[Any]) -> float:
    """Success whatever the format."""
    model, tokenizer = pretrained.load(name, "float32")
    numbers = (
        re.findall(r"\d+", text)[:1]
        for text in es.Completions(tokenizer, chat=False, max_new_tokens=4).generate(model, test)
    )
    return statistics.fmean(found == [row["answer"]] for found, row in zip(numbers, test, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="240")
    options = parser.parse_args()
    flags = [*FLAGS, f"--seconds={options.seconds}"]
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "sums.jsonl"), Path(folder, "run")
        for command in (
            ["prompts", "sums", f"--out={prompts}"],
            ["train", prompts, f"--model={MODEL}", *flags, "--workers=2", f"--out={out}"],
        ):
            subprocess.run([sys.executable, "-m", "es", *command], check=True, timeout=7200)
        test = splits_of(list(rows.read(prompts, True).values()), prompts)["test"]
        results = {
            "flags": flags,
            "summary": json.loads((out / "summary.json").read_text()),
            "journal_bytes": (out / "journal.log").stat().st_size,
            "first number right": {
                "before": first_number_right(MODEL, test),
                "after": first_number_right(str(out), test),
            },
        }
    print(json.dumps(results, indent=1))
    harness.save(Path(__file__).with_name("finetune.json"), results)


if __name__ == "__main__":
    main()
