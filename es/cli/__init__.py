"""The `es` command.

Each subcommand is a module with `add_flags(parser)`, and `run(flags)`, which returns the exit status. Only the one that
is asked for is imported, and it imports torch only once its flags are known to be good.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import es
from es.run import command_line

COMMANDS = {  # with each one's module and help
    "train": ("train", command_line.TRAIN_HELP),
    "join": ("join", "help a run that has --listen"),
    "eval": ("evaluate", "print the metrics of a run's model as JSON"),
    "predict": ("predict", "write a run's predictions for new rows, images or arrays"),
    "compare": ("compare", "measure the barrier between two runs' weights"),
    "prompts": ("prompts", "write arithmetic prompts to fine-tune on"),
    "replay": ("replay", "rebuild a step's model from a run's journal"),
    "sweep": ("sweep", "run both trainers over a grid, and report"),
    "minimize": ("minimize", "tune the arguments of a program that prints a number"),
    "report": ("report", "turn run folders into one HTML page"),
    "doctor": ("doctor", "check MPI, devices and threads; with a task, say what its workers would lose to the update"),
}


def _main(arguments: list[str]) -> int:
    parser, commands = command_line.make_parser("es", es.__doc__)
    asked = next((word for word in arguments if word in COMMANDS), None)
    for name, (module, words) in COMMANDS.items():
        own = commands.add_parser(name, help=words, allow_abbrev=False)
        if name == asked:
            command = importlib.import_module(f"es.cli.{module}")
            command.add_flags(own)
    # All that follows the two dashes is the program's own, and argparse would read some of it.
    end = arguments.index("--") if asked == "minimize" and "--" in arguments else len(arguments)
    flags = command_line.parse(parser, commands, arguments[:end])
    flags.program = arguments[end + 1 :]
    return command.run(flags)


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.guarded("es", _main, argv)
