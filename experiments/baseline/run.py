"""Is the baseline sound: does ZeRO save what it should, and do pipelines idle as they should?"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

from backprop_baseline import Trainer
from backprop_baseline.settings import PIPELINE_SCHEDULES
from es.data.builtin import next_byte_loss
from es.data.models import for_text
from es.distributed.mpi.transport import join
from experiments import harness

HERE = Path(__file__).parent
MICROBATCHES = 4


def trainer_and_batch(model: str, rows: int, **options: Any) -> tuple[Trainer, torch.Tensor]:
    torch.manual_seed(0)
    return Trainer(for_text(model)[0], next_byte_loss, **options), torch.randint(256, (rows, 65))


def zero() -> dict[str, Any]:
    """In bytes a parameter. In float32 the paper's stages hold 16, 8 + 8/P, 4 + 12/P and 16/P."""
    workers, results = join().size, {}
    predicted = {"ddp": 16, "zero1": 8 + 8 / workers, "zero2": 4 + 12 / workers, "zero3": 16 / workers}
    for scheme, paper in predicted.items():
        trainer, batch = trainer_and_batch("transformer:width=128,depth=8", 4, parallel=scheme)
        sent = [trainer.step(batch).bytes_sent for _ in range(8)][3:]
        held = {name: size / trainer.size for name, size in trainer.measurements()["held_bytes"].items()}
        results[scheme] = {"held": held, "paper": paper, "sent": statistics.fmean(sent) / trainer.size}
    return results


def pipelines() -> dict[str, Any]:
    """Idle is the share of the time from a step's first chunk to its last in which a worker runs none."""
    depth, results = join().size, {}
    for name in PIPELINE_SCHEDULES:
        options = {"parallel": "pipeline", "pipeline_schedule": name, "microbatches": MICROBATCHES}
        trainer, batch = trainer_and_batch("transformer:width=128", 32, **options)
        steps = []
        for _ in range(17):
            trainer.step(batch)
            timeline = trainer.measurements()["timeline"]
            events = [event for worker in timeline for event in worker]
            start, span = min(e[3] for e in events), max(e[4] for e in events) - min(e[3] for e in events)
            shifted = [[(*e[:3], round(e[3] - start, 4), round(e[4] - start, 4)) for e in w] for w in timeline]
            idle = 1 - sum(e[4] - e[3] for e in events) / (depth * span)
            steps.append({"idle": idle, "seconds": span, "timeline": shifted})
        chunks = MICROBATCHES * {"gpipe": 1, "1f1b": 1, "zero-bubble": 6}.get(name, 2)  # a third of the usual bubble
        results[name] = sorted(steps[2:], key=lambda step: step["idle"])[7] | {
            "formula": (depth - 1) / (chunks + depth - 1)
        }
    return results


def draw(results: dict[str, Any]) -> None:
    colours = {"forward": "tab:blue", "backward": "tab:orange", "weights": "tab:green"}
    figure, axes = plt.subplots(len(results), figsize=(8, 6), sharex=True, layout="constrained")
    for axis, (name, result) in zip(axes, results.items(), strict=True):
        for rank, events in enumerate(result["timeline"]):
            for kind, _, microbatch, start, end in events:
                axis.barh(rank, 1e3 * (end - start), left=1e3 * start, color=colours[kind], edgecolor="white")
                axis.text(500 * (start + end), rank, microbatch, ha="center", va="center", fontsize=7)
        axis.set(yticks=[0, 1], ylabel="worker", ylim=(1.5, -0.5))
        axis.set_title(f"{name}: idle {result['idle']:.0%}, formula {result['formula']:.0%}", fontsize=9)
    axes[-1].set_xlabel("ms. Blue: forward. Orange: backward. Green: weight gradients. Numbers: microbatches.")
    figure.savefig(HERE / "pipelines.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=("zero", "pipelines"), help="run one measurement, as one rank of a job")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.part:
        result = {"zero": zero, "pipelines": pipelines}[options.part]()
        if join().rank == 0:
            print(json.dumps(result))
        torch.distributed.destroy_process_group()
        return
    program = ["-m", __spec__.name, "--part"]
    results = {"zero": {workers: harness.last_json_line(workers, *program, "zero") for workers in (2, 4)}}
    print(json.dumps(results))
    results["pipelines"] = harness.last_json_line(2, *program, "pipelines")
    draw(results["pipelines"])
    harness.save(HERE / "results.json", results)


if __name__ == "__main__":
    main()
