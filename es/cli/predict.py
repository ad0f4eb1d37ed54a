"""`es predict`: a run's model, on new data."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from es.core import stages, stored
from es.core.errors import InputError
from es.core.files import check_out
from es.core.settings import Table, from_flags
from es.data.settings import DataSettings
from es.run import command_line, provenance
from es.run.config import ES
from es.run.kinds import kind_of, load_task
from es.run.manifest import BEST, MODEL

_NOTATION = [ES.settings[name] for name in ("encoding", "decimal", "dates")]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("input", metavar="INPUT", type=Path, help="a table, an image or a folder of them, or arrays")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="a .csv or .jsonl file")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N")
    for setting in _NOTATION:
        setting.add_flag(parser)


def run(flags: argparse.Namespace) -> int:
    config = ES.read_stored(flags.folder, of_either=True)
    if edit := ES.edit_of(flags.folder):
        raise InputError(f"{edit}: put that back")
    if kind_of(config).settings is not DataSettings:
        raise InputError(
            f"es predict is for runs on tables, images and arrays, and {flags.folder} is of {config['task']}: "
            "load its weights into your model"
        )
    notation = from_flags(flags, _NOTATION)
    if not flags.input.exists():
        raise InputError(f"there is no file or folder {flags.input}")
    check_out(flags.out, (".csv", ".jsonl"), flags.overwrite, flags.input)

    command_line.import_torch()
    from es.data import predict, supervised
    from es.data.examples import Recipe
    from es.distributed.worker import pick_device
    from es.run.weights import load_weights, read_best

    with stages.shown_alone():
        best = read_best(flags.folder)
        recipe = Recipe(**_recipe(flags.folder / (MODEL if best is None else BEST), config))
        model = supervised.make_model(recipe, config["model"])
        load_weights(flags.folder, model, best=best is not None)
        model.to(pick_device(flags.device, 0))
        inputs = predict.read_inputs(flags.input, recipe, notation, _notify)
        count = predict.write(flags.out, predict.predictions(model, recipe.classes, inputs))
    which = "the last model" if best is None else f"the best model, from step {best.step},"
    print(f"{count:,} predictions of {which} are in {flags.out}")
    return 0


def _notify(message: str) -> None:
    print(f"seedwise: {message}", file=sys.stderr)


def _recipe(weights: Path, config: Table) -> Table:
    """Weights that were saved without one need their training data, for the names of the classes."""
    import torch

    if not weights.exists():
        raise InputError(f"{weights.parent} has no model yet: finish its run with --resume")
    if (recipe := stored.remarks(weights).get("recipe")) is not None:
        return recipe
    task = load_task(config, torch.device("cpu"))
    if provenance.read(weights.parent).data not in (None, task.data_checksum):
        raise InputError(f"the data of {weights.parent} have changed, and only they name its classes: restore them")
    return task.recipe or {}
