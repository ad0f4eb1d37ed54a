"""Whole runs on a GPU: `es.fit`, the commands, checkpoints and workers."""

import csv
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

import es
from es.cli import main
from es.strategies.methods import MODULE_METHODS
from tests.gpu.flows import CPU, FLOWS
from tests.gpu.traffic import counting
from tests.processes import printed
from tests.support import classification, cross_entropy, mlp, same

TRAIN = "train rows.npz --model=mlp:width=4 --batch-size=8 --lr-schedule=constant --progress=none"
OPENES = f"{TRAIN} --population=8 --sigma=0.1 --lr=0.03"


def run(words):
    assert main(words.split()) == 0


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def fitted(device, steps, as_loader, **options):
    torch.manual_seed(0)
    model, data = mlp().to(device), classification(rows=32)
    if as_loader:
        data = DataLoader(TensorDataset(*data), batch_size=8, shuffle=True)
    options |= {"population": 8, "sigma": 0.1, "lr": 0.03, "lr_schedule": "constant", "progress": "none"}
    return model, es.fit(model, cross_entropy, data, steps=steps, validation=classification(1), **options)


@pytest.mark.parametrize("as_loader", [False, True])
def test_fit_resumes_and_ends_where_it_does_on_the_cpu(as_loader, device, rows):
    for steps in (2, 5):
        model, summary = fitted(device, steps, as_loader, out="run")
        twin, expected = fitted(CPU, steps, as_loader, out="twin")
    assert {parameter.device for parameter in model.parameters()} == {device}
    assert summary["hardware"]["gpu"]
    assert summary["best"]["step"] == expected["best"]["step"] > 0
    assert same(model.cpu(), twin)


@pytest.mark.parametrize("interface", ["fit", "command"])
def test_a_step_of_a_run_adds_only_the_upload_of_its_batch(interface, device, rows):
    counts = []
    for steps in (3, 4):
        with counting() as traffic:
            if interface == "fit":
                fitted(device, steps, as_loader=True)
            else:
                run(f"{OPENES} --device=cuda --precision=float32 --steps={steps} --out=run{steps}")
        counts.append(traffic)
    waits, uploads = FLOWS["adam"].traffic
    (counts[1] - counts[0]).check(waits, uploads + 2)


def test_the_commands_train_evaluate_predict_and_replay(device, rows, capsys):
    run(f"{OPENES} --device=cuda --steps=3 --out=run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["hardware"]["gpu"]
    run("replay run --out=again")
    assert same(weights("again"), weights("run"))
    outputs = []
    for name in ("cuda", "cpu"):
        capsys.readouterr()
        run(f"eval run --device={name}")
        metrics = json.loads(capsys.readouterr().out)
        run(f"predict run rows.npz --device={name} --out={name}.csv")
        outputs.append((metrics, [row[0] for row in csv.reader(Path(f"{name}.csv").read_text().splitlines())]))
    (metrics, classes), (expected_metrics, expected_classes) = outputs
    assert metrics == pytest.approx(expected_metrics, abs=1e-4)
    assert classes == expected_classes


@pytest.mark.parametrize("objective", ["likelihood --lora=2", "choice --last=1", "reward --samples=2 --last=mlp"])
def test_a_language_model_is_tuned_and_replayed(objective, device, rows):
    pytest.importorskip("peft")
    from tests.lm.test_language import make_model, make_tokenizer

    make_model().save_pretrained("base")
    make_tokenizer().save_pretrained("base")
    lines = [json.dumps({"prompt": f"{a} {b}", "answer": "12"[a < b]}) for a in "abcdef" for b in "abcd"]
    Path("rows.jsonl").write_text("\n".join(lines))
    train = f"train rows.jsonl --model=base --objective {objective} --max-new-tokens=1 --batch-size=4 --device=cuda"
    run(f"{train} --method=openes --population=4 --sigma=0.1 --lr=0.01 --steps=1 --out=run")
    run("replay run --out=again")
    (trained,), (replayed,) = (Path(folder).glob("*model.safetensors") for folder in ("run", "again"))
    assert same(load_file(replayed), load_file(trained))


@pytest.mark.parametrize("method", MODULE_METHODS)
def test_every_method_resumes_to_the_same_bits(method, device, rows):
    size = "--probes=4" if method == "activity" else "--population=8"
    rates = "--sigma=0.1 --lr=0.03" if method in ("openes", "activity") else ""
    train = f"{TRAIN} --device=cuda --method={method} {size} {rates}"
    run(f"{train} --steps=2 --out=whole")
    run(f"{train} --steps=1 --out=cut")
    run(f"{train} --steps=2 --out=cut --resume")
    assert same(weights("cut"), weights("whole"))


@pytest.mark.parametrize("name", ["muon", "bf16", "PGPE", "LMMAES", "CMAES", "episodes", "CompactGA", "ActivityES"])
def test_a_checkpoint_moves_to_the_cpu_and_back(name, device, tmp_path):
    stayer, batch = FLOWS[name].start(device)
    host, mover = FLOWS[name].start(CPU)[0], FLOWS[name].start(device)[0]
    stayer.step(batch)
    stayer.save(tmp_path)
    host.load(tmp_path)
    assert torch.equal(host.strategy.mean, stayer.strategy.mean.cpu())
    mover.load_state_dict(host.state_dict())
    host.load_state_dict(stayer.state_dict())
    for trainer in (stayer, mover):
        trainer.step(batch)
    assert torch.equal(mover.strategy.mean, stayer.strategy.mean)
    assert host.step(FLOWS[name].start(CPU)[1]).step == 2


def test_two_workers_on_one_card_get_the_bits_of_one(device, openmpi):
    if not openmpi.mpirun.exists():
        pytest.skip("there is no mpirun beside this Python")
    trainer, batch = FLOWS["adam"].start(device, chunks=2)
    for _ in range(3):
        trainer.step(batch)
    first, second = printed(openmpi.python(2, "-m", "tests.gpu.worker"))
    assert first["mean"] == second["mean"] == trainer.strategy.mean.tolist()
    assert max(first["waits"], second["waits"]) <= FLOWS["adam"].traffic[0] + 1  # for the batch's checksum
