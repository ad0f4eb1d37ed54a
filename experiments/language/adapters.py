"""What do an adapter and a quantized base save, in the time of a step and in memory?"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import es
from es.core.batches import tensors_in
from es.lm.settings import PromptSettings
from es.lm.task.base import load_base
from experiments import harness
from experiments.language.memory import MODEL, SEQUENCES, loss, strategy, tokens

MEMBERS = 16
CASES: dict[str, dict[str, Any]] = {
    "whole model": {},
    "LoRA": {"lora": 8},
    "LoRA, int8 base": {"lora": 8, "quantize": "int8"},
    "LoRA, 4-bit base": {"lora": 8, "quantize": "4bit"},
}


def held_bytes(trainer: es.Trainer) -> int:
    """Of the weights and all training state. Tied tensors count once."""
    model = trainer.strategy.space.module
    tensors = [*model.parameters(), *model.buffers(), *tensors_in(trainer.checkpoint_state())]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def main() -> None:
    models = {name: load_base(PromptSettings(model=MODEL, **flags)).model for name, flags in CASES.items()}
    trainers = {name: es.Trainer(strategy(model, MEMBERS), loss) for name, model in models.items()}
    steps = {name: partial(trainer.step, tokens(SEQUENCES)) for name, trainer in trainers.items()}
    seconds = harness.side_by_side(steps, 5)
    results = {name: {"seconds": seconds[name], "bytes": held_bytes(trainer)} for name, trainer in trainers.items()}
    print(json.dumps(results, indent=1))
    harness.save(Path(__file__).with_name("adapters.json"), results)


if __name__ == "__main__":
    main()
