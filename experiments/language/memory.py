"""How much memory does a generation of a language model take, beside inference and backprop?"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import es
from es.core.hardware import peak_memory
from es.lm.settings import PromptSettings
from es.lm.task.base import load_base
from experiments import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, TOKENS = 4, 32
CHUNK = 4  # members
ROUNDS = 3  # The heap's layout differs from one process to the next.
KINDS = ("inference", "SGD", "AdamW", "inference, bf16", "SGD, bf16", "SGD, bf16, no masters")


def load(name: str, dtype: str) -> tuple[Any, Any]:
    base = load_base(PromptSettings(model=name, dtype=dtype))
    return base.model, base.tokenizer


def loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=tokens[:, :-1], logits_to_keep=1, use_cache=False).logits
    return F.cross_entropy(logits[:, -1].float(), tokens[:, -1])


def tokens(sequences: int) -> torch.Tensor:
    return torch.randint(1000, (sequences, TOKENS + 1), generator=torch.Generator().manual_seed(0))


def strategy(model: Any, population: int, **options: Any) -> es.OpenES:
    return es.OpenES(model, population=population, sigma=1e-3, optimizer="sgd", lr=1e-6, **options)


def memory(kind: str) -> int:
    """The peak resident size from the end of loading on. Everyone works on the sequences of one chunk at a time."""
    model, _ = load(MODEL, "bfloat16" if "bf16" in kind else "float32")
    for parameter in model.parameters():  # so that no page of the mapped file counts, or has yet to
        parameter.data = parameter.data.clone()
    Path("/proc/self/clear_refs").write_text("5")
    if kind.startswith("inference"):
        with torch.no_grad():
            loss(model, tokens(CHUNK * SEQUENCES))
    elif kind == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            loss(model, tokens(SEQUENCES)).backward()
            optimizer.step()
            optimizer.zero_grad()
    else:
        searching = strategy(model, CHUNK, masters="no masters" not in kind)
        es.Trainer(searching, loss, chunk_size=CHUNK).step(tokens(SEQUENCES))
    return peak_memory(harness.CPU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, help="measure only this, in this process")
    torch.set_num_threads(1)
    if kind := parser.parse_args().kind:
        print(json.dumps(memory(kind)))
        return
    program = ["-m", __spec__.name, "--kind"]
    results = {kind: [harness.last_json_line(1, *program, kind) for _ in range(ROUNDS)] for kind in KINDS}
    print(json.dumps(results, indent=1))
    harness.save(Path(__file__).with_name("memory.json"), results)


if __name__ == "__main__":
    main()
