"""How near to autograd's gradient is each layer's estimate, and how much of the gap is bias? Nothing here is timed.

One estimate has both noise and bias. For the bias alone, estimates of one batch are drawn with many seeds. Any two
of them have independent noise, so the mean of their products is the squared length of their expectation.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

import backprop_baseline
import es
from es.data.builtin import next_byte_loss
from es.data.supervised import cross_entropy
from es.run.kinds import load_task
from experiments import harness
from experiments.activity.tune import sources

DRAWS, TRAINING_STEPS = 6, 100
ESTIMATORS = {"local": {}, "local, 4 probes": {"probes": 4}, "full": {"estimator": "full"}}
PRETRAINED = "distilbert/distilgpt2"


class Subject(NamedTuple):
    name: str
    model: nn.Module
    loss: Callable[..., torch.Tensor]
    batch: Any
    estimators: tuple[str, ...] = tuple(ESTIMATORS)
    draws: int = DRAWS


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


class Encoder(nn.Module):
    """Torch's own, with its norms after the sums, and a causal mask."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 64)
        self.positions = nn.Parameter(torch.zeros(64, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(64, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.head(self.blocks(self.embed(x) + self.positions, mask))


def trained(name: str, model: nn.Module, task: es.Task, loss: Callable[..., torch.Tensor], size: int) -> Subject:
    """At the start a branch adds little to its stream, which would flatter any shortcut."""
    trainer = backprop_baseline.Trainer(model, loss, optimizer="muon", lr=0.01)
    for step in range(TRAINING_STEPS):
        trainer.step(task.batch(step, size))
    return Subject(name, model, loss, task.batch(TRAINING_STEPS, size))


def subjects(data: str, text: str) -> Iterator[Subject]:
    torch.manual_seed(0)
    bytes_ = load_task({"task": text, "model": "transformer"}, harness.CPU).task
    yield trained("built-in", bytes_.model, bytes_, next_byte_loss, 8)
    yield trained("TransformerEncoder", Encoder(), bytes_, next_byte_loss, 8)._replace(estimators=("local",))
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=4, **sizes))
    yield trained("Llama", Logits(llama), bytes_, next_byte_loss, 8)._replace(estimators=("local",))

    images = load_task({"task": "fashion-mnist", "data": data, "model": "cnn"}, harness.CPU).task
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [2, 2, 2], "num_labels": 10}
    config = transformers.ResNetConfig(num_channels=1, layer_type="basic", **sizes)
    resnet = Logits(transformers.ResNetForImageClassification(config)).train()
    yield trained("ResNet", resnet, images, lambda model, b: cross_entropy(model, (b[0].float(), b[1])), 32)

    model = Logits(transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(Path(text).read_text()[5000:8000]).input_ids
    yield Subject("distilgpt2", model, next_byte_loss, torch.tensor(tokens[:66]).view(2, 33), tuple(ESTIMATORS)[:2], 3)


def estimate(subject: Subject, seed: int, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The gradients that the optimizer is given."""
    model, found = copy.deepcopy(subject.model), []

    class Listener(torch.optim.SGD):
        def step(self, closure: Any = None) -> None:
            found.extend(leaf.grad.flatten() for leaf in self.param_groups[0]["params"])

    es.Trainer(es.ActivityES(model, optimizer=Listener, damping=0, seed=seed, **options), subject.loss).step(
        subject.batch
    )
    return {name: each for (name, p), each in zip(model.named_parameters(), found, strict=True) if p.ndim > 1}


def cosines(subject: Subject, options: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """`expected` is None where the draws are too noisy to show their expectation."""
    subject.model.zero_grad()
    subject.loss(subject.model, subject.batch).mean().backward()
    draws = [estimate(subject, seed, options) for seed in range(subject.draws)]
    results = {}
    for name, parameter in subject.model.named_parameters():
        if name in draws[0]:
            each = torch.stack([draw[name] for draw in draws]).double()
            along = each @ nn.functional.normalize(parameter.grad.flatten().double(), dim=0)
            products = each @ each.T
            square = (products.sum() - products.trace()) / (len(each) * (len(each) - 1))
            is_clear = square > 0.02 * products.diagonal().mean()
            expected = round(float(along.mean() / square.sqrt()), 3) if is_clear else None
            results[name] = {"one": round(float((along / each.norm(dim=1)).mean()), 3), "expected": expected}
    return results


def main() -> None:
    options, results = sources(__doc__).parse_args(), {}
    for subject in subjects(options.data, options.text):
        for name in subject.estimators:
            found = results[f"{subject.name}: {name}"] = cosines(subject, ESTIMATORS[name])
            for key in ("one", "expected"):
                values = sorted(each[key] for each in found.values() if each[key] is not None) or [None]
                print(subject.name, name, key, "least, median:", values[0], values[len(values) // 2], flush=True)
    harness.save(Path(__file__).with_name("bias.json"), results)


if __name__ == "__main__":
    main()
