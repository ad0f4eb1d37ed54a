"""Wrote the runs, checkpoints and results in release_0_1_0/. It must run on that release, and refuses any other code.

    mkdir ../released && git archive 76fbc99 | tar -x -C ../released
    PYTHONPATH=../released .venv/bin/python tests/stored/write.py

Run it again only to add a case. A failing test is never a reason to: users cannot write their runs again.

A run has a budget of 8 steps. Its folder is stored as a kill would leave it after step 5, with the last checkpoint at
step 3. A run whose name ends in "-stopped" got SIGUSR1 in step 5 instead, so it has a model and a summary.
"""

import base64
import contextlib
import hashlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from es.runs.loop import Run
from release_0_1_0 import library, machine
from safetensors.torch import load_file, save_file

import backprop_baseline.cli
import es.cli

STORED = Path(__file__).resolve().parent / "release_0_1_0"
RELEASED_SOURCE = "42576f683891e4f98595153cc3cf98b8e6dd1f2b042d988c4fd045c0d3c98e24"
CHECKPOINT_AT = 3
CUT_AT = 5
STEPS = 8
NEAR_TIE = 1e-5  # Losses that are relatively closer could swap ranks on another processor.

# The release replays a transposed tie to a matrix of the wrong shape, which is no result to keep.
NOT_REPLAYED = ("baseline", "activity", "faulty-transposed")

SEARCH = "--batch-size 8 --population 8 --sigma 0.1"
CLASSIFIER = f"tasks.py:classifier {SEARCH}"
OPENES = f"{CLASSIFIER} --lr 0.02"
CGA = "tasks.py:classifier --method cga --population 8 --lr 0.1 --lr-schedule constant"
GYM = "--model linear --population 8 --eval-episodes 1"
LLAMA = "prompts.jsonl --model ./llama --batch-size 2 --population 4 --sigma 0.1 --max-new-tokens 3"
CONSTANT = "--lr-schedule constant"
SPIKE = f"{SEARCH} --shaping raw --chunk-size 1 {CONSTANT}"
BACKPROP = "tasks.py:classifier --batch-size 8"
RUNS = {
    "openes-adam": OPENES,
    "openes-sgd": f"{OPENES} --optimizer sgd --shaping zscore --lr-schedule cosine",
    "openes-dense": f"{OPENES} --noise dense --shaping signs",
    "openes-rank-2": f"{OPENES} --rank 2 --weight-decay 0.5 --freeze 0.bias",
    "openes-leave-one-out": f"{OPENES} --baseline leave-one-out",
    "openes-decay-to-start": f"{OPENES} --weight-decay 0.5 --decay-to start",
    "openes-centre": f"{OPENES} --centre on",
    "openes-bfloat16": f"tasks.py:bfloat16 {SEARCH}",
    "openes-stateful": f"tasks.py:stateful {SEARCH}",
    "cma": f"{CLASSIFIER} --method cma",
    "sepcma": f"{CLASSIFIER} --method sepcma",
    "lmma": f"{CLASSIFIER} --method lmma",
    "snes": f"{CLASSIFIER} --method snes",
    "pgpe": f"{CLASSIFIER} --method pgpe",
    "ars": f"{CLASSIFIER} --method ars --top 2",
    "cga": f"{CGA} --batch-size 8 --bits 2",
    "cga-racing": f"{CGA} --batch-size 64 --confidence 0.9",
    "activity": "tasks.py:classifier --method activity --batch-size 8 --probes 2 --sigma 0.1",
    "gym-pendulum": f"gym:Pendulum-v1 {GYM} --episodes 2 --max-steps 10",
    "gym-cartpole": f"gym:CartPole-v1 {GYM} --method openes --max-steps 30",
    "text": f"text.txt --model transformer:width=4,depth=1,heads=1,context=4 {SEARCH} --optimizer sgd",
    "arrays": f"arrays.npz --model mlp:width=4,depth=1 {SEARCH}",
    "arrays-stopped": f"arrays.npz --model linear {SEARCH}",
    "llama-reward": f"{LLAMA} --reward tasks.py:reward",
    "llama-likelihood": f"{LLAMA} --objective likelihood --chat off",
    "baseline-adamw": f"{BACKPROP} --lr 0.02 --weight-decay 0.1 --clip 0.2",
    "baseline-sgd": f"{BACKPROP} --optimizer sgd --microbatches 2",
    "baseline-learned": f"{BACKPROP} --optimizer learned",
    "baseline-zero3": f"{BACKPROP} --lr 0.02 --parallel zero3 --workers 2",
    "baseline-arrays-stopped": "arrays.npz --model linear --batch-size 8",
    "faulty-padding-openes": f"tasks.py:padding {SEARCH} {CONSTANT}",
    "faulty-transposed-openes": f"tasks.py:transposed {SEARCH} {CONSTANT}",
    "faulty-spike-in-journal": f"tasks.py:spike_at_4 {SPIKE}",
}


