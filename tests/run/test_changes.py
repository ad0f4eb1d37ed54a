"""A run does not go on, and is not evaluated or compared, in silence with something that has changed."""

import json
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from backprop_baseline.cli import main as baseline_main
from es.cli import main as es_main
from es.cli.report.comparison import sections
from es.cli.sweep.plan import plan
from es.run import manifest
from es.run.results import read_run

STORED = Path(__file__).parents[1] / "stored" / "format-1"
SMALL = ["--model", "linear", "--steps", 4, "--device", "cpu"]
TASK = """
import numpy as np, torch, es
from changes_helper import SCALE

def task():
    rows = torch.from_numpy(np.load("rows.npy"))
    loss = lambda model, x: model(x).square().mean() * SCALE
    return es.Task(model=torch.nn.Linear(2, 1), loss=loss, batch=lambda step, size: rows[step : step + 2],
                   evaluate=lambda model, split: {"loss": loss(model, rows[-9:])})
"""


def es(*arguments):
    return es_main(list(map(str, arguments)))


@pytest.fixture(params=[es_main, baseline_main], ids=["es", "baseline"])
def train(request):
    return lambda *arguments: request.param(["train", *map(str, arguments)])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("changes_helper", None)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def save_arrays(order=slice(None)):
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez("d.npz", x=x[order], y=x[order, 0] > 0)


@pytest.mark.parametrize("has_provenance", [True, False])
def test_data_in_another_order_are_refused_by_eval_and_resume(train, capsys, has_provenance):
    save_arrays()
    assert train("d.npz", *SMALL, "--progress", "none", "--out", "run") == 0
    if not has_provenance:
        Path("run/provenance.json").unlink()
    assert (es("eval", "run"), capsys.readouterr().err) == (0, "")
    save_arrays(slice(None, None, -1))
    assert (es("eval", "run"), train("--resume", "--out", "run")) == (2, 2)
    assert capsys.readouterr().err.count("data have changed") == 2


def test_a_run_keeps_the_rules_by_which_it_first_read_its_arrays(train, capsys):
    np.savez("d.npz", x=np.arange(60.0), y=np.eye(3)[np.arange(60) % 3])
    Path("old.toml").write_text("npz_rules = 1")
    assert train("d.npz", *SMALL, "--config", "old.toml", "--out", "old") == 0
    Path("old/provenance.json").unlink()
    edit("old/config.toml", "npz_rules = 1\n", "")
    edit("old/config.toml", "format = 2", "format = 1")
    assert train("d.npz", *SMALL, "--out", "new") == 0
    for name, about in (("old", "regression on 3"), ("new", "3 classes")):
        capsys.readouterr()
        assert (es("eval", name), train("--resume", "--out", name), train("--resume", "--out", name)) == (0, 0, 0)
        said = capsys.readouterr().err
        assert (about in said, "changed" in said) == (True, False)


def test_eval_says_when_the_run_has_gone_past_its_model(train, capsys):
    assert train("digits", *SMALL, "--out", "run") == 0
    early = Path("run/model.safetensors").read_bytes()
    assert train("--resume", "--steps", 7, "--out", "run") == 0
    Path("run/model.safetensors").write_bytes(early)  # as a kill leaves it
    Path("run/summary.json").unlink()
    assert es("eval", "run") == 0
    assert "has reached step 7 and has not stopped in good order" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new"),
    [("seed = 0", "seed = 1"), ('"linear"\n', '"linear"\nfreeze = ["*.bias"]\n'), ("batch_size = ", "batch_size = 1")],
)
def test_an_edited_fixed_setting_is_refused(train, capsys, old, new):
    assert train("digits", *SMALL, "--lr-schedule", "constant", "--out", "run") == 0
    edit("run/config.toml", old, new)
    assert (train("--resume", "--out", "run"), es("eval", "run")) == (2, 0)
    assert capsys.readouterr().err.count("config.toml has been edited") == 2
    assert es("replay", "run", "--out", "again") == 2


def test_an_edited_seed_is_refused_in_a_folder_with_no_provenance(capsys):
    shutil.copytree(STORED, "run")
    edit("run/config.toml", "seed = 0", "seed = 1")
    assert es("train", "--resume", "--out", "run") == 2
    assert "another seed: it was 0 and is now 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--eval-episodes 3", "is for gym:ID tasks"), ("--data .", "is for mnist"), ("--seconds 5", "give --steps")],
)
def test_a_resume_refuses_what_a_new_run_would(capsys, flags, message):
    assert es("train", "digits", *SMALL, "--model=cnn", "--curriculum=on", "--population=2", "--out=run") == 0
    assert es("train", "--resume", "--out=run", *flags.split()) == 2
    assert message in capsys.readouterr().err


