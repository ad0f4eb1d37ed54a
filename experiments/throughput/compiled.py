"""How fast is a compiled generation, beside inference on as many rows and beside the uncompiled path?"""

from __future__ import annotations

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import es
from experiments import harness, workloads

HERE = Path(__file__).parent
SMALL = "MLP 784-256-256-10"


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits.flatten(0, 1)


class LastOutput(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0][:, -1]


def llama(depth: int, width: int, vocabulary: int = 256, heads: int = 4, key_heads: int = 4) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=depth,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
    )
    return Logits(LlamaForCausalLM(config))


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return Logits(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))


@dataclass
class Case:
    build: Callable[[], nn.Module]
    members: int
    shape: tuple[int, ...]  # of one member's input
    has_tokens: bool = False
    optimizer: str = "adam"
    rivals: tuple[str, ...] = ()


def _of(name: str, members: int, rows: int, *rivals: str) -> Case:
    build, shape = workloads.MODELS[name]
    return Case(build, members, (rows, *shape), rivals=rivals)


_BILLION = partial(llama, 16, 2048, 32000, 32, 8)
CASES = {
    "llama": Case(partial(llama, 4, 64), 32, (1, 64), True, rivals=("compiled inference",)),
    "thin-llama": Case(partial(llama, 32, 16), 2, (1, 4), True),
    "mlp-1": _of(SMALL, 1024, 1),
    "mlp-16": _of(SMALL, 1024, 16, "EvoTorch"),
    "cnn": _of("CNN", 128, 16),
    "cnn-channels-last": _of("CNN, channels last", 128, 16),
    "distilgpt2": Case(distilgpt2, 32, (4, 32), True, "sgd"),
    "lstm": Case(partial(LastOutput, 256), 256, (4, 32, 256)),
}
GPU_CASES = {
    "llama-1b": Case(_BILLION, 128, (4, 256), True, "sgd", ("one at a time",)),
    "llama-1b-few": Case(_BILLION, 32, (4, 128), True, "sgd"),
    "mlp-4096": _of("MLP 4 x 4096", 4096, 64),
}


def inference(model: Callable[[Tensor], Any], x: Tensor, size: int) -> Callable[[], None]:
    """On a GPU it is replayed as a CUDA graph."""

    @torch.no_grad()
    def run() -> None:
        for rows in x.split(size):
            model(rows)

    if not x.is_cuda:
        return run
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def best_batch_size(model: nn.Module, x: Tensor, device: torch.device) -> int:
    sizes = [size for size in (2**power for power in range(19)) if len(x) // 64 <= size <= len(x)]
    if x.is_cuda:  # Larger ones may not fit.
        sizes = sizes[:5]
    seconds = {}
    for size in sizes:
        part = x[: max(size, len(x) // 8)]
        times = harness.side_by_side({"": inference(model, part, size)}, 2, device)[""]
        seconds[size] = min(times) / len(part)
    return min(seconds, key=seconds.__getitem__)


def measure(case: Case, device: torch.device, rounds: int, profile: Path | None) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        model = case.build().to(dtype).eval()
        shape = (case.members * case.shape[0], *case.shape[1:])
        everything = torch.randint(256, shape) if case.has_tokens else torch.randn(shape, dtype=dtype)
        x = everything[: case.shape[0]].clone()
        batch = x, x.flatten() if case.has_tokens else torch.randint(10, (len(x),))
    plain = copy.deepcopy(model)

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    lr = 1e-7 if case.optimizer == "sgd" else 1e-4
    strategy = es.OpenES(model, population=case.members, sigma=1e-3, lr=lr, optimizer=case.optimizer)
    uncompiled = es.Trainer(strategy, loss)
    compiled = es.Trainer(strategy, loss, compile=True)
    start = time.perf_counter()
    compiled.prepare(batch)
    result: dict[str, Any] = {"compile_seconds": time.perf_counter() - start, "chunk_size": compiled.chunk_size}
    for _ in range(2):
        compiled.step(batch)

    size = result["inference_batch"] = best_batch_size(plain, everything, device)
    contenders: dict[str, Callable[[], object]] = {
        "inference": inference(plain, everything, size),
        "compiled": partial(compiled.step, batch),
        "uncompiled": partial(uncompiled.step, batch),
    }
    if "compiled inference" in case.rivals:
        contenders["compiled inference"] = inference(torch.compile(plain), everything, size)
    result["seconds"] = harness.side_by_side(contenders, rounds, device)
    result["phase_seconds"] = compiled.step(batch).seconds

    # These are too slow for as many rounds.
    if "EvoTorch" in case.rivals:
        from experiments.throughput.peers import generations

        peers = {name: step for name, step in generations(plain, batch, case.members).items() if "EvoTorch" in name}
        result["seconds"] |= harness.side_by_side(peers, 2)
    if "one at a time" in case.rivals:
        alone = es.Trainer(strategy, lambda model, batch: loss(model, batch).item())
        alone.prepare(batch)
        result["seconds"] |= harness.side_by_side({"one at a time": partial(alone.step, batch)}, 1, device, False)
    if profile is not None:
        with torch.profiler.profile() as profiler:
            compiled.step(batch)
        order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        profile.write_text(profiler.key_averages().table(sort_by=order, row_limit=25, max_name_column_width=80))
    return result


def show(name: str, result: dict[str, Any]) -> None:
    times = harness.medians(result["seconds"])
    print(f"{name}: compiled in {result['compile_seconds']:.0f} s, chunks of {result['chunk_size']}")
    for contender, seconds in times.items():
        print(f"    {contender}: {seconds * 1e3:,.1f} ms, {times['inference'] / seconds:.2f} of inference", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES | GPU_CASES)}")
    parser.add_argument("--device", type=torch.device, default=harness.CPU)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, default=HERE)
    parser.add_argument("--profile", action="store_true", help="also write a profile of each case")
    parser.add_argument("--cached", action="store_true", help="let compilation use what is on disk")
    options = parser.parse_args()
    torch.set_num_threads(1)
    path = options.out / f"compiled-{options.device.type}.json"
    results = harness.load(path) if path.exists() else {}
    with tempfile.TemporaryDirectory() as empty:
        if not options.cached:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        for name in options.cases or (GPU_CASES if options.device.type == "cuda" else CASES):
            profile = options.out / f"profile-{name}.txt" if options.profile else None
            results[name] = measure((CASES | GPU_CASES)[name], options.device, options.rounds, profile)
            show(name, results[name])
            harness.save(path, results, options.device)


if __name__ == "__main__":
    main()
