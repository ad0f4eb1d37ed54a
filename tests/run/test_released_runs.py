"""What the releases stored opens whole: it evaluates, replays to its weights, and resumes.

stored/write.py wrote the fixtures of 0.1.0, and says how each run was cut. Release 0.2.0 ran `es sweep` on its plan.
"""

import json
import shutil
import sys
import tomllib
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import backprop_baseline.cli
import es.cli
from es.core.population import Population
from tests.stored.release_0_1_0 import library, machine
from tests.support import same

STORED = Path(machine.__file__).parent
EXACT = {"rtol": 0, "atol": 0}
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def read_expected():
    """Tensors by name, under keys such as ("runs", "cma", "resumed")."""
    groups = defaultdict(dict)
    for key, tensor in load_file(STORED / "expected.safetensors").items():
        kind, case, result, name = key.split("/")
        groups[kind, case, result][name] = tensor
    return dict(groups)


def is_faulty(case):
    """Whether it met a fault of that release, which also rounded half-precision members to the nearest value."""
    return case.startswith("faulty") or case == "openes-bfloat16"


EXPECTED = read_expected()
RUNS = sorted(case for kind, case, result in EXPECTED if (kind, result) == ("runs", "resumed"))
REPLAYED = [case for case in RUNS if ("runs", case, "replayed") in EXPECTED]


@pytest.fixture(scope="module")
def tolerance():
    """None at all where this machine rounds as the one that wrote the fixtures did."""
    torch.set_num_threads(1)
    if machine.arithmetic() == (STORED / "arithmetic.txt").read_text().strip():
        return EXACT
    warnings.warn(f"this machine rounds otherwise, so the stored runs are held to {CLOSE}", stacklevel=1)
    return CLOSE


@pytest.fixture
def run(case, tmp_path, monkeypatch):
    """A copy of the stored run, with its inputs beside it."""
    monkeypatch.setattr(sys, "path", sys.path.copy())  # A task's folder is added to it.
    return machine.copy_run(case, tmp_path)


@pytest.fixture
def released_noise(monkeypatch):
    """The release took the expected later steps with Gaussian noise and bits from Philox."""
    monkeypatch.setattr(Population, "is_from_philox", True)


def stored_method(case):
    """None for the baseline."""
    return tomllib.loads((STORED / "runs" / case / "config.toml").read_text()).get("method")


def resume(case, run, *flags):
    main = es.cli.main if stored_method(case) else backprop_baseline.cli.main
    assert main(["train", "--resume", "--out", str(run), "--workers", "1", *flags]) == 0


def replay(run, out):
    assert es.cli.main(["replay", str(run), "--out", str(out)]) == 0
    return load_file(out / "model.safetensors")


@pytest.fixture(autouse=True)
def released_optimizer(monkeypatch):
    """With the weights that the release shipped, a run of the learned optimizer must go on as it would have."""
    monkeypatch.setattr("backprop_baseline.learned.SHIPPED", STORED.parent / "release_0_2_0" / "learned.safetensors")


def as_tensors(losses):
    return {"loss": torch.tensor(losses, dtype=torch.float64)}


def closeness(case):
    """That release drew other signs for a layer's probes, which changes a step at second order in sigma."""
    return {"rtol": 2e-4, "atol": 2e-4} if case == "activity" else CLOSE