def test_a_runs_config_serves_for_a_task_of_another_kind():
    save_arrays()
    assert es("train", "d.npz", *SMALL, "--out=first") == 0
    assert es("train", "digits", "--config=first/config.toml", "--out=second") == 0
    assert "npz_rules" not in Path("second/config.toml").read_text()


def test_a_script_with_no_seed_that_was_killed_before_its_first_checkpoint_can_be_resumed_twice():
    np.save("rows.npy", np.ones((99, 2), np.float32))
    Path("changes_helper.py").write_text("SCALE = 1")
    Path("mine.py").write_text(TASK.replace("    rows =", "    torch.seed()\n    rows ="))
    assert es("train", "mine.py:task", "--steps=1", "--out=run") == 0
    shutil.rmtree("run/checkpoints")
    for name in ("metrics.jsonl", "journal.log", "model.safetensors", "best.safetensors", "summary.json"):
        Path("run", name).unlink()
    manifest.write(Path("run"), ["config.toml", "provenance.json", "start.safetensors"])
    assert [es("train", "--resume", f"--steps={steps}", "--out=run") for steps in (2, 3)] == [0, 0]


def test_the_budget_and_the_place_of_the_data_may_be_edited(train):
    save_arrays()
    assert train("d.npz", *SMALL, "--out", "run") == 0
    Path("d.npz").rename("moved.npz")
    edit("run/config.toml", "d.npz", "moved.npz")
    edit("run/config.toml", "steps = 4", "steps = 6 # more")
    assert train("--resume", "--out", "run") == 0
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 6


def test_a_python_tasks_edits_are_named_and_another_loss_or_other_data_refused(train, capsys, caplog):
    rows = np.ones((99, 2), np.float32)
    np.save("rows.npy", rows)
    Path("mine.py").write_text(TASK)
    Path("changes_helper.py").write_text("SCALE = 1")
    assert train("mine.py:task", "--steps", 2, "--out", "run") == 0
    assert (train("--resume", "--steps", 3, "--out", "run"), "changed" in caplog.text) == (0, False)
    for old, new in [("square", "abs"), ("* SCALE", "* SCALE * 1.01"), ("loss=loss", "loss=loss, maximize=True")]:
        Path("mine.py").write_text(TASK.replace(old, new))
        for threads in (1, 2):
            assert train("--resume", "--steps", 4, "--threads", threads, "--out", "run") == 2
            assert "the loss, the model or maximize has changed" in capsys.readouterr().err
    Path("mine.py").write_text(TASK + "# a remark")
    edit("changes_helper.py", "1", "1.0")
    assert train("--resume", "--steps", 4, "--out", "run") == 0
    assert all(f"{name}.py has changed" in caplog.text for name in ("mine", "changes_helper"))
    rows[50] = 2  # in no batch so far
    np.save("rows.npy", rows)
    assert (train("--resume", "--out", "run"), es("eval", "run")) == (2, 0)
    assert capsys.readouterr().err.count("data have changed") == 2
    assert train("--resume", "--threads", 3, "--out", "run") == 0
    assert "if only by rounding" in caplog.text


def test_the_best_model_is_validated_again_by_an_edited_evaluate(train):
    np.save("rows.npy", np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32))
    Path("changes_helper.py").write_text("SCALE = 1")
    Path("task.py").write_text(TASK)
    assert train("task.py:task", "--steps", 3, "--validate-every", 1, "--device", "cpu", "--out", "run") == 0
    edit("task.py", "rows[-9:])", "rows[-9:]) + 100")
    assert train("--resume", "--steps", 9, "--out", "run") == 0
    best = json.loads(Path("run/summary.json").read_text())["best"]
    assert best["step"] > 3
    assert best["validation"] == best["test"]


