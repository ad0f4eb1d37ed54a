"""Taking the steps of a run's journal again, for `es replay`."""

from __future__ import annotations

import itertools
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import journal, tensor_files
from es.core.errors import InputError, check_same
from es.core.files import read_text
from es.core.muon import WithRoles
from es.core.observations import ObservationNorm
from es.core.space.parameters import Tie, layout
from es.data.task import LoadedTask
from es.distributed.worker import pick_device
from es.lm.settings import PromptSettings
from es.lm.task.base import load_base
from es.run import inputs, provenance, remarks
from es.run.es_learner import make_strategy
from es.run.folder import RunFolder, rows_after
from es.run.kinds import kind_of
from es.run.load import load_task
from es.run.places import JOURNAL, MODEL, START, SUMMARY, check_free
from es.run.settings import EsSettings
from es.strategies.methods import strategy_class
from es.strategies.stepping import SteppingStrategy
from es.trainer import Trainer

Tensors = dict[str, torch.Tensor]
_MAX_SUMMARY_BYTES = 2**26


def rebuild(folder: Path, settings: EsSettings, step: int | None, out: Path) -> None:
    """`step` None is the last one."""
    kind = strategy_class(settings.method)
    if kind.engine == "probes":
        raise InputError(
            f"{kind.__name__}'s updates read the data, so its runs cannot be replayed: use their checkpoints"
        )
    check_free(out, overwrite=False)
    header = next(journal.scan(folder / JOURNAL), (None,))[0]
    if header is None or header["step"] != 0:
        raise InputError(f"{folder / JOURNAL} is missing, or its first line is damaged")
    entries, dropped = journal.following(folder / JOURNAL, 0)
    if step is not None and step > len(entries):
        raise InputError(f"{folder / JOURNAL} {'is damaged after' if dropped else 'ends at'} step {len(entries)}")
    torch.set_num_threads(settings.threads or 1)

    base = None
    if "base" in header:
        base = load_base(settings.seen_as(PromptSettings), header["base"].get("labels"))
        if journal.weights_hash(base.model) != header["base"]["sha256"]:
            raise InputError(f"{settings.model} does not have the weights that the run began from: give --model")
        tensors = dict(base.model.state_dict())
    else:
        tensors = tensor_files.load(folder / START)
    entries = entries[:step]
    module = _stand_in(header, tensors)
    task = None
    if entries and kind_of(settings.task).is_user_code:  # Our own models keep no statistics but the observations'.
        if (buffers := _known_buffers(folder, header, tensors, len(entries))) is not None:
            tensors |= buffers
        else:
            task = _task_at_the_start(folder, settings, header, tensors)
            module = task.task.model
    strategy, chosen = make_strategy(settings, module, header["maximize"])
    settings = settings.over(chosen)
    loss = (lambda *_: 0.0) if task is None else task.task.loss
    trainer = Trainer(strategy, loss, comm="local", **settings.keywords(["precision"]))
    if isinstance(strategy, SteppingStrategy):
        strategy.scales = header.get("scales")
    for done, entry in enumerate(entries):
        trainer.redo(entry, ... if task is None else task.batch(done, settings.batch_size or 0))
    searched = [tensor.detach() for tensor in strategy.space.tensors]
    for index, fields in entries[-1]["views"] if entries else []:  # In the start weights a view has memory of its own.
        tie = Tie(*fields)
        searched[index].copy_(tie.of(searched[tie.owner].unsqueeze(0))[0])
    if task is not None:
        tensors = module.state_dict()
    steps = trainer.strategy.generation

    with closing(RunFolder(out, 0)) as result:
        result.write_config(settings)
        result.write_provenance(provenance.read(folder))
        result.cut(0)
        for row in itertools.islice(rows_after(folder, 0), steps):
            result.append(row, None)
        if base is None:
            result.write_weights(MODEL, tensors, **remarks.read(folder / START))
        else:
            result.write_model(base.model, base.as_pretrained(samples=list))
    print(f"step {steps} is in {out}" + (": the journal is damaged after it" if dropped and step is None else ""))


def _known_buffers(folder: Path, header: dict[str, Any], start: Tensors, step: int) -> Tensors | None:
    """The tensors that the journal does not rebuild, at `step`. None if only the data can tell.

    They are known at the run's last step, and at any step if they ended as they began.
    """
    rebuilt = {name for names in header["searched"] for name in names}
    rebuilt |= {prefix + key for prefix in header["norms"] for key in ObservationNorm(1).state_dict()}
    if not (names := start.keys() - rebuilt):
        return {}
    if not ((folder / SUMMARY).exists() and (folder / MODEL).exists()):
        return None
    end = tensor_files.load(folder / MODEL)
    check_same(f"{folder / MODEL} is of another model", layout(end), layout(start))
    is_last = step == json.loads(read_text(folder / SUMMARY, _MAX_SUMMARY_BYTES))["steps"]
    if is_last or all(torch.equal(end[name], start[name]) for name in names):
        return {name: end[name] for name in names}
    return None


def _task_at_the_start(folder: Path, settings: EsSettings, header: dict[str, Any], start: Tensors) -> LoadedTask:
    why = "the model's buffers, such as a batch norm's statistics, are not in the journal, so this step needs the task"
    try:
        task = load_task(settings, pick_device(settings.device, 0))
    except InputError as error:
        way_out = f"The last step of a run that has stopped needs only its {MODEL} and {SUMMARY}"
        raise InputError(f"{why} ({error}). {way_out}") from None
    began, now = provenance.read(folder), inputs.survey(settings, task, task.batch(0, settings.batch_size or 0))
    if inputs.data_have_changed(began, now):
        raise InputError(f"{why}. Its data have changed since the run began: restore them")
    for doubt in inputs.doubts(began, now):
        print(f"seedwise: {doubt}", file=sys.stderr)
    model = task.task.model
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    check_same(f"{folder / START} is of another model", layout(start), layout(own))
    model.load_state_dict(start, strict=False)
    searched = {names[0] for names in header["searched"]}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in searched)
    return task


def _stand_in(header: dict[str, Any], tensors: Tensors) -> nn.Module:
    """A module with no forward pass, over the memory of the searched tensors and the observation statistics."""
    parameters, norms = nn.ParameterList(), nn.ModuleList()
    try:
        for name, *ties in header["searched"]:
            parameters.append(nn.Parameter(tensors[name]))
            tensors.update(dict.fromkeys(ties, tensors[name]))
        for prefix in header["norms"]:
            norms.append(norm := ObservationNorm(len(tensors[prefix + "mean"])))
            norm.load_state_dict({key: tensors[prefix + key] for key in norm.state_dict()}, assign=True)
    except KeyError as error:
        raise InputError(f"the start weights are of another model: they have no {error}") from None
    return WithRoles([parameters, norms], header.get("roles", []))
