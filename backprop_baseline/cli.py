"""The `backprop-baseline` command. It imports torch only once the arguments are known to be good."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from backprop_baseline.options import OPTIMIZERS, PIPELINE_SCHEDULES, SCHEMES
from es.errors import InputError
from es.run import command_line
from es.settings.config import COMMON, TASK, Config, Setting, choice, integer, number, switch, text
from es.tasks.names import BUILT_IN

SETTINGS = [
    dataclasses.replace(TASK, help=f"{', '.join(BUILT_IN)}, FILE.npz, FILE.txt or FILE.py:NAME"),
    Setting("optimizer", "NAME", choice(OPTIMIZERS), ", ".join(OPTIMIZERS)),
    Setting("optimizer_weights", "FILE", text, "for learned: your own weights, as safetensors"),
    Setting("momentum", "R", number(zero=True), "for sgd"),
    Setting("clip", "NORM", number(), "the longest gradient"),
    Setting("microbatches", "N", integer(1), "cut each worker's rows into N and accumulate", fixed=False),
    Setting("recompute", "ON", switch, "on: activation checkpointing", fixed=False),
    Setting("offload", "ON", switch, "on: keep the optimizer's state on the host", fixed=False),
    Setting("parallel", "SCHEME", choice(SCHEMES), ", ".join(SCHEMES)),
    Setting("powersgd", "RANK", integer(1), "for ddp: compress gradients to this rank"),
    Setting("local_steps", "N", integer(1), "for ddp: local SGD, averaging the weights every N steps"),
    Setting("pipeline_schedule", "NAME", choice(PIPELINE_SCHEDULES), ", ".join(PIPELINE_SCHEDULES), fixed=False),
    Setting("stages", "N", integer(1), "for pipeline: stages on each worker", fixed=False),
    Setting("data_parallel", "N", integer(1), "for pipeline: N sharded copies of it", fixed=False),
    *COMMON,
]

# For AdamW, by (data, model). Chosen on validation data by experiments/accuracy/tune.py.
TUNED: dict[tuple[str, str], Config] = {
    ("digits", "cnn"): {"lr": 0.0075, "batch_size": 64},
    ("digits", "linear"): {"lr": 0.0075, "batch_size": 256},
    ("digits", "mlp"): {"lr": 0.00048, "batch_size": 128},
    ("digits", "transformer"): {"lr": 0.003, "batch_size": 16},
    ("fashion-mnist", "cnn"): {"lr": 0.0075, "batch_size": 32},
    ("fashion-mnist", "linear"): {"lr": 0.003, "batch_size": 32},
    ("fashion-mnist", "mlp"): {"lr": 0.003, "batch_size": 256},
    ("fashion-mnist", "transformer"): {"lr": 0.003, "batch_size": 16},
    ("txt", "transformer"): {"lr": 0.0075, "batch_size": 8},
}


def with_defaults(given: Config) -> Config:
    kind = command_line.checked_kind(given)
    if kind in ("gym", "jsonl"):
        raise InputError("the baseline needs a loss that has a gradient, and rewards have none: use es train")
    config = command_line.with_task_defaults({"batch_size": 128} | given, kind)
    general = {"optimizer": "adamw", "parallel": "ddp", "lr_schedule": "linear"}
    if config.get("optimizer") == "learned":
        if config.setdefault("lr_schedule", "constant") != "constant":
            raise InputError("--lr-schedule does not apply to the learned optimizer, which has its own")
        return general | config
    if config.get("optimizer") == "sgd":
        return general | {"lr": 0.03} | config
    tuned = {} if kind == "py" else TUNED.get(command_line.tuning_key(config), {})
    return general | {"lr": 1e-3} | config | tuned | given


def _main(arguments: list[str]) -> int:
    parser, commands = command_line.make_parser("backprop-baseline", "The backprop baseline of Seedwise.")
    command_line.add_train(commands, SETTINGS)
    flags = command_line.parse(parser, commands, arguments)
    request = command_line.train_request(flags, SETTINGS, with_defaults)
    if request.needs_launch:
        return command_line.launch_train("backprop_baseline", request, arguments, survive=False)

    command_line.import_torch()
    from backprop_baseline.command import train

    return train(request)


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.guarded("backprop-baseline", _main, argv)