def test_a_fine_tune_checks_its_base_and_reward_and_owns_only_its_companions(capsys, caplog):
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    def save_base():
        sizes = {"vocab_size": 12, "n_embd": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
        GPT2LMHeadModel(GPT2Config(**sizes)).save_pretrained("base")

    save_base()
    letters = Tokenizer(models.BPE({letter: number for number, letter in enumerate("$a0123456789")}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="$").save_pretrained("base")
    Path("p.jsonl").write_text("".join(f'{{"prompt": "a{number}"}}\n' for number in range(10)))
    Path("pay.py").write_text("def reward(text, row): return len(text)")
    flags = ["train", "p.jsonl", "--model", "base", "--reward", "pay.py:reward", "--max-new-tokens", 1, "--steps", 1]
    flags += ["--population", 2, "--out", "run"]
    shutil.copytree(STORED, "run")
    Path("run/config.json").write_text("mine")
    assert (es(*flags, "--overwrite"), Path("run/config.json").read_text()) == (2, "mine")
    Path("run/config.json").unlink()
    assert (es(*flags, "--overwrite"), es(*flags, "--resume"), "changed" in caplog.text) == (0, 0, False)

    edit("pay.py", "len(", "-len(")
    edit("base/config.json", '"resid_pdrop": 0.1', '"resid_pdrop": 0.2')
    assert es(*flags, "--resume") == 0
    assert all(f"{name} has changed" in caplog.text for name in ("pay.py", "base model's config.json"))
    save_base()
    assert es(*flags, "--resume") == 2
    assert "does not have the weights that the run began from" in capsys.readouterr().err
    assert es("train", "digits", *SMALL, "--overwrite", "--out", "run") == 0
    assert sorted(path.name for path in Path("run").glob("*.json")) == [
        "manifest.json",
        "provenance.json",
        "summary.json",
    ]


def test_lost_rows_of_metrics_are_named_and_upset_nothing_later(train, capsys, caplog):
    metrics = Path("run/metrics.jsonl")
    assert train("digits", *SMALL, "--out", "run") == 0
    each = read_run(Path("run")).points[-1].evaluations / 4
    metrics.write_text("".join(metrics.read_text().splitlines(True)[:3])[:-9])
    assert es("report", "run", "--out", "r.html") == 2
    assert "ends at step 2 of 4" in capsys.readouterr().err
    assert train("--resume", "--steps", 6, "--out", "run") == 0
    assert "metrics.jsonl has lost 2 of its 4 steps, from step 3" in caplog.text
    max(Path("run/checkpoints").glob("checkpoint-*")).unlink()
    assert train("--resume", "--out", "run") == 0
    assert [json.loads(line)["step"] for line in metrics.read_text().splitlines()] == [1, 2, 5, 6]
    assert read_run(Path("run")).points[-1].evaluations == 6 * each


def save_idx(folder, seed):
    Path(folder).mkdir(exist_ok=True)
    images = np.random.default_rng(seed).integers(0, 256, (20, 4, 4), np.uint8)
    for split in ("train", "t10k"):
        Path(folder, f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 20, 4, 4) + images.tobytes())
        Path(folder, f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 20) + bytes([0, 1] * 10))


def test_two_data_sets_are_two_runs_of_a_sweep_and_two_sections_of_a_report(capsys):
    save_idx("a", 0)
    save_idx("b", 1)
    Path("plan.toml").write_text('task = "mnist"\ndata = ["a", "b"]\nmodel = "linear"\nsteps = 1\n[es]')
    first, second = (choices[0].run for choices in plan("plan.toml", {}))

    def left():
        assert es("sweep", "plan.toml", "--out", "out", "--dry-run") == 0
        return [line for line in capsys.readouterr().out.splitlines() if "--data=" in line]

    folders = [Path(command.rpartition("--out=")[2]) for command in left()]
    assert es(*first.arguments()[3:], "--out", folders[0]) == 0
    (folders[0] / "provenance.json").unlink()
    (command,) = left()
    assert (str(folders[1]) in command, "--resume" in command) == (True, False)
    assert es(*second.arguments()[3:], "--out", folders[1]) == 0
    titles = [section.title for section in sections(list(map(read_run, folders)))]
    assert titles == [f"mnist, linear, ./{name}" for name in "ab"]

    Path("a").rename("moved")
    edit("plan.toml", '"a"', '"moved"')
    assert left() == []
    save_idx("b", 2)
    assert es("sweep", "plan.toml", "--out", "out") == 2
    assert "was trained on other data" in capsys.readouterr().err


def test_a_report_keeps_apart_the_runs_of_a_file_that_has_changed():
    for name, step in (("a", 1), ("b", -1), ("c", 1)):
        save_arrays(slice(None, None, step))
        assert es("train", "d.npz", *SMALL, "--out", name) == 0
    found = sections([read_run(Path(name)) for name in "abc"])
    assert [[record.folder.name for record in one.series[0].records] for one in found] == [["a", "c"], ["b"]]
    assert found[0].title != found[1].title
