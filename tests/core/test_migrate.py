"""Checkpoints and journals of format 1 are format 2 once they are loaded."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import es
from es.cli import main
from es.core import checkpoint, journal, migrate
from tests.stored.release_0_1_0 import library, machine
from tests.support import same

FIRST, SECOND = (Path(__file__).parents[1] / "stored" / f"release_0_{minor}_0" for minor in (1, 2))
RULES = ("views", "padding_rows", "guarded")


def keys_of(state):
    """The nested keys that a format fixes. What a strategy learns under "moments" is named by the model."""
    if not isinstance(state, dict):
        return None
    return {key: keys_of(part) for key, part in state.items() if key not in ("moments", "probing")}


def entries_of(path):
    return journal.following(path, 0)[0]


def write_journal(path, *entries):
    path.write_bytes(b"".join(map(journal.to_line, entries)))
    return path


def old_line(step, **more):
    return {"step": step, "float32": "", "plan": [2, True, 8], **more}


@pytest.mark.parametrize("case", ["openes-adam", "ars", "bounded-cma", "activity"])
def test_a_checkpoint_of_format_1_gets_every_key_that_is_written_today(case):
    saved = checkpoint.decode(checkpoint.read(FIRST / "checkpoints" / case, print))
    before = checkpoint.encode(saved)
    trainer = library.PROGRAMS[case]().trainer
    turned = migrate.trainer_state(saved, trainer.unsearched())
    turned["strategy"] = migrate.strategy_state(turned["strategy"], trainer.strategy.settings())
    trainer.load_state_dict(saved)
    today = trainer.state_dict()
    assert today["format"] == today["strategy"]["format"] == 2
    assert today.keys() <= turned.keys()
    for part in ("settings", "state"):
        assert keys_of(today["strategy"][part]).items() <= keys_of(turned["strategy"][part]).items()
    assert today["strategy"]["settings"] == turned["strategy"]["settings"]
    assert checkpoint.encode(saved) == before, "the caller's state is left as it was"


def test_a_strategy_alone_loads_its_state_of_format_1():
    saved = checkpoint.decode(checkpoint.read(FIRST / "checkpoints" / "bounded-cma", print))["strategy"]
    strategy = library.PROGRAMS["bounded-cma"]().trainer.strategy
    strategy.load_state_dict(saved)
    assert (strategy.generation, strategy.mean.tolist()) == (library.SAVED_AT, saved["mean"]["x"].tolist())


def test_a_search_of_variables_in_format_1_keeps_its_margins_and_its_first_range():
    space = {"x": es.Float(0, 1), "n": es.Int(0, 5), "kind": es.Choice(["a", "b"])}
    first, second = es.CMAES(space, sigma=0.01), es.CMAES(space)
    first.tell(population := first.ask(), [point["x"] for point in population])
    saved = first.state_dict()
    del saved["format"]
    learnt = saved["state"]
    learnt["box"] = learnt["box"]["unit"]
    learnt["history"]["first range"] = learnt["history"].pop("first_range")
    learnt["waiting points"] = learnt.pop("waiting_points")
    second.load_state_dict(saved)
    assert checkpoint.encode(second.state_dict()) == checkpoint.encode(first.state_dict())


def test_a_checkpoint_of_the_first_release_goes_on_with_no_noise_in_its_padding_row():
    program = library.PROGRAMS["faulty-padding-openes"]()
    program.trainer.load(FIRST / "checkpoints" / "faulty-padding-openes")
    mean, member = program.model.weight, program.trainer.strategy.ask().state_dict(0)["weight"]
    assert (member == mean).all(1).nonzero().flatten().tolist() == [program.model.padding_idx]


def test_a_policy_that_was_saved_with_no_action_scale_gets_a_neutral_one():
    def policy():
        model = nn.Linear(2, 2)
        model.scale = nn.Module()
        model.scale.register_buffer("centres", torch.full((2,), 20.0))
        model.scale.register_buffer("units", torch.full((2,), 5.0))
        return model, es.Trainer(es.OpenES(model), lambda *_: 0.0)

    state = policy()[1].state_dict() | {"module": {}}
    model, trainer = policy()
    with pytest.raises(es.InputError, match="another model"):
        trainer.load_state_dict(state)
    del state["format"]
    trainer.load_state_dict(state)
    assert (model.scale.centres.tolist(), model.scale.units.tolist()) == ([0, 0], [1, 1])


def test_a_later_format_is_refused(tmp_path):
    trainer = es.Trainer(es.OpenES([0.0]), lambda *_: 0.0)
    for holder in (trainer, trainer.strategy):
        with pytest.raises(es.InputError, match="format 3, from a later Seedwise"):
            holder.load_state_dict(holder.state_dict() | {"format": 3})
    with pytest.raises(es.InputError, match="format 3, from a later Seedwise"):
        entries_of(write_journal(tmp_path / "journal", {"step": 0, "format": 3}))


def test_each_line_of_a_stored_journal_gets_the_rules_of_its_release():
    for path, guarded in ((FIRST / "runs" / "faulty-padding-openes", False), (SECOND / "runs" / "run", True)):
        entries = entries_of(path / "journal.log")
        assert len(entries) >= 2
        for entry in entries:
            assert [entry[key] for key in (*RULES, "graphs")] == [[], [], guarded, []]
            assert entry["plan"][3:] == [False]
            assert entry["philox"]


def test_rules_and_graphs_of_format_1_hold_until_a_later_line_states_others(tmp_path):
    revised = {"revision": 1, "views": [], "padding_rows": [[0, 1]], "graphs": ["1f", "none"]}
    today = old_line(4, plan=[2, True, 8, True], graphs=["2e"], views=[], padding_rows=[], guarded=True)
    lines = {"step": 0, "format": 1}, old_line(1), old_line(2, **revised), old_line(3), copy.deepcopy(today)
    *turned, last = entries_of(write_journal(tmp_path / "journal", *lines))
    found = [(entry["padding_rows"], entry["guarded"], entry["graphs"]) for entry in turned]
    assert found == [([], False, []), ([[0, 1]], True, ["none"]), ([[0, 1]], True, ["none"])]
    assert last == today


def test_lines_of_format_1_are_not_used_without_the_first_line(tmp_path):
    assert journal.following(write_journal(tmp_path / "journal", old_line(1)), 0) == ([], True)


@pytest.mark.parametrize("case", ["faulty-padding-openes", "faulty-spike-in-journal"])
def test_a_journal_that_began_in_format_1_replays_across_the_change(case, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # A task's folder is added to it.
    run = machine.copy_run(case, tmp_path)
    began = (run / "journal.log").read_bytes()
    for steps in ("5", "6", "8"):  # The first resume takes no step.
        assert main(["train", "--resume", "--out", str(run), "--workers", "1", "--steps", steps]) == 0
    assert (run / "journal.log").read_bytes().startswith(began)
    assert [entry["guarded"] for entry in entries_of(run / "journal.log")] == [False] * 5 + [True] * 3
    assert main(["replay", str(run), "--out", str(tmp_path / "again")]) == 0
    assert same(*(load_file(folder / "model.safetensors") for folder in (run, tmp_path / "again")))


@pytest.mark.parametrize("case", ["snes", "cga"])
def test_a_resumed_run_goes_on_with_the_present_noise_and_replays_across_the_change(case, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    run = machine.copy_run(case, tmp_path)
    assert main(["train", "--resume", "--out", str(run), "--workers", "1", "--steps", "8"]) == 0
    assert ["philox" in entry for entry in entries_of(run / "journal.log")] == [True] * 5 + [False] * 3
    assert main(["replay", str(run), "--out", str(tmp_path / "again")]) == 0
    # The stored checkpoint has the rounding of the machine that wrote it.
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (run, tmp_path / "again")))


def test_a_journal_of_the_second_release_replays_to_its_weights(tmp_path):
    run = shutil.copytree(SECOND / "tables" / "table", tmp_path / "run")
    for path in (run / "config.toml", run / "provenance.json"):
        path.write_text(path.read_text().replace("@INPUTS@", str(tmp_path)))
    assert main(["replay", str(run), "--out", str(tmp_path / "again")]) == 0
    assert len(entries_of(run / "journal.log")) == json.loads((run / "summary.json").read_text())["steps"]
    assert same(*(load_file(folder / "model.safetensors") for folder in (run, tmp_path / "again")))
