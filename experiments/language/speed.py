"""What does a generation of a language model cost, in time and memory, beside inference?"""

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

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
MEMBERS, SEQUENCES, TOKENS, NEW_TOKENS = 32, 4, 32, 32
MEMORY_CHUNK = 4  # members
MEMORY_ROUNDS = 3  # The heap's layout differs from one process to the next.
PROMPTS = ["The history of the bicycle begins in the early", "To bake a loaf of bread, you first need to"]


def load(name: str, dtype: str) -> tuple[Any, Any]:
    base = load_base(PromptSettings(model=name, dtype=dtype))
    return base.model, base.tokenizer


def loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=tokens[:, :-1], logits_to_keep=1, use_cache=False).logits
    return F.cross_entropy(logits[:, -1].float(), tokens[:, -1])


def tokens(sequences: int) -> torch.Tensor:
    return torch.randint(1000, (sequences, TOKENS + 1), generator=torch.Generator().manual_seed(0))


def strategy(model: Any, population: int = MEMBERS, **options: Any) -> es.OpenES:
    return es.OpenES(model, population=population, sigma=1e-3, optimizer="sgd", lr=1e-6, **options)


def throughput(name: str) -> dict[str, Any]:
    model, _ = load(name, "float32")
    trainer = es.Trainer(strategy(model), loss)
    chunk_size = trainer.prepare(tokens(SEQUENCES))
    inference = torch.no_grad()(lambda: [loss(model, part) for part in tokens(MEMBERS * SEQUENCES).split(32)])
    seconds = harness.side_by_side({"generation": lambda: trainer.step(tokens(SEQUENCES)), "inference": inference}, 3)
    generation, plain = harness.medians(seconds).values()
    return {"model": name, "chunk_size": chunk_size, "ratio": plain / generation, "seconds": seconds}


def decoding(name: str) -> dict[str, Any]:
    """The peer gets the cheapest perturbation there is: one outer product added in place, and taken off again."""
    model, tokenizer = load(name, "float32")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    completions = es.Completions(tokenizer, reward=lambda text, _: len(text), max_new_tokens=NEW_TOKENS, chat=False)
    trainer, rows = es.Trainer(strategy(model, maximize=True), completions), [{"prompt": text} for text in PROMPTS]
    chunk_size, inputs = trainer.prepare(rows), tokenizer(PROMPTS, padding=True, return_tensors="pt")
    matrices = [p.detach() for p in model.parameters() if p.ndim == 2]

    def one_at_a_time() -> None:
        for _ in range(MEMBERS):
            noise = [(torch.randn(len(matrix)), torch.randn(matrix.shape[1])) for matrix in matrices]
            for sigma in (1e-3, -1e-3):
                for matrix, factors in zip(matrices, noise, strict=True):
                    matrix.addr_(*factors, alpha=sigma)
                if sigma > 0:
                    model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)

    contenders = {"batched": lambda: trainer.evaluate(trainer.strategy.ask(), rows), "one at a time": one_at_a_time}
    seconds = harness.side_by_side(contenders, 1, warm_up=False)  # `prepare` has warmed up the model
    batched, single = harness.medians(seconds).values()
    return {"model": name, "chunk_size": chunk_size, "ratio": single / batched, "seconds": seconds}


def memory(name: str, kind: str, chunk_size: int) -> int:
    """The peak resident size from the end of loading on. Everyone works on the sequences of one chunk at a time."""
    model, _ = load(name, "bfloat16" if "bf16" in kind else "float32")
    for parameter in model.parameters():  # so that no page of the mapped file counts, or has yet to
        parameter.data = parameter.data.clone()
    Path("/proc/self/clear_refs").write_text("5")
    if kind.startswith("inference"):
        with torch.no_grad():
            loss(model, tokens(chunk_size * SEQUENCES))
    elif kind == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            loss(model, tokens(SEQUENCES)).backward()
            optimizer.step()
            optimizer.zero_grad()
    else:
        searching = strategy(model, chunk_size, masters="no masters" not in kind)
        es.Trainer(searching, loss, chunk_size=chunk_size).step(tokens(SEQUENCES))
    return peak_memory(harness.CPU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", nargs=3, help="measure one model, kind and chunk size, in this process")
    parser.add_argument("--only", choices=("throughput", "decoding", "memory"), help="keep the other results")
    options, path = parser.parse_args(), Path(__file__).with_name("speed.json")
    torch.set_num_threads(1)
    if one := options.memory:
        print(json.dumps(memory(one[0], one[1], int(one[2]))))
        return

    def peak(kind: str) -> int:
        return harness.last_json_line(1, "-m", __spec__.name, "--memory", MODELS[0], kind, str(MEMORY_CHUNK))

    measures = {
        "throughput": lambda: [throughput(name) for name in MODELS],
        "decoding": lambda: decoding(MODELS[0]),
        "memory": lambda: {
            kind: [peak(kind) for _ in range(MEMORY_ROUNDS)]
            for kind in ("inference", "SGD", "AdamW", "inference, bf16", "SGD, bf16", "SGD, bf16, no masters")
        },
    }
    results = {name: measure() for name, measure in measures.items() if options.only in (None, name)}
    print(json.dumps(results, indent=1))
    harness.save(path, harness.load(path) | results if options.only else results)


if __name__ == "__main__":
    main()