def check_release():
    root = Path(es.__file__).parents[1]
    paths = sorted([*root.glob("es/**/*.py"), *root.glob("backprop_baseline/**/*.py")])
    if hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest() != RELEASED_SOURCE:
        sys.exit(f"{root} is not release 0.1.0: put that on PYTHONPATH")


def write_inputs(folder):
    generator = np.random.default_rng(0)
    x = generator.integers(-16, 17, (40, 3)) / 8
    np.savez(folder / "arrays.npz", x=x.astype(np.float32), y=x.argmax(1).astype(np.uint8))
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(12)))
    rows = [{"prompt": f"{first} {second}", "answer": second} for first in "abc" for second in "abcd"]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_llama(folder / "llama")


def write_llama(folder):
    import tokenizers
    import transformers

    words = ["<end>", "<pad>", "<user>", "<bot>", *"abcd"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }} {{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}<bot>{% endif %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, eos_token="<end>", pad_token="<pad>"
    )
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=16,
        tie_word_embeddings=True,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def command(name, *arguments, status=0):
    main = backprop_baseline.cli.main if name.startswith("baseline") else es.cli.main
    assert main([str(argument) for argument in arguments]) == status, name


def train(name, out, status=0):
    shared = ["--steps", STEPS, "--threads", 1, "--device", "cpu", "--progress", "none"]
    command(name, "train", *RUNS[name].split(), *shared, "--out", out, status=status)


def train_and_cut(name, work):
    """Train to the end in `work`/whole, and copy that folder to `work`/cut on the way. Every worker calls this."""
    stop_reason = Run._stop_reason

    def between_steps(run):
        if run._totals.steps == CHECKPOINT_AT:
            run.save()
        if run._totals.steps == CUT_AT and run._group.rank == 0:
            shutil.copytree(work / "whole", work / "cut")
        return stop_reason(run)

    with mock.patch.object(Run, "_stop_reason", between_steps):
        train(name, work / "whole")


def train_and_stop(name, work):
    stop_reason = Run._stop_reason

    def between_steps(run):
        if run._totals.steps == CUT_AT - 1:
            signal.raise_signal(signal.SIGUSR1)
        return stop_reason(run)

    train(name, work / "whole")
    with mock.patch.object(Run, "_stop_reason", between_steps):
        train(name, work / "cut", status=130)
    assert json.loads((work / "cut" / "summary.json").read_text())["steps"] == CUT_AT


def check_no_near_tie(name, journal):
    for line in journal.read_text().splitlines()[CUT_AT + 1 :]:
        entry = json.loads(line.partition(" ")[2])
        for dtype in entry.keys() & {"float32", "float64"}:
            losses = np.unique(np.frombuffer(base64.b64decode(entry[dtype]), dtype))
            if (np.diff(losses) < NEAR_TIE * np.abs(losses[1:])).any():
                sys.exit(f"{name} has a near tie in step {entry['step']}: give it another --seed")


def check_replay_is_true(name, work):
    command(name, "replay", work / "whole", "--out", work / "whole-again")
    trained = load_file(work / "whole" / "model.safetensors")
    for key, tensor in load_file(work / "whole-again" / "model.safetensors").items():
        needs_data = key.endswith(("running_mean", "running_var", "num_batches_tracked"))
        assert needs_data or torch.equal(tensor, trained[key]), (name, key)


def write_run(name, inputs, work):
    """Store the run, and return what it resumes and replays to."""
    is_parallel = "--workers" in RUNS[name]
    if is_parallel:
        mpirun = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "2"]
        subprocess.run([*mpirun, sys.executable, STORED.with_name("write.py"), name, work], check=True, timeout=300)
    elif name.endswith("-stopped"):
        train_and_stop(name, work)
    else:
        train_and_cut(name, work)
    run = work / "cut"
    stored = shutil.copytree(run, STORED / "runs" / name)
    machine.replace_path(stored, inputs, machine.PLACEHOLDER)

    if (run / "journal.log").exists() and "--shaping raw" not in RUNS[name]:
        check_no_near_tie(name, work / "whole" / "journal.log")

    results = {}
    if not name.startswith(NOT_REPLAYED):
        check_replay_is_true(name, work)
        command(name, "replay", run, "--out", work / "replayed")
        results["replayed"] = load_file(work / "replayed" / "model.safetensors")
    command(name, "train", "--resume", "--out", run, "--workers", 1, "--progress", "none")
    results["resumed"] = load_file(run / "model.safetensors")
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    results["losses"] = {"loss": torch.tensor([row["loss"] for row in rows], dtype=torch.float64)}
    if not is_parallel:  # One worker sums a gradient in another order than two.
        torch.testing.assert_close(results["resumed"], load_file(work / "whole" / "model.safetensors"), rtol=0, atol=0)
    return results


