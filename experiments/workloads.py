"""Plain PyTorch models and random batches for the speed and memory experiments."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import nn

Batch = tuple[torch.Tensor, torch.Tensor]


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 10)),
    )


class LastOutput(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0][:, -1]


class Logits(nn.Module):
    """A language model, with a row of output for each token."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits.flatten(0, 1)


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
    return LlamaForCausalLM(config)


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


# name -> (the model, one example's shape)
MODELS = {
    "MLP 64-32-10": (lambda: mlp(64, 32, 10), (64,)),
    "MLP 784-256-256-10": (lambda: mlp(784, 256, 256, 10), (784,)),
    "MLP 4 x 1024": (lambda: mlp(*[1024] * 5), (1024,)),
    "MLP 4 x 4096": (lambda: mlp(*[4096] * 5), (4096,)),
    "CNN": (lambda: cnn().to(memory_format=torch.channels_last), (1, 28, 28)),  # the layout that pools quickly
    "LSTM 2 x 256": (lambda: LastOutput(256), (32, 256)),
    "Llama 3 x 64": (lambda: Logits(llama(3, 64)), (64,)),
    "Llama 32 x 16": (lambda: Logits(llama(32, 16)), (4,)),
    "Llama 1B": (lambda: Logits(llama(16, 2048, 32000, 32, 8)), (256,)),
    "distilgpt2": (lambda: Logits(distilgpt2()), (32,)),
}


def workload(
    name: str, rows: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[nn.Module, Batch]:
    build, shape = MODELS[name]
    torch.manual_seed(0)
    with torch.device(device):
        model = build().to(dtype).eval()
        if isinstance(model, Logits):
            tokens = torch.randint(256, (rows, *shape))
            return model, (tokens, tokens.flatten())
        return model, (torch.randn(rows, *shape, dtype=dtype), torch.randint(10, (rows,)))


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).float(), batch[1])
