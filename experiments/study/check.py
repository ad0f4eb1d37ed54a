"""Do the study's composed times hold for the real commands? Each runs to its first level on a capped link."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from experiments import harness
from experiments.study import links
from experiments.study.contenders import ES, MODELS, levels, settings_of
from experiments.study.measured import run_seconds, rungs

MODEL, RATE = MODELS["mlp"][1], 100
NAMES = ("OpenES", "ActivityES", "DDP", "PowerSGD", "local SGD", "ZeRO-3", "1f1b")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's IDX files")
    data, results = parser.parse_args().data, {}
    links.enter_namespace()
    links.cap(RATE)
    for name in NAMES:
        ladder = rungs(MODEL, name)
        rung = next((one for one in ladder if statistics.median(one["accuracy"]) >= levels(MODEL)[0]), ladder[-1])
        settings = settings_of(name, MODEL) | {"data": data, "model": MODEL, "steps": rung["steps"], "lr": rung["lr"]}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        flags += ["--share-update=off"] if name in ES else []  # Each worker stands for a host.
        before, package = links.wire_bytes(), "es" if name in ES else "backprop_baseline"
        summary, _ = harness.train("fashion-mnist", *flags, "--workers=2", "--threads=1", package=package)
        results[name] = {
            "steps": rung["steps"],
            "composed_seconds": round(run_seconds(MODEL, name, rung["steps"], 1, 2, RATE), 3),
            "seconds": round(summary["train_seconds"], 3),
            "accuracy": summary["test"]["accuracy"],
            "wire_bytes_of_the_whole_job": links.wire_bytes() - before,
        }
        print(name, results[name], flush=True)
    harness.save(Path(__file__).with_name("check.json"), results)


if __name__ == "__main__":
    main()
