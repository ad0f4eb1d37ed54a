"""What does a step cost each contender: on one worker and on two, and over links of four speeds?"""

from __future__ import annotations

import argparse
import ctypes
import gc
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from es.core import hardware
from es.distributed.mpi.transport import join
from experiments import harness
from experiments.study import links
from experiments.study.contenders import ALL_MODELS, CONTENDERS, DATA_PARALLEL, ES, LARGE, MODELS, Entrant

RESULTS = Path(__file__).with_name("steps.json")
ROUNDS = {None: 7, 1000: 3, 100: 3, 10: 3}
ENOUGH_SECONDS = 1.5  # On a capped link, a contender that has taken this long sits out the later rounds.
BLOCK_SECONDS = 0.08  # Quicker steps are timed in blocks.


def agreed(value: float) -> list[float]:
    return [float(part) for part in join().gather(b"%24.9f" % value).split()]


class Timed:
    """An entrant past its first steps. With one worker, rank 0 has it and the other sleeps."""

    def __init__(self, data: str, model: str, name: str, workers: int, scale: int) -> None:
        self.entrant, self._unit, self._expected = None, CONTENDERS[name].get("local_steps", 1), 0.0
        self.record: dict[str, Any] = {"seconds": {}, "wire_bytes": {}}
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
        before, added = hardware.peak_memory(harness.CPU), 0
        if workers > 1 or join().rank == 0:
            self.entrant = Entrant(data, model, name, scale=scale, comm=None if workers > 1 else "local")
            for _ in range(2 if name in ES else max(4, self._unit)):
                start = time.perf_counter()
                self.entrant.step(0.1)
                self._expected = time.perf_counter() - start
            added = hardware.peak_memory(harness.CPU) - before
            self.record |= {"parameters": self.entrant.parameters, "batch_size": self.entrant.settings["batch_size"]}
        self._expected, self.record["added_memory_bytes"] = max(agreed(self._expected)), max(agreed(added))
        self._repeated: list[float] = []
        self._sent: list[int] = []

    def turn(self, rate: int | None) -> None:
        """Time a block of steps, until the last worker has finished and its bytes have arrived."""
        record, seconds = self.record, self.record["seconds"].setdefault(str(rate), [])
        if rate and sum(seconds) * self._unit > ENOUGH_SECONDS:
            return
        on_link = record["wire_bytes"].get("None", 0) * 8e-6 / rate if rate else 0
        count = self._unit * max(1, round(BLOCK_SECONDS / (self._expected + on_link) / self._unit))
        count *= 8 if rate == 10 and count * (self._expected + on_link) < 0.15 else 1  # or the burst would hide the cap
        agreed(0)
        start, wire = time.perf_counter(), links.wire_bytes()
        if self.entrant is None:
            time.sleep(0.8 * count * self._expected)
        else:
            reports = [self.entrant.step(0.1) for _ in range(count)]
            self._sent += [report.bytes_sent for report in reports]
            self._repeated += [report.seconds["update"] for report in reports]
        own = time.perf_counter() - start if self.entrant else 0
        seconds.append(round(max(agreed(own)) / count, 6))
        record["wire_bytes"][str(rate)] = round(max(agreed(links.wire_bytes() - wire)) / count)

    def finish(self, name: str) -> dict[str, Any]:
        """`repeated` is what every worker does in full: the update, and ActivityES's clean pass."""
        if (entrant := self.entrant) is None:
            return self.record
        batch = entrant.batch()
        parts = {"loader": entrant.batch, "clean": lambda: name == "ActivityES" and entrant.trainer.prepare(batch)}
        extra = harness.medians(harness.side_by_side(parts, 5))
        repeated = statistics.median(self._repeated) + extra["clean"] + extra["loader"]
        sent = round(statistics.fmean(self._sent))
        return self.record | {"loader": round(extra["loader"], 6), "repeated": round(repeated, 6), "sent_bytes": sent}


def measure(data: str, model: str) -> dict[str, Any]:
    """Keys are "NAME xSCALE on WORKERS". All take turns, round by round."""
    for name in CONTENDERS:  # What is imported on first use must not count as anyone's memory.
        Entrant(data, f"{model.partition(':')[0]}:width=8,depth=4", name).step()
    alone = [(name, 1, scale) for name in (*ES, "DDP") for scale in (1, 4)] + [("DDP", 1, LARGE)]
    weak = [(name, 2, 2) for name in CONTENDERS]
    linked = [(name, 2, 1) for name in CONTENDERS] + [(name, 2, LARGE) for name in DATA_PARALLEL]
    timed = {key: Timed(data, model, *key) for key in sorted(alone + weak + linked)}
    for rate in links.RATES:
        if join().rank == 0:
            links.cap(rate)
        for round_number in range(ROUNDS[rate]):
            for key in linked if rate else timed:
                if key[2] < 4 or round_number < 3:
                    timed[key].turn(rate)
    if join().rank == 0:
        links.cap(None)
    return {f"{name} x{scale} on {workers}": one.finish(name) for (name, workers, scale), one in timed.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--model", help="measure this model, as one rank of a job")
    parser.add_argument("--only", choices=MODELS, help="measure these models again, and keep the other results")
    options = parser.parse_args()
    links.enter_namespace()
    torch.set_num_threads(1)
    if options.model:
        found = measure(options.data, options.model)
        if join().rank == 0:
            print(json.dumps(found))
        torch.distributed.destroy_process_group()
        return
    results = harness.load(RESULTS) if options.only else {}
    for model in MODELS.get(options.only, ALL_MODELS):  # with fault tolerance and its traffic, as `--workers` has it
        flags = ["--data", options.data, "--model", model]
        results[model] = harness.last_json_line(2, "-m", __spec__.name, *flags, survive=True)
        harness.save(RESULTS, results)
        print(model, "is done", flush=True)


if __name__ == "__main__":
    main()
