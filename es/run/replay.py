"""Taking the steps of a run's journal again, for `es replay`."""

from __future__ import annotations

import sys
from contextlib import closing
from pathlib import Path

import torch
from torch import nn

from es.core import journal, stored, tensor_files
from es.core.errors import InputError, check_same
from es.core.muon import WithRoles
from es.core.observations import ObservationNorm
from es.core.settings import Table
from es.core.space.parameters import Tie, layout
from es.data.task import LoadedTask
from es.distributed.transport import Transport
from es.distributed.worker import pick_device
from es.lm.settings import PromptSettings
from es.lm.task.base import load_base
from es.run import changes, provenance
from es.run.config import ES
from es.run.evolution import make_strategy
from es.run.kinds import kind_of, load_task
from es.run.manifest import JOURNAL, MODEL, START, SUMMARY, check_free
from es.run.results import read_summary
from es.run.resume import logged_rows
from es.run.weights import tensors_of, write_weights
from es.run.writer import RunWriter
from es.strategies.methods import strategy_class
from es.strategies.stepping import SteppingStrategy
from es.trainer import Trainer

Tensors = dict[str, torch.Tensor]


def replay(folder: Path, config: Table, step: int | None, out: Path) -> None:
    """Write the run as it was after `step`, or after its last, to the new folder `out`."""
    if (kind := strategy_class(config["method"])).engine == "probes":
        raise InputError(f"{kind.__name__}'s updates read the data, so its runs cannot be replayed: use a checkpoint")
    check_free(out, overwrite=False)
    header = next(journal.read(folder / JOURNAL), None)
    if header is None or header["step"] != 0:
        raise InputError(f"{folder / JOURNAL} is missing, or its first line is damaged")
    entries, dropped = journal.following(folder / JOURNAL, 0)
    if step is not None and step > len(entries):
        raise InputError(f"{folder / JOURNAL} {'is damaged after' if dropped else 'ends at'} step {len(entries)}")
    entries = entries[:step]
    torch.set_num_threads(config.get("threads", 1))

    base = load_base(PromptSettings.of(config), header["base"].get("labels")) if "base" in header else None
    if base is not None and journal.weights_hash(base.model) != header["base"]["sha256"]:
        raise InputError(f"{config['model']} does not have the weights that the run began from: give --model")
    tensors = tensor_files.load(folder / START) if base is None else dict(base.model.state_dict())
    has_own_buffers = entries and kind_of(config).is_user_code  # Our models keep no statistics but the observations'.
    if (buffers := _known_buffers(folder, header, tensors, len(entries)) if has_own_buffers else {}) is not None:
        tensors |= buffers
        chosen = _redo(entries, header, config, _stand_in(header, tensors), None)
    else:
        task = _task_at_the_start(folder, config, header, tensors)
        chosen = _redo(entries, header, config, task.task.model, task)
        tensors = task.task.model.state_dict()

    def write() -> None:
        writer.write_config(ES.portable(chosen | config, out), provenance.read(folder))
        writer.cut(0)
        for number, row in logged_rows(folder).items():
            if number <= len(entries):
                writer.append(row, None)
        if base is None:
            write_weights(writer.claim(MODEL), tensors, **stored.remarks(folder / START))
        else:
            writer.write_model(base.model, base.as_pretrained(samples=list))

    with closing(RunWriter(out, Transport())) as writer:
        writer.on_first(write)
    print(
        f"step {len(entries)} is in {out}" + (": the journal is damaged after it" if dropped and step is None else "")
    )


def _redo(entries: list[Table], header: Table, config: Table, module: nn.Module, task: LoadedTask | None) -> Table:
    """Step the module in place. With a `task`, its batches pass through too. Returns what the strategy has chosen."""
    strategy, chosen = make_strategy(config, module, header["maximize"])
    loss = (lambda *_: 0.0) if task is None else task.task.loss
    trainer = Trainer(strategy, loss, comm="local", precision=config["precision"])
    if isinstance(strategy, SteppingStrategy):
        strategy.scales = header.get("scales")
    for done, entry in enumerate(entries):
        trainer.redo(entry, ... if task is None else task.batch(done, config.get("batch_size", 0)))
    searched = [tensor.detach() for tensor in strategy.space.tensors]
    for index, fields in entries[-1]["views"] if entries else []:  # In the start weights a view has memory of its own.
        tie = Tie(*fields)
        searched[index].copy_(tie.of(searched[tie.owner].unsqueeze(0))[0])
    return chosen


def _known_buffers(folder: Path, header: Table, start: Tensors, step: int) -> Tensors | None:
    """The tensors that the journal does not rebuild, at `step`. None if only the data can tell.

    They are known at the run's last step, and at any step if they ended as they began.
    """
    rebuilt = {name for names in header["searched"] for name in names}
    rebuilt |= {prefix + key for prefix in header["norms"] for key in ObservationNorm(1).state_dict()}
    if not (names := start.keys() - rebuilt):
        return {}
    if not ((summary := read_summary(folder)) and (folder / MODEL).exists()):
        return None
    end = tensor_files.load(folder / MODEL)
    check_same(f"{folder / MODEL} is of another model", layout(end), layout(start))
    if step == summary["steps"] or all(torch.equal(end[name], start[name]) for name in names):
        return {name: end[name] for name in names}
    return None


def _task_at_the_start(folder: Path, config: Table, header: Table, start: Tensors) -> LoadedTask:
    why = "the model's buffers, such as a batch norm's statistics, are not in the journal, so this step needs the task"
    try:
        task = load_task(config, pick_device(config["device"], 0))
    except InputError as error:
        way_out = f"The last step of a run that has stopped needs only its {MODEL} and {SUMMARY}"
        raise InputError(f"{why} ({error}). {way_out}") from None
    began, now = provenance.read(folder), changes.survey(config, task, task.batch(0, config.get("batch_size", 0)))
    if began.has_other_data(now):
        raise InputError(f"{why}. Its data have changed since the run began: restore them")
    for doubt in began.doubts(now):
        print(f"seedwise: {doubt}", file=sys.stderr)
    model = task.task.model
    own = tensors_of(model.state_dict())
    check_same(f"{folder / START} is of another model", layout(start), layout(own))
    model.load_state_dict(start, strict=False)
    searched = {names[0] for names in header["searched"]}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in searched)
    return task


def _stand_in(header: Table, tensors: Tensors) -> nn.Module:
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