def check_end(case, run):
    """A part of the state that was lost, such as the moments of Adam, would lead elsewhere."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = as_tensors([row["loss"] for row in rows])
    torch.testing.assert_close(losses, EXPECTED["runs", case, "losses"], **closeness(case))
    torch.testing.assert_close(
        load_file(run / "model.safetensors"), EXPECTED["runs", case, "resumed"], **closeness(case)
    )


@pytest.mark.parametrize("case", [case for case in RUNS if not is_faulty(case)])
@pytest.mark.usefixtures("released_noise")
def test_a_run_resumes_with_its_whole_state(case, run):
    resume(case, run)
    check_end(case, run)


@pytest.mark.parametrize("case", REPLAYED)
def test_a_run_replays_to_the_released_bits(case, run, tolerance, tmp_path):
    if stored_method(case) == "openes":
        tolerance = EXACT  # It promises the same bits on any machine.
    found, expected = replay(run, tmp_path / "again"), dict(EXPECTED["runs", case, "replayed"])
    if case == "openes-stateful":  # The fixture has the batch norm's statistics of the start.
        assert found["2.num_batches_tracked"] == 5
        expected |= {name: found[name] for name in found if name.startswith(("2.running", "2.num"))}
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("case", [case for case in RUNS if is_faulty(case)])
def test_a_faulty_run_goes_on_under_the_present_rules_and_replays_across_the_change(case, run, tolerance, tmp_path):
    """The first resume takes no step."""
    for steps in ("5", "6", "8"):
        resume(case, run, "--steps", steps)
    lines = [json.loads(line[9:]) for line in (run / "journal.log").read_text().splitlines()]
    assert [line["step"] for line in lines if "guarded" in line] == [6, 7, 8]
    weights = load_file(run / "model.safetensors")
    if case not in ("faulty-spike-in-journal", "openes-bfloat16"):  # Its fault is in a stored step, or alters no rank.
        assert not same(weights, EXPECTED["runs", case, "resumed"])
    if case in REPLAYED:
        torch.testing.assert_close(
            replay(run, tmp_path / "again"), weights, **(EXACT if stored_method(case) == "openes" else tolerance)
        )


@pytest.mark.parametrize("case", [case for case in REPLAYED if stored_method(case) in ("cma", "snes", "cga")])
def test_a_journal_with_both_kinds_of_noise_replays_to_its_weights(case, run, tolerance, tmp_path):
    resume(case, run, "--steps", "8")
    weights = load_file(run / "model.safetensors")
    assert not same(weights, EXPECTED["runs", case, "resumed"])
    torch.testing.assert_close(replay(run, tmp_path / "again"), weights, **tolerance)


@pytest.mark.parametrize("case", ["openes-decay-to-start", "cma", "activity", "gym-pendulum", "baseline-adamw"])
@pytest.mark.usefixtures("released_noise")
def test_a_run_resumes_from_the_checkpoint_before_its_first_step(case, run):
    (run / "checkpoints" / "checkpoint-000002.safetensors").unlink()
    resume(case, run)
    check_end(case, run)


@pytest.mark.parametrize("case", [case for case in RUNS if case.endswith("stopped")])
def test_a_stopped_run_evaluates_to_its_summary(case, run, tolerance, capsys):
    assert es.cli.main(["eval", str(run), "--device", "cpu"]) == 0
    summary = json.loads((STORED / "runs" / case / "summary.json").read_text())
    torch.testing.assert_close(json.loads(capsys.readouterr().out), summary["test"], **tolerance)


@pytest.mark.parametrize("case", [case for case in library.PROGRAMS if is_faulty(case)])
def test_a_faulty_checkpoint_loads_whole_and_goes_on_without_the_fault(case):
    program = library.PROGRAMS[case]()
    program.trainer.load(STORED / "checkpoints" / case)
    torch.testing.assert_close(program.weights(), EXPECTED["checkpoints", case, "saved"], **EXACT)
    program.train(range(library.SAVED_AT, library.STEPS))
    assert all(weight.isfinite().all() for weight in program.weights().values())


@pytest.mark.parametrize("case", [case for case in library.PROGRAMS if not is_faulty(case)])
@pytest.mark.usefixtures("released_noise")
def test_a_checkpoint_loads_whole_and_goes_on(case, tmp_path):
    """On the way it is saved and loaded again, which must not change how it goes on."""
    folder = shutil.copytree(STORED / "checkpoints" / case, tmp_path / "checkpoints")
    first = library.PROGRAMS[case]()
    first.trainer.load(folder)
    torch.testing.assert_close(first.weights(), EXPECTED["checkpoints", case, "saved"], **EXACT)
    losses = first.train(range(library.SAVED_AT, library.SAVED_AT + 2))
    first.trainer.save(folder)

    second = library.PROGRAMS[case]()
    second.trainer.load(folder)
    losses += second.train(range(library.SAVED_AT + 2, library.STEPS))
    torch.testing.assert_close(as_tensors(losses), EXPECTED["checkpoints", case, "losses"], **closeness(case))
    torch.testing.assert_close(second.weights(), EXPECTED["checkpoints", case, "resumed"], **closeness(case))


SWEEP = STORED.parent / "release_0_2_0" / "sweep"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", sorted(path.name for path in SWEEP.glob("runs/*")))
def test_a_run_of_the_second_release_opens_unchanged_and_becomes_format_2_as_it_resumes(name, tmp_path, capsys):
    run = shutil.copytree(SWEEP / "runs" / name, tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    before, summary = contents(run), json.loads((run / "summary.json").read_text())
    assert es.cli.main(["eval", str(run), "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(summary["test"], rel=1e-5)
    assert es.cli.main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    replays = name.startswith(("openes", "sepcma"))
    if replays:
        torch.testing.assert_close(replay(run, tmp_path / "first"), load_file(run / "model.safetensors"), **CLOSE)
    assert contents(run) == before

    main = backprop_baseline.cli.main if name.startswith("ddp") else es.cli.main
    assert main(["train", "--resume", "--steps", "5", "--out", str(run)]) == 0
    config = tomllib.loads((run / "config.toml").read_text())
    assert (config["format"], config["split_by"]) == (2, "position")
    listed = set(json.loads((run / "manifest.json").read_text())["seedwise_files"])
    assert {path.name for path in run.iterdir()} - listed == {"manifest.json", "checkpoints", "notes.txt"}
    if replays:
        torch.testing.assert_close(replay(run, tmp_path / "second"), load_file(run / "model.safetensors"), **CLOSE)


def test_a_released_sweep_knows_its_finished_runs_and_no_others(tmp_path, capsys):
    sweep = shutil.copytree(SWEEP, tmp_path / "sweep")
    command = ["sweep", str(sweep / "plan.toml"), "--out", str(sweep / "runs"), "--dry-run"]
    assert es.cli.main(command) == 0
    assert "5 runs and 0 trials, of which 0 and 0 are left" in capsys.readouterr().out
    (sweep / "plan.toml").write_text((sweep / "plan.toml").read_text().replace("rank = 2\n", ""))
    assert es.cli.main(command) == 0
    assert "of which 1 and 0 are left" in capsys.readouterr().out