def write_checkpoint(name):
    """Store the checkpoint, and return what the program held then and at its end."""
    torch.manual_seed(1)
    program = library.PROGRAMS[name]()
    program.train(range(library.SAVED_AT))
    program.trainer.save(STORED / "checkpoints" / name)
    saved = program.weights()
    losses = torch.tensor(program.train(range(library.SAVED_AT, library.STEPS)), dtype=torch.float64)
    return {"saved": saved, "resumed": program.weights(), "losses": {"loss": losses}}


def check_absent(*folders):
    for path in STORED.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            assert not any(bytes(folder) in path.read_bytes() for folder in folders), path


def write_all(scratch):
    for name in ("inputs", "runs", "checkpoints"):
        shutil.rmtree(STORED / name, ignore_errors=True)
        (STORED / name).mkdir()
    write_inputs(STORED / "inputs")
    inputs = shutil.copytree(STORED / "inputs", scratch / "inputs")
    shutil.copy(STORED / "tasks.py", inputs)

    with contextlib.chdir(inputs):
        cases = {f"runs/{name}": write_run(name, inputs, scratch / name) for name in RUNS}
    cases |= {f"checkpoints/{name}": write_checkpoint(name) for name in library.PROGRAMS}
    expected = {
        f"{case}/{result}/{name}": tensor
        for case, results in cases.items()
        for result, tensors in results.items()
        for name, tensor in tensors.items()
    }
    save_file(expected, STORED / "expected.safetensors")
    (STORED / "arithmetic.txt").write_text(machine.arithmetic() + "\n")
    check_absent(scratch, STORED, Path(es.__file__).parent, Path(sys.prefix))


if __name__ == "__main__":
    check_release()
    torch.set_num_threads(1)
    if len(sys.argv) > 1:  # a worker under mpirun
        train_and_cut(sys.argv[1], Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_all(Path(scratch).resolve())
