"""How often does a generation of a 135M Llama copy to its device, or read from it? Meta tensors stand in for a GPU."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import es
from experiments import harness

aten = torch.ops.aten
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}


class Counting(TorchDispatchMode):
    """A meta tensor has no values, so those that the host reads are made up."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter(uploads=0, reads=0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("device") if func is aten._to_copy.default else None
        if func is aten.copy_.default:
            self.counts["uploads"] += args[0].is_meta and args[1].is_cpu
        elif target is not None and target.type == "meta":
            self.counts["uploads"] += args[0].is_cpu
        elif target is not None and args[0].is_meta:
            self.counts["reads"] += 1
            return torch.linspace(0, 1, args[0].numel(), dtype=args[0].dtype).view(args[0].shape)
        elif func is aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["reads"] += 1
            return True
        return func(*args, **kwargs)


def visible_tensor(data: Any, *, _make: Any = torch.tensor, **options: Any) -> torch.Tensor:
    """A model's cache begins as `torch.tensor([])`, which a trace sees being made on any device but meta."""
    return torch.empty(0, **options) if isinstance(data, list) and not data else _make(data, **options)


def loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def count(compile: bool) -> Counter[str]:
    with torch.device("meta"):
        config = LlamaConfig(**SIZES, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
        model = LlamaForCausalLM(config).eval()
        tokens = torch.zeros(4, 32, dtype=torch.long)
    trainer = es.Trainer(es.OpenES(model, population=32), loss, chunk_size=16, compile=compile)
    for _ in range(3):
        with mock.patch.object(torch, "tensor", visible_tensor), Counting() as counting:
            trainer.step(tokens)
    assert trainer.chunk_size == 16, "the members were not batched"
    assert not compile or "none" not in trainer.state_dict()["graphs"], "the loss was not traced"
    return counting.counts


def main() -> None:
    results = {"uncompiled": count(False), "compiled": count(True)}
    print(results)
    harness.save(Path(__file__).with_name("traffic.json"), results)


if __name__ == "__main__":
    main()
