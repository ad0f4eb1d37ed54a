"""The `backprop-baseline` command. It imports torch only once the arguments are known to be good."""

from __future__ import annotations

from collections.abc import Sequence

from backprop_baseline.settings import BASELINE
from es.run import command_line

_EXAMPLES = """examples:
  backprop-baseline train gym:Hopper-v5 --seconds 300
  backprop-baseline train book.txt --workers 4 --parallel zero3
  backprop-baseline train labels.jsonl --model NAME_OR_FOLDER --objective choice --lora 8"""


def _main(arguments: list[str]) -> int:
    parser, commands = command_line.make_parser("backprop-baseline", "The backprop baseline of Seedwise.")
    train_parser = commands.add_parser("train", help=command_line.TRAIN_HELP, allow_abbrev=False)
    command_line.add_train_flags(train_parser, BASELINE, _EXAMPLES)
    flags = command_line.parse(parser, commands, arguments)
    request = command_line.train_request(flags, BASELINE)
    if request.needs_launch:
        return command_line.launch_train(request, arguments, survive=False)

    command_line.import_torch("torch._dynamo")  # Torch's optimizers import it, and it is nearly as large.
    from backprop_baseline.command import train

    return train(request)


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.guarded("backprop-baseline", _main, argv)
